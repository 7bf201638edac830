"""The pipeline: a ring of stages in shared memory, which producers fill and consumers read.

        producers                                             consumers
    acquire -> expect_bytes, TMA --> [ full ]  stage  --> wait_full -> read, multiply
       ^                             [ empty ]        <-- release
       +-------------------------------+

Each stage has those two mbarriers. A role keeps its own `State`, whose phase flips whenever it goes round the ring.
"""

from enum import IntEnum
from typing import NamedTuple

import cutlass
from cutlass import Int32, Int64, cute

from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx


class NamedBarrier(IntEnum):
    WHOLE_CTA = 0  # `cute.arch.barrier` takes this one.
    FIRST_GROUPS_TURN = 1
    SECOND_GROUPS_TURN = 2


class Pipeline(NamedTuple):
    """A stage is known by a number or by its address, and the next is `v.stage_step` further.

    Its full barrier is at `full` plus `v.barrier_step` times the stage, and its empty one `v.empty_offset` further.
    """

    first: Int32
    full: Int32


class State(NamedTuple):
    stage: Int32
    phase: Int32


def pointer(barrier: Int32):
    return cute.make_ptr(Int64, barrier, cutlass.AddressSpace.smem, assumed_align=8)


def full(v: Variant, ring: Pipeline, stage: Int32):
    return ring.full + stage * v.barrier_step


def _empty(v: Variant, ring: Pipeline, stage: Int32):
    """This is counted from the full barrier, since racecheck loses a gather's arrival at a negative offset."""
    return full(v, ring, stage) + v.empty_offset


def initialize(v: Variant, ring: Pipeline):
    """Set up the barriers, from one thread. Each count is of the threads that call the functions below."""
    arrivals_when_full = {expect_bytes: 1, arrive_after_gather: 32 * v.gather_warps}
    arrivals_when_empty = {release: 32 * v.stage_readers}
    for stage in (ring.first + i * v.stage_step for i in range(v.stages)):
        cute.arch.mbarrier_init(pointer(full(v, ring, stage)), sum(arrivals_when_full.values()))
        cute.arch.mbarrier_init(pointer(_empty(v, ring, stage)), sum(arrivals_when_empty.values()))


def start(ring: Pipeline, producer: bool = False):
    """A role's first state. Every stage starts empty, so a producer's first round does not wait."""
    return State(ring.first, Int32(producer))


def next_stage(v: Variant, stage: Int32):
    """The next stage, for a role that keeps no phase."""
    return cutlass.select_(stage == v.stages - 1, Int32(0), stage + 1)


def advance(v: Variant, ring: Pipeline, at: State):
    wraps = at.stage == ring.first + (v.stages - 1) * v.stage_step
    return State(cutlass.select_(wraps, ring.first, at.stage + v.stage_step), at.phase ^ Int32(wraps))


def skip(v: Variant, ring: Pipeline, at: State, stages: Int32):
    count = (at.stage - ring.first) // v.stage_step + stages
    return State(ring.first + count % v.stages * v.stage_step, at.phase ^ (count // v.stages & 1))


def acquire(v: Variant, ring: Pipeline, at: State):
    """Wait until a stage may be refilled."""
    cute.arch.mbarrier_wait(pointer(_empty(v, ring, at.stage)), at.phase)


def expect_bytes(v: Variant, ring: Pipeline, stage: Int32, nbytes: Int32):
    """Say how much TMA will bring into a stage, from one elected thread."""
    cute.arch.mbarrier_arrive_and_expect_tx(pointer(full(v, ring, stage)), nbytes)


def arrive_after_gather(v: Variant, ring: Pipeline, stage: Int32):
    """Arrive once this thread's `cp.async`s have landed, from each whole warp that gathers."""
    assert v.gather_warps, "`initialize` has not counted these arrivals"
    ptx.asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", full(v, ring, stage))


def wait(barrier: Int32, phase: Int32):
    """For short waits. The DSL's own loop tests the barrier twice, which costs a mainloop up to 3%."""
    text = "{ .reg .pred done; again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra again; }"
    ptx.asm(text, barrier, phase)


def wait_full(v: Variant, ring: Pipeline, at: State):
    wait(full(v, ring, at.stage), at.phase)


def is_full(v: Variant, ring: Pipeline, at: State):
    """Ask without waiting. Asked early, this takes the barrier's latency off a mainloop."""
    text = "{ .reg .pred done; mbarrier.test_wait.parity.shared.b64 done, [$1], $2; selp.b32 $0, 1, 0, done; }"
    return ptx.asm(text, full(v, ring, at.stage), at.phase, returns=[Int32])[0] != 0


def proxy_fence():
    """Order this thread's plain uses of shared memory with those of TMA and `wgmma`."""
    ptx.asm("fence.proxy.async.shared::cta;")


def show_to_mmas(v: Variant):
    """Call this on a full stage before `wgmma` reads it, which it does through another proxy than `cp.async` writes."""
    if v.gathers:
        proxy_fence()


def arrive(barrier: Int32, when: ptx.When = None, count: int = 1):
    ptx.asm(f"mbarrier.arrive.shared.b64 _, [$0]{f', {count}' * (count > 1)};", barrier, when=when)


def release(v: Variant, ring: Pipeline, stage: Int32, when: ptx.When = None, fence: bool = False, count: int = 1):
    """Tell the producers that this thread is done with a stage, from every warp that reads it.

    A thread whose reads may still be in flight needs the proxy `fence`, or TMA could overwrite what they read.
    A thread that stands in for several gives their `count`.
    """
    if fence:
        proxy_fence()
    arrive(_empty(v, ring, stage), when, count)


def meet(barrier: Int32, warps: int, waits: bool, when: ptx.When = None):
    """Arrive at a named barrier of that many warps."""
    ptx.asm(f"bar.{'sync' if waits else 'arrive'} $0, {32 * warps};", barrier, when=when)


def wait_for_turn(v: Variant, group: Int32):
    """Wait until the other group of a ping-pong pair has passed the turn."""
    meet(NamedBarrier.FIRST_GROUPS_TURN.value + group, v.warps, True)


def pass_turn(v: Variant, group: Int32, when: ptx.When):
    meet(NamedBarrier.SECOND_GROUPS_TURN.value - group, v.warps, False, when)
