"""Codes in the order of the MMA's A fragments, which `mma.sync` and `wgmma` share.

Words are int32 [N/64 blocks, K/64 chunks, 4 strips, 32 * bits]. A strip of a chunk is 16 rows by four k-steps of 16:
what one warp dequantizes at a time. In one k-step, lane `4g + t` holds these codes, as registers r0 to r3:

    column:        2t   2t+1    ...    8+2t  8+2t+1
    row 2g       [ r0    r0 ]          [ r2    r2 ]     `row` counts down and `upper` across, and `odd` is the high
    row 2g + 1   [ r1    r1 ]          [ r3    r3 ]     half of a register. Each is 0 or 1.

The MMA calls those rows g and g + 8; making them neighbours lets a lane store two outputs at once. Each codec orders
these axes in its own way. A sparse weight's kept codes are a matrix of half the width, so a chunk covers 128 columns.
"""

import torch

from qmm.elements import Element
from qmm.layouts.codecs.codec import Codec
from qmm.tensors.nibbles import join_nibbles, split_nibbles, transpose_nibbles

BLOCK_ROWS = 64
STRIP_ROWS = 16
CHUNK_K = 64

# The k-step and `t` are split into their two bits.
_MATRIX_AXES = ("block", "strip", "g", "row", "chunk", "step1", "step0", "upper", "t1", "t0", "odd")


def _axes(codec: Codec) -> list[str]:
    return ["block", "chunk", "strip", *codec.order.split()]


def pack_codes(codes: torch.Tensor, element: Element, codec: Codec, per_byte: int = 1) -> torch.Tensor:
    """The words of uint8 `codes`, which are whole blocks by whole chunks. 4-bit ones may come two to a byte."""
    blocks, chunks = codes.shape[0] // BLOCK_ROWS, per_byte * codes.shape[1] // CHUNK_K
    axes, names, shape = _axes(codec), list(_MATRIX_AXES), (blocks, 4, 8, 2, chunks, *[2] * 5)
    if element.bits == 4:  # The matrix's last axis lies within a byte, and the codec's last one must.
        matrix = (codes if per_byte == 2 else join_nibbles(codes)).reshape(shape)
        if (in_byte := axes.pop()) != "odd":
            matrix = transpose_nibbles(matrix, dim := names.index(in_byte))
            names[dim] = "odd"
    else:
        matrix = (codes ^ element.zero_code).reshape(*shape, 2)
    lanes = matrix.permute([names.index(axis) for axis in axes])
    return codec.pack(lanes).reshape(blocks, chunks, 4, -1).view(torch.int32)


def unpack_codes(words: torch.Tensor, element: Element, codec: Codec) -> torch.Tensor:
    (blocks, chunks), lanes = words.shape[:2], codec.unpack(words.view(torch.uint8))
    lanes = split_nibbles(lanes) if element.bits == 4 else lanes ^ element.zero_code
    matrix = lanes.reshape(blocks, chunks, 4, 8, *[2] * 7).permute([_axes(codec).index(x) for x in _MATRIX_AXES])
    return matrix.reshape(blocks * BLOCK_ROWS, chunks * CHUNK_K)
