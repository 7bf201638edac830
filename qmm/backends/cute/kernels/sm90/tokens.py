"""Bringing a tile's tokens into a stage by TMA.

TMA takes longer over a row past the tensor's end than over a real one. So a tile comes in halves, and the second is
moved back to end at M, or left out. The rest of the stage keeps what it held: that only reaches sums which are never
stored.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

_PANEL_BYTES = 128  # of a row, which is what the swizzle spans
_SMALLEST_HALF = 16


class TensorMap(NamedTuple):
    tma: cute.CopyAtom
    mA: cute.Tensor  # (token, k)


def _element(v):
    """To TMA, which only moves them."""
    return cutlass.Uint8 if v.narrow else cutlass.Uint16


def _in_halves(v):
    return v.tile_m >= 2 * _SMALLEST_HALF


def _box(v):
    """The tokens and columns of one copy."""
    return v.tile_m // (1 + _in_halves(v)), 8 * _PANEL_BYTES // v.operand_bits


def _layout(v):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, _element(v))
    return cute.tile_to_shape(atom, _box(v), (0, 1))


def tensor_map(p, v):
    """On the host."""
    size = v.operand_bits // 8
    columns = (p.k + 31) & -32 if v.narrow else p.k  # 8-bit columns are reordered in runs
    pointer = cute.make_ptr(_element(v), p.a, cutlass.AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(p.a_stride // size, divby=16 // size)
    a = cute.make_tensor(pointer, cute.make_layout((p.m, columns), stride=(stride, 1)))
    return TensorMap(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, _layout(v), _box(v)))


def second_row(p, v, token):
    """Where the second half starts, within the tile. There is none unless this is positive."""
    return cutlass.min(p.m - token, v.tile_m) - _box(v)[0] if _in_halves(v) else 0


def nbytes(v, second):
    if not _in_halves(v):
        return v.activation_bytes
    return cutlass.select_(second > 0, Int32(v.activation_bytes), Int32(v.activation_bytes // 2))


def _copy_rows(v, source, target, token, k_tile, barrier):
    layout, panels = _layout(v), v.row_bytes // _PANEL_BYTES
    for panel in range(panels):
        address = target + panel * v.tile_m * _PANEL_BYTES
        pointer = cute.make_ptr(_element(v), address, cutlass.AddressSpace.smem, assumed_align=_PANEL_BYTES)
        sA = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=_element(v)), layout.outer)
        gA = cute.local_tile(cute.domain_offset((token, 0), source.mA), _box(v), (0, panels * k_tile + panel))
        whole_boxes = cute.group_modes(sA, 0, 2), cute.group_modes(gA, 0, 2)
        tAsA, tAgA = cpasync.tma_partition(source.tma, 0, cute.make_layout(1), *whole_boxes)
        cute.copy(source.tma, tAgA, tAsA, tma_bar_ptr=barrier)


@cute.jit
def copy(v: Constexpr, source, target, token, second, k_tile, barrier):
    _copy_rows(v, source, target, token, k_tile, barrier)
    if const_expr(_in_halves(v)):
        if second > 0:  # the swizzle goes by the address, so a box can start on any row
            _copy_rows(v, source, target + second * _PANEL_BYTES, token + second, k_tile, barrier)
