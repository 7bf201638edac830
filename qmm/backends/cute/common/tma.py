"""Copying activations and outputs by TMA. A box is tokens by bytes, and lies in shared memory as swizzled panels."""

from typing import NamedTuple

import cutlass
from cutlass import Boolean, Int32, Int64, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.common import pipeline
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant

OUTPUT_COLUMNS = 64  # Those of a panel of 16-bit outputs.


class TensorMap(NamedTuple):
    atom: cute.CopyAtom
    mA: cute.Tensor  # (token, k)


def _box_layout(v: Variant, box: tuple[int, int]):
    """The type that TMA takes an element for, the box's shape in those, and its layout in shared memory."""
    element, shape = (cutlass.Uint8, box) if v.act_quantized else (cutlass.Uint16, (box[0], box[1] // 2))
    atom = warpgroup.make_smem_layout_atom(getattr(warpgroup.SmemLayoutAtomKind, f"K_SW{v.panel_bytes}"), element)
    return element, shape, cute.tile_to_shape(atom, shape, (0, 1))


def tensor_map(p: KernelArgs, v: Variant, box: tuple[int, int]):
    """Describe the activations, on the host. Quantized rows are padded, and have nothing between them."""
    element, shape, layout = _box_layout(v, box)
    size, columns = (1, Int32(p.a_stride)) if v.act_quantized else (2, p.k)
    pointer = cute.make_ptr(element, p.a, cutlass.AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(p.a_stride // size, divby=16 // size)
    a = cute.make_tensor(pointer, cute.make_layout((p.m, columns), stride=(stride, 1)))
    return TensorMap(*cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, layout, shape))


def _output_layout(v: Variant):
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, cutlass.Uint16)
    return cute.tile_to_shape(atom, (v.tile_m, OUTPUT_COLUMNS), (0, 1))


def output_map(p: KernelArgs, v: Variant, is_aligned: Boolean, loads: bool):
    """Describe `p.out`, on the host. The map is not used unless it `is_aligned`, but has to be valid all the same.

    A store has to end on any row, and TMA cuts a box short only at a tensor's edge. So its tensor has `tile_m` rows,
    and a third axis that slides them along the real ones. That tensor starts before `p.out`, which a load must not
    do: it faults if nothing is mapped there.
    """
    row_bytes = cutlass.select_(is_aligned, p.out_stride, Int64(16))
    first, stride = p.out & -16, cute.assume(row_bytes // 2, divby=8)
    if loads:
        operation, layout = cpasync.CopyBulkTensorTileG2SOp(), cute.make_layout((p.m, p.n), stride=(stride, 1))
    else:
        operation, first = cpasync.CopyBulkTensorTileS2GOp(), first - v.tile_m * row_bytes
        layout = cute.make_layout((v.tile_m, p.n, p.m + 1), stride=(stride, 1, stride))
    pointer = cute.make_ptr(cutlass.Uint16, first, cutlass.AddressSpace.gmem, assumed_align=16)
    tensor = cute.make_tensor(pointer, layout)
    return TensorMap(*cpasync.make_tiled_tma_atom(operation, tensor, _output_layout(v), (v.tile_m, OUTPUT_COLUMNS)))


def prefetch(maps: list[TensorMap]):
    for source in maps:
        cpasync.prefetch_descriptor(source.atom)


def copy(v: Variant, maps: list[TensorMap], which: int, target: Int32, token: Int32, column: Int32, barrier: Int32):
    """Copy one of `v.tma_boxes`, with a whole warp. `column` counts boxes. Past the tensor's end, TMA gives zeros.

    The swizzle goes by the address, so a box can start on any row of a panel.
    """
    (element, shape, layout), source = _box_layout(v, v.tma_boxes[which]), maps[which]
    box = cute.local_tile(cute.domain_offset((token, 0), source.mA), shape, (0, column))
    _copy_box(source.atom, box, element, layout, target, barrier)


def copy_outputs(
    v: Variant, tensor: TensorMap, place: Int32, token: Int32, rows: Int32, column: Int32, barrier: Int32 | None
):
    """Copy a panel with a whole warp: all of it to its `place` if there is a `barrier`, or else some `rows` from it."""
    if barrier is None:
        window = cute.domain_offset((v.tile_m - rows, column), tensor.mA[None, None, token + rows])
    else:
        window = cute.domain_offset((token, column), tensor.mA)
    box = cute.local_tile(window, (v.tile_m, OUTPUT_COLUMNS), (0, 0))
    _copy_box(tensor.atom, box, cutlass.Uint16, _output_layout(v), place, barrier)


def _copy_box(
    atom: cute.CopyAtom,
    box: cute.Tensor,
    element: type,
    layout: cute.ComposedLayout,
    place: Int32,
    barrier: Int32 | None,
):
    pointer = cute.make_ptr(element, place, cutlass.AddressSpace.smem, assumed_align=128)
    panels = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)
    whole_boxes = cute.group_modes(panels, 0, 2), cute.group_modes(box, 0, 2)
    in_shared, in_global = cpasync.tma_partition(atom, 0, cute.make_layout(1), *whole_boxes)
    if barrier is None:
        cute.copy(atom, in_shared, in_global)
    else:
        cute.copy(atom, in_global, in_shared, tma_bar_ptr=pipeline.pointer(barrier))
