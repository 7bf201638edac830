"""Split-K within a cluster: one launch, no workspace, and always in the order of the parts.

Quad `q` of the tile belongs to part `q % split_k`. Every CTA sends each quad straight from registers to its owner's
shared memory (DSMEM), so the reduction costs one trip across the cluster.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from qmm.backends.cute.common import pipeline, scheduler
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import QUAD_BYTES
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.hopper.variant import Hopper
from qmm.instructions import ptx
from qmm.layouts.fragments import STRIP_ROWS


def octets(p: KernelArgs, v: Hopper):
    return p.tile_tokens >> 3 if v.follows_share else v.tile_m // 8


def _owned_quads(p: KernelArgs, v: Hopper, part: Int32):
    return ptx.ceil_div(v.strips * octets(p, v) - part, p.split_k)


def initialize(p: KernelArgs, v: Hopper, smem: Smem):
    """Set up the barrier, from one thread. Its one arrival says how many bytes the cluster will send."""
    nbytes = _owned_quads(p, v, cute.arch.block_idx_in_cluster()) * p.split_k * QUAD_BYTES
    cute.arch.mbarrier_init(pipeline.pointer(smem.delivered), 1)
    cute.arch.mbarrier_arrive_and_expect_tx(pipeline.pointer(smem.delivered), nbytes)


def tile_features(v: Hopper, work: WorkTile, lane: Int32):
    """An even feature of each block. With these and the next, a warp's lanes hold a value for all of a tile's."""
    return [scheduler.strip_of(v, work, 4 * i) * STRIP_ROWS + 2 * lane for i in range(v.n_blocks)]


def pair_of(pairs: list, strip: Int32, index: Int32):
    """The values of one of a strip's eight pairs of features, from the lane that has them as `tile_features` says."""
    pair = pairs[strip >> 2 if isinstance(strip, int) else 0]
    for block in () if isinstance(strip, int) else range(1, len(pairs)):
        pair = [cutlass.select_(strip >> 2 == block, *both) for both in zip(pairs[block], pair, strict=True)]
    return [cute.arch.shuffle_sync(value, 8 * (strip & 3) + index) for value in pair]


def wait_for_room(v: Hopper):
    """Every multiplying thread calls this once it has left its mainloop. Producers count as arrived when they exit."""
    if v.partials_over_stages:
        cute.arch.cluster_arrive_relaxed()  # Its reads have all returned, and a fence would reach across the GPU.
        cute.arch.cluster_wait()


def send(p: KernelArgs, v: Hopper, smem: Smem, part: Int32, batch: Int32, lane: Int32, quads: list):
    """Send one of the tile's batches of that many quads. Those of tokens that a tile does not take are left out."""
    count = octets(p, v) if v.follows_share else len(quads)
    first = batch * count
    owner = ptx.divide(first, p.split_k)[1]
    place = smem.partials + (first - owner + part) * QUAD_BYTES + 16 * lane
    for i, quad in enumerate(quads):
        barrier = ptx.in_cta(smem.delivered, owner)
        ptx.send(ptx.in_cta(place, owner), quad, barrier, i < count if v.follows_share else None)
        wraps = owner == p.split_k - 1
        owner = cutlass.select_(wraps, Int32(0), owner + 1)
        place = cutlass.select_(wraps, place + p.split_k * QUAD_BYTES, place)


@cute.jit
def reduce(
    p: KernelArgs, v: Constexpr, smem: Smem, part: Int32, warp: Int32, lane: Int32, finish: Constexpr, held: list
):
    """Add up this CTA's quads, and call `finish` with each one's index in the tile and its complete sums.

    `held` has two words for each of this warp's quads, or none. Each call also gets its own.
    """
    cute.arch.mbarrier_wait(pipeline.pointer(smem.delivered), 0)
    for slot in cutlass.range(warp, _owned_quads(p, v, part), v.warps, unroll=1):
        place = smem.partials + slot * p.split_k * QUAD_BYTES + 16 * lane
        first, second = [ptx.load("shared", place + i * QUAD_BYTES, 16, Float32) for i in range(2)]
        total = [first[i] + second[i] for i in range(4)]
        for source in cutlass.range(2, p.split_k, unroll=2):
            more = ptx.load("shared", place + source * QUAD_BYTES, 16, Float32)
            total = [total[i] + more[i] for i in range(4)]
        finish(slot * p.split_k + part, total, held[:2])
        held = held[2:] + held[-2:]
