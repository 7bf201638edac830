"""Quantizing a few tokens inside the `mma` kernel, which saves a launch. Every CTA does all of it for itself.

A lane has eight columns of one of a pair of rows, in every K tile of its warp. See `kernel._fetch`.
"""

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.activations import quantize
from qmm.backends.cute.common import addresses
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.instructions import ptx
from qmm.layouts.groups import TILE_K

_IN_FLIGHT = 8  # The loads of a lane.


def _over_the_row(top: Int32):
    for distance in (1, 2, 4, 8):
        top = cutlass.max(top, cute.arch.shuffle_sync_bfly(top, distance))
    return top


def _scan_tiles(p: KernelArgs, v: Mma, warp: tuple, source: Int64, row: Int32, first: Int32):
    tiles, words = [first + i * warp.turns for i in range(max(1, 2 * _IN_FLIGHT // v.tile_m))], []
    for tile in tiles:
        present = (tile < warp.work.k_stop) & (TILE_K * tile + 8 * (warp.lane & 15) < p.k)
        words += ptx.load_if(source + Int64(tile * v.row_bytes), 16, present & (warp.work.token + row < p.m))
    return quantize.amax(v.quantizer, words)


@cute.jit
def _scan(p: KernelArgs, v: Constexpr[Mma], warp: tuple, sources: list):
    """The `amax` of this lane's row of each pair. The warps that share K meet once for it."""
    tops, half = [Int32(0)] * len(sources), warp.lane >> 4
    step = const_expr(max(1, 2 * _IN_FLIGHT // v.tile_m)) * warp.turns
    for first in cutlass.range(warp.turn, warp.work.k_stop, step, unroll=1):
        found = [_scan_tiles(p, v, warp, sources[i], 2 * i + half, first) for i in range(len(sources))]
        tops = [cutlass.max(tops[i], found[i]) for i in range(len(sources))]
    index, places = cute.arch.thread_idx()[0] >> 5, addresses.shared_base() + v.maxima_at + 4 * half
    for i in cutlass.range_constexpr(len(sources)):
        ptx.store("shared", places + 4 * v.tile_m * index + 8 * i, [_over_the_row(tops[i])], warp.lane & 15 == 0)
    cute.arch.barrier()
    other = cutlass.min(index - warp.turn + cutlass.min(warp.lane & 15, warp.turns - 1), v.warps - 1)
    return [_over_the_row(ptx.load("shared", places + 4 * v.tile_m * other + 8 * i, 4)[0]) for i in range(len(sources))]


def row_scales(p: KernelArgs, v: Mma, warp: tuple, sources: list):
    """`quantize.row_scales` of this lane's row of each pair. `p.token_scales` is any calibrated scale."""
    given = ptx.load_if(p.token_scales, 4, p.token_scales != 0, Float32(1.0))[0]
    if not v.quantizer.scans:
        return [(given, given)] * len(sources)
    return [quantize.row_scales(v.quantizer, top, given, p.token_scales != 0) for top in _scan(p, v, warp, sources)]


def token_scales(scales: list, pair: Int32):
    """Those of a pair of the tile's tokens, which may differ from lane to lane."""
    pairs = [[cute.arch.shuffle_sync(own, lane) for lane in (0, 16)] for _, own in scales]
    for i, both in enumerate(pairs[1:], 1):
        pairs[0] = [cutlass.select_(pair == i, *choices) for choices in zip(both, pairs[0], strict=True)]
    return pairs[0]


def in_place(v: Mma, places: list, scales: list):
    """Replace the runs that this lane has copied to a stage with their quantized values."""
    runs = [ptx.load("shared", place, 16) for place in places]
    for place, words, (scale, _) in zip(places, runs, scales, strict=True):
        values = quantize.widened(v.quantizer, words, scale)
        ptx.store("shared", place, [ptx.to_pair("bfloat16", *values[i : i + 2]) for i in range(0, 8, 2)])
