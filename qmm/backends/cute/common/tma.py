"""Copying activations into shared memory by TMA. A box is tokens by bytes, and lands as swizzled panels."""

from typing import NamedTuple

import cutlass
from cutlass import Int32, cute
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.common import pipeline
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant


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


def prefetch(maps: list[TensorMap]):
    for source in maps:
        cpasync.prefetch_descriptor(source.atom)


def copy(v: Variant, maps: list[TensorMap], which: int, target: Int32, token: Int32, column: Int32, barrier: Int32):
    """Copy one of `v.tma_boxes`, with a whole warp. `column` counts boxes. Past the tensor's end, TMA gives zeros.

    The swizzle goes by the address, so a box can start on any row of a panel.
    """
    (element, shape, layout), source = _box_layout(v, v.tma_boxes[which]), maps[which]
    pointer = cute.make_ptr(element, target, cutlass.AddressSpace.smem, assumed_align=128)
    sA = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=element), layout.outer)
    gA = cute.local_tile(cute.domain_offset((token, 0), source.mA), shape, (0, column))
    whole_boxes = cute.group_modes(sA, 0, 2), cute.group_modes(gA, 0, 2)
    tAsA, tAgA = cpasync.tma_partition(source.atom, 0, cute.make_layout(1), *whole_boxes)
    cute.copy(source.atom, tAgA, tAsA, tma_bar_ptr=pipeline.pointer(barrier))
