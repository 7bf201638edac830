"""Split-K within a cluster: one launch, no workspace, and always in the order of the parts.

A warp holds its sums as one or two batches of quads. The tile's quads are numbered across its batches first, and quad
`q` belongs to part `q % split_k`. Every CTA sends each quad straight from registers to its owner's shared memory
(DSMEM), so the reduction costs one trip across the cluster. There a warp adds up quads of one batch, several at once.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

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
    """Set up the barrier, from one thread. It counts the other CTAs' bytes, and this one's multiplying threads."""
    nbytes = _owned_quads(p, v, cute.arch.block_idx_in_cluster()) * (p.split_k - 1) * QUAD_BYTES
    cute.arch.mbarrier_init(pipeline.pointer(smem.delivered), 1 + 32 * v.warps)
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
    """Send one of the tile's batches. The quads of tokens that a tile does not take are left out."""
    owner, turn = ptx.divide(batch, p.split_k)[1], ptx.divide(v.batches, p.split_k)[1]
    place, step = smem.partials + (batch - owner + part) * QUAD_BYTES + 16 * lane, (v.batches - turn) * QUAD_BYTES
    for i, quad in enumerate(quads):
        is_taken = i < octets(p, v) if v.follows_share else True
        ptx.send(ptx.in_cta(place, owner), quad, ptx.in_cta(smem.delivered, owner), (owner != part) & is_taken)
        ptx.store("shared", place, quad, (owner == part) & is_taken)  # The cluster's network is slow, even to itself.
        wraps = owner + turn >= p.split_k
        owner += cutlass.select_(wraps, turn - p.split_k, turn)
        place += cutlass.select_(wraps, step + p.split_k * QUAD_BYTES, step)


def first_quad(p: KernelArgs, v: Hopper, part: Int32, slot: Int32):
    """The place in its batch, and the batch, of a part's `slot`-th quad."""
    return ptx.divide(slot * p.split_k + part, v.batches)


def _add_part(totals: list, places: list, source: Int32):
    more = [ptx.load("shared", place + source * QUAD_BYTES, 16, Float32) for place in places]
    return [[x + y for x, y in zip(*both, strict=True)] for both in zip(totals, more, strict=True)]


@cute.jit
def reduce(
    p: KernelArgs, v: Constexpr, smem: Smem, part: Int32, warp: Int32, lane: Int32, finish: Constexpr, held: list
):
    """Add up this CTA's quads, a few at a time, and call `finish(place, batch, quads, held)`.

    The quads lie `split_k` apart in their batch, from `place` on, and the last may be past its end.
    `held` has two words for each of this warp's quads, or none. Each call gets its own.
    """
    owned, count = _owned_quads(p, v, part), const_expr(v.reduced_together)
    pipeline.arrive(smem.delivered)
    pipeline.wait(smem.delivered, 0)
    for first in cutlass.range(warp, v.batches, v.warps, unroll=1):
        place, batch = first_quad(p, v, part, first)
        for slot in cutlass.range(first, owned, count * v.batches, unroll=1):
            own = [cutlass.min(slot + i * v.batches, owned - 1) for i in range(count)]
            sums = [smem.partials + x * p.split_k * QUAD_BYTES + 16 * lane for x in own]
            totals = _add_part([ptx.load("shared", x, 16, Float32) for x in sums], sums, 1)
            for source in cutlass.range(2, p.split_k, unroll=const_expr(1 if count > 2 else 2)):
                totals = _add_part(totals, sums, source)
            finish(place, batch, totals, held[: 2 * count])
            place, held = place + count * p.split_k, held[2 * count :] + held[: 2 * count]
