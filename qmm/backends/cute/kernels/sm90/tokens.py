"""Bringing a tile's tokens into a stage by TMA, whose boxes have a fixed size.

A tile comes as its first half, then as its second half or the few slices of that which it needs. The last box is moved
back to end with the tile's rows, since TMA takes longer over a row past the tensor's end than over a real one. The rest
of the stage keeps what it held: that only reaches sums which are never stored.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.kernels import ptx
from qmm.formats import round_up

_PANEL_BYTES = 128  # of a row, which is what the swizzle spans
_SMALLEST_HALF = 16


class TensorMap(NamedTuple):
    tma: cute.CopyAtom
    mA: cute.Tensor  # (token, k)


class Boxes(NamedTuple):
    """What follows a tile's first box."""

    rows: Int32  # of the tile
    halves: Int32  # 0 or 1
    slices: Int32


def _element(v):
    """To TMA, which only moves them."""
    return cutlass.Uint8 if v.narrow else cutlass.Uint16


def _heights(v):
    """The tokens of the first box, then those of a slice if the kernel has any."""
    first = v.tile_m // 2 if v.tile_m >= 2 * _SMALLEST_HALF else v.tile_m
    return [first, round_up(v.tile_m // 8, 8)] if v.follows_share else [first]


def _box(v, height):
    return height, 8 * _PANEL_BYTES // v.operand_bits


def _layout(v, height):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, _element(v))
    return cute.tile_to_shape(atom, _box(v, height), (0, 1))


def tensor_maps(p, v):
    """On the host."""
    size = v.operand_bits // 8
    columns = (p.k + 31) & -32 if v.narrow else p.k  # 8-bit columns are reordered in runs
    pointer = cute.make_ptr(_element(v), p.a, cutlass.AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(p.a_stride // size, divby=16 // size)
    a = cute.make_tensor(pointer, cute.make_layout((p.m, columns), stride=(stride, 1)))
    operation, shapes = cpasync.CopyBulkTensorTileG2SOp(), [(_layout(v, rows), _box(v, rows)) for rows in _heights(v)]
    return [TensorMap(*cpasync.make_tiled_tma_atom(operation, a, *shape)) for shape in shapes]


def boxes(p, v, token):
    rows, (half, *slice_rows) = cutlass.min(p.m - token, v.tile_m), _heights(v)
    if not slice_rows:
        return Boxes(rows, Int32(rows > half) if half < v.tile_m else 0, 0)
    slices = ptx.ceil_div(cutlass.max(rows - half, 0), slice_rows[0])
    whole = slices * slice_rows[0] >= half
    return Boxes(rows, Int32(whole), cutlass.select_(whole, Int32(0), slices))


def nbytes(v, boxes):
    return ((1 + boxes.halves) * _heights(v)[0] + boxes.slices * _heights(v)[-1]) * v.row_bytes


def _copy_box(v, source, height, stage, token, row, k_tile, barrier):
    """The swizzle goes by the address, so a box can start on any row."""
    layout, panels = _layout(v, height), v.row_bytes // _PANEL_BYTES
    for panel in range(panels):
        address = stage + (row + panel * v.tile_m) * _PANEL_BYTES
        pointer = cute.make_ptr(_element(v), address, cutlass.AddressSpace.smem, assumed_align=_PANEL_BYTES)
        sA = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=_element(v)), layout.outer)
        mA = cute.domain_offset((token + row, 0), source.mA)
        gA = cute.local_tile(mA, _box(v, height), (0, panels * k_tile + panel))
        whole_boxes = cute.group_modes(sA, 0, 2), cute.group_modes(gA, 0, 2)
        tAsA, tAgA = cpasync.tma_partition(source.tma, 0, cute.make_layout(1), *whole_boxes)
        cute.copy(source.tma, tAgA, tAsA, tma_bar_ptr=barrier)


@cute.jit
def copy(v: Constexpr, maps, stage, token, boxes, k_tile, barrier):
    half, slice_rows = _heights(v)[0], _heights(v)[-1]
    _copy_box(v, maps[0], half, stage, token, 0, k_tile, barrier)
    if const_expr(half < v.tile_m):
        if boxes.halves > 0:
            _copy_box(v, maps[0], half, stage, token, boxes.rows - half, k_tile, barrier)
    if const_expr(len(maps) > 1):
        for i in cutlass.range_constexpr((half - 1) // slice_rows):
            if i < boxes.slices:
                _copy_box(v, maps[1], slice_rows, stage, token, boxes.rows - (i + 1) * slice_rows, k_tile, barrier)
