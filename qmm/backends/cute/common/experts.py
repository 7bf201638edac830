"""The scheduler's search for a tile's expert in a grouped GEMM (MoE), worked out by each warp from `ends`.

Each expert's rows start a tile, and tiles are counted through the experts in turn. Ends are clamped to the rows that
exist, and an expert whose end comes before its start has no rows, so no `ends` leads outside the tensors.
"""

from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, Uint32, const_expr, cute

from qmm.backends.cute.common import epilogue, slots, stores
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx

_PER_LANE = 4  # Then 128 experts cost one trip to memory.


class Found(NamedTuple):
    total: Int32  # The token tiles of all experts.
    expert: Int32
    start: Int32  # The expert's first row.
    stop: Int32
    before: Int32  # The token tiles of the experts before it.


def _end(p: KernelArgs, expert: Int32, early: bool = False):
    address = p.ends + 4 * Int64(cutlass.max(cutlass.min(expert, p.experts - 1), 0))
    return slots.load_word(address, early)


def _clamped(p: KernelArgs, end: Int32):
    return cutlass.max(cutlass.min(end, p.m), 0)


def _search(p: KernelArgs, v: Variant, token_tile: Int32, base: Int32, found: Found, early: bool):
    """Search 128 experts. The answer stays in the lane that found it."""
    lane = cute.arch.lane_idx()
    first = base + _PER_LANE * lane
    ends = [_clamped(p, end) for end in [_end(p, first + i, early) for i in range(-1, _PER_LANE)]]
    ends[0] = cutlass.select_(first == 0, Int32(0), ends[0])
    counts = [ptx.ceil_div(cutlass.max(ends[i + 1] - ends[i], 0), v.tile_m) for i in range(_PER_LANE)]
    own = sum(counts[1:], counts[0])
    before, answer = found.total + ptx.running_sum(own, lane) - own, found[1:]
    for i, count in enumerate(counts):
        hit, candidate = Uint32(token_tile - before) < Uint32(count), (first + i, ends[i], ends[i + 1], before)
        answer = [cutlass.select_(hit, *both) for both in zip(candidate, answer, strict=True)]
        before += count
    return Found(ptx.warp_max(before), *answer)


@cute.jit
def _scan(p: KernelArgs, v: Constexpr[Variant], token_tile: Int32, early: Constexpr[bool]):
    found = Found(*[Int32(0)] * 5)
    for base in cutlass.range(0, p.experts, 32 * _PER_LANE, unroll=1):
        found = _search(p, v, token_tile, base, found, early)
    return Found(found.total, *[ptx.warp_max(x) for x in found[1:]])


def nothing_found():
    """Registers in which `find` can keep its last answer."""
    last = cute.make_rmem_tensor(len(Found._fields), Int32)
    for i in range(len(Found._fields)):
        last[i] = Int32(0)
    return last


@cute.jit
def _scan_if_new(p: KernelArgs, v: Constexpr[Variant], token_tile: Int32, early: Constexpr[bool], last: cute.Tensor):
    kept = Found(*[last[i] for i in range(len(Found._fields))])
    if Uint32(token_tile - kept.before) >= Uint32(ptx.ceil_div(kept.stop - kept.start, v.tile_m)):
        found = _scan(p, v, token_tile, early)
        for i in cutlass.range_constexpr(len(found)):
            last[i] = found[i]
    return Found(*[last[i] for i in range(len(Found._fields))])


def find(p: KernelArgs, v: Variant, token_tile: Int32, early: bool = False, last: cute.Tensor | None = None):
    """Find a token tile's expert, with a whole warp, and say whether it has one.

    A persistent kernel multiplies an unsorted slot that has no expert by the last one, and nothing reads the result.
    """
    if not v.by_slot:
        found = _scan(p, v, token_tile, early) if last is None else _scan_if_new(p, v, token_tile, early, last)
        return found, found.stop > 0
    expert = slots.expert_of(p, token_tile, early)
    return Found(p.m, cutlass.min(expert, p.experts - 1), token_tile, token_tile + 1, token_tile), expert < p.experts


@cute.jit
def clear_unrouted(whole: KernelArgs, v: Constexpr[Variant], thread: Int32):
    """Write zeros, or the residual, to the rows past the last end. Every multiplying thread of every CTA calls this."""
    p = epilogue.output_of(whole, v)
    size, first = stores.size_of(v.out_dtype), _clamped(p, _end(p, p.experts - 1))
    for token in cutlass.range(first + cute.arch.block_idx()[0], p.m, p.grid, unroll=1):
        row, nbytes = p.out + Int64(token) * p.out_stride, Int64(p.n) * size
        if const_expr(v.residual_dtype is not None):
            for column in cutlass.range(thread, p.n, 32 * v.warps, unroll=1):
                epilogue.finish_unrouted(p, v, token, column)
        else:
            if stores.can_store(p, v.out_dtype, 16 // size):
                for piece in cutlass.range(thread, Int32(nbytes >> 4), 32 * v.warps, unroll=1):
                    ptx.store("global", row + 16 * Int64(piece), [Int32(0)] * 4)
            else:
                for half in cutlass.range(Int64(thread), nbytes >> 1, 32 * v.warps, unroll=1):
                    ptx.store_half(row + 2 * half, Int32(0), None)
