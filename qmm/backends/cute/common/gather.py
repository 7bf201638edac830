"""Copying scattered tokens into a stage by `cp.async`, since TMA cannot gather. They land as the same swizzled panels.

A tile's rows come in batches of 32, which `v.gather_warps` warps take in turn. A lane knows one row of each batch.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, cute

from qmm.backends.cute.common import slots
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx


def batches(v: Variant, turn: Int32):
    """The first row of each of a warp's batches."""
    return [32 * turn + start for start in range(0, v.tile_m, 32 * v.gather_warps)]


def load_sources(p: KernelArgs, v: Variant, token: Int32, turn: Int32):
    return [slots.source(p, v, token + first + cute.arch.lane_idx()) for first in batches(v, turn)]


def _copy_batch(p: KernelArgs, v: Variant, target: Int32, step: Int32, sources: Int32, rows: Int32):
    """Rows past `rows` keep what they held, which only reaches sums that are never stored."""
    lane, lanes = cute.arch.lane_idx(), v.panel_bytes // 16
    row, piece = ptx.divide(lane, lanes)
    places = [ptx.swizzled(16 * lane + start, v.panel_bytes) for start in (0, 512)]
    column, length = step * v.row_bytes + 16 * piece, Int32(p.a_stride) if v.act_quantized else 2 * p.k
    first, left = p.a + Int64(column), rows - row
    for i, start in enumerate(range(0, min(32, v.tile_m), 32 // lanes)):
        source = first + slots.source_offset(p, cute.arch.shuffle_sync(sources, row + start))
        for at in range(0, v.row_bytes, v.panel_bytes):
            place = target + places[i % 2] + (1024 * (i // 2) + at * v.tile_m)
            ptx.copy_16_or_zeros(place, source + at, column + at < length, start < left)


@cute.jit
def copy(p: KernelArgs, v: Constexpr[Variant], target: Int32, step: Int32, sources: list, rows: Int32, turn: Int32):
    """Start this warp's copies of `rows` tokens. `step` counts stages along K."""
    firsts = batches(v, turn)
    for i in cutlass.range_constexpr(len(firsts)):
        if firsts[i] < rows:
            _copy_batch(p, v, target + firsts[i] * v.panel_bytes, step, sources[i], rows - firsts[i])
