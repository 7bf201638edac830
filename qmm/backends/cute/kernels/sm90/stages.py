"""The wgmma kernel's shared memory: a ring of stages, and their barriers."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32, Int64

from qmm.backends.cute.kernels import ptx, tiles


class Shared(NamedTuple):
    tokens: Int32  # [stage, panel, token]
    token_descriptor: Int32  # the low word of a matrix descriptor of those
    codes: Int32
    records: Int32
    token_scales: Int32
    tables: Int32
    inbox: Int32
    full: cute.Pointer  # a barrier for each stage
    empty: cute.Pointer
    delivered: cute.Pointer  # the inbox's barrier


class Position(NamedTuple):
    stage: Int32
    phase: Int32


def carve(v):
    base = cute.arch.get_dyn_smem(cutlass.Uint8, 1024)
    sizes = [v.stages * size for size in (v.activation_bytes, v.code_bytes, v.record_bytes, v.token_scale_bytes)]
    sizes.append(v.table_bytes)
    first = cute.arch.make_warp_uniform(Int32(base.toint()))  # or ptxas works the address out again in the main loop
    *starts, inbox = [first + sum(sizes[: i + 1]) for i in range(len(sizes))]
    full = cute.make_ptr(Int64, first + v.buffer_bytes, cutlass.AddressSpace.smem, assumed_align=8)
    barriers = full, full + v.stages, full + 2 * v.stages
    return Shared(first, (first & 0x3FFFF) >> 4, *starts, first if v.inbox_in_ring else inbox, *barriers)


def advance(v, at):
    wraps = at.stage == v.stages - 1
    return Position(cutlass.select_(wraps, Int32(0), at.stage + 1), at.phase ^ Int32(wraps))


def wait_for(shared, at):
    cute.arch.mbarrier_wait(shared.full + at.stage, at.phase)


def has_arrived(shared, at):
    """Asked early, this takes the barrier's latency off a main loop."""
    return ptx.has_completed(ptx.address(shared.full + at.stage), at.phase)


def release(shared, stage, when=None):
    """Tell the producer that this thread is done with a stage."""
    ptx.arrive(ptx.address(shared.empty + stage), when)


def tile_count(p, v, work):
    """A cluster's inbox serves one tile. Only ends that go backwards could ask for more."""
    return cutlass.min(tiles.count(p, v), work.stride) if v.split else tiles.count(p, v)
