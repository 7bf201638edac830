"""Codes in the order of the MMA's A fragments, which `mma.sync` and `wgmma` share.

Words are int32 [N/64 blocks, K/64 chunks, 4 strips, 32 * bits]. A strip of a chunk is 16 rows by four k-steps of 16:
what one warp decodes at a time. In step `j`, lane `4g + t` holds rows `2g + row` and columns
`16j + 8 * upper + 2t + odd`, for `row`, `upper` and `odd` of 0 and 1. The MMA calls those rows g and g + 8; making
them neighbours lets a lane store two outputs at once. Register `2 * upper + row` of the fragment has the even column
in its low half and the odd one in its high half, so decoders treat both halves of a word alike.

- 4 bits: a word a step, and a nibble of each half for each register. E2M1 moves the bits further: `E2M1_BITS`.
- 8 bits: a word for each step and row, which is also an 8-bit MMA's register; as [row, step, lane], which an MMA
  can read from shared memory as it is. Integers are two's complement.
- 6 bits: the words of 8 bits, by step and then row, with a code in the top of each byte and every fourth word dealt
  out to the spare bits of the three before it; in three planes of two words a lane.
- `int4_fp8`: a word a step, with a half for each row, which is the selector of a look-up in that row's table.
- E2M1 that is packed for a block-scaled MMA: that MMA's registers, a word for each 32 columns and row. A word lies
  within one run of 16 columns, so it is the codes of two neighbouring `t`, a nibble of each byte for each.

A sparse weight's kept codes are laid out as a matrix of half the width, so one chunk covers 128 columns. Integers are
as above. Floats are in the registers of the sparse MMA, each a run of neighbouring codes.
"""

import torch

from qmm.elements import E2M1
from qmm.formats import Format
from qmm.tensors.nibbles import join_nibbles, split_nibbles, transpose_nibbles

BLOCK_ROWS = 64
STRIP_ROWS = 16
CHUNK_K = 64

# Where each register's (mantissa, exponent low, exponent high, sign) lie in a half. A shift and a mask make the first
# three bf16 values; the last takes what is left, and one multiplication gathers it.
E2M1_BITS = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 14, 10, 11, 13)

# The step and `t` are split into their two bits.
_MATRIX_AXES = ("block", "strip", "g", "row", "chunk", "step1", "step0", "upper", "t1", "t0", "odd")


def _axes(kind: Format, block_scaled: bool, sparse: bool) -> tuple[str, ...]:
    if sparse and kind.element == E2M1:
        return ("block", "chunk", "strip", "g", "step0", "upper", "step1", "row", "t1", "t0", "odd")
    if sparse and not kind.element.is_integer:
        return ("block", "chunk", "strip", "g", "upper", "t1", "step1", "step0", "row", "t0", "odd")
    if block_scaled and kind.element == E2M1:
        return ("block", "chunk", "strip", "g", "step0", "t1", "step1", "row", "odd", "upper", "t0")
    by_row = kind.element.bits > 4 or kind.rounded_to is not None
    inner = ("row", "odd", "upper") if by_row else ("odd", "upper", "row")
    return ("block", "chunk", "strip", "g", "t1", "t0", "step1", "step0", *inner)


def _move_bits(halves: torch.Tensor, moves: list[tuple[int, int]]) -> torch.Tensor:
    """Bits that move by the same distance move together."""
    masks = dict.fromkeys((target - source for source, target in moves), 0)
    for source, target in moves:
        masks[target - source] |= 1 << target
    moved = torch.zeros_like(halves)
    for distance, mask in masks.items():
        moved |= (halves << distance if distance > 0 else halves >> -distance) & (mask - 2 * (mask & 0x8000))
    return moved


def pack_nibbles(pairs: torch.Tensor, kind: Format, block_scaled: bool, sparse: bool = False) -> torch.Tensor:
    """`pack_codes` for 4-bit codes that are two to a byte."""
    blocks, chunks = pairs.shape[0] // BLOCK_ROWS, 2 * pairs.shape[1] // CHUNK_K
    (*axes, in_byte), names = _axes(kind, block_scaled, sparse), list(_MATRIX_AXES[:-1])
    matrix = pairs.reshape(blocks, 4, 8, 2, chunks, *[2] * 5)
    if in_byte != "odd":
        matrix = transpose_nibbles(matrix, dim := names.index(in_byte))
        names[dim] = "odd"
    packed = matrix.permute([names.index(axis) for axis in axes]).reshape(blocks, chunks, 4, -1)
    if kind.element == E2M1 and not (block_scaled or sparse):
        packed = _move_bits(packed.view(torch.int16), list(enumerate(E2M1_BITS)))
    return packed.view(torch.int32)


def pack_codes(codes: torch.Tensor, kind: Format, block_scaled: bool, sparse: bool = False) -> torch.Tensor:
    """`codes` is uint8, and whole blocks by whole chunks."""
    blocks, chunks, element = codes.shape[0] // BLOCK_ROWS, codes.shape[1] // CHUNK_K, kind.element
    if element.bits == 4:
        return pack_nibbles(join_nibbles(codes), kind, block_scaled, sparse)
    matrix = codes.reshape(blocks, 4, 8, 2, chunks, *[2] * 6)
    lanes = matrix.permute([_MATRIX_AXES.index(axis) for axis in _axes(kind, block_scaled, sparse)]).reshape(-1, 32, 32)
    if element.bits == 8:
        packed = (lanes ^ element.zero_code).view(-1, 32, 4, 2, 4).transpose(1, 3)
    else:
        *kept, dealt = lanes.view(-1, 32, 2, 4, 4).unbind(3)
        packed = torch.stack([word << 2 | (dealt >> 2 * i) & 3 for i, word in enumerate(kept)], dim=1)
    return packed.reshape(blocks, chunks, 4, -1).view(torch.int32)


def unpack_codes(words: torch.Tensor, kind: Format, block_scaled: bool, sparse: bool = False) -> torch.Tensor:
    (blocks, chunks), element = words.shape[:2], kind.element
    if element.bits == 4:
        if element == E2M1 and not (block_scaled or sparse):
            words = _move_bits(words.view(torch.int16), [(target, source) for source, target in enumerate(E2M1_BITS)])
        lanes = split_nibbles(words.view(torch.uint8))
    elif element.bits == 8:
        lanes = words.view(torch.uint8).view(-1, 2, 4, 32, 4).transpose(1, 3) ^ element.zero_code
    else:
        kept = words.view(torch.uint8).view(-1, 3, 32, 2, 4).unbind(1)
        dealt = (kept[0] & 3) | (kept[1] & 3) << 2 | (kept[2] & 3) << 4
        lanes = torch.stack([*(word >> 2 for word in kept), dealt], dim=3)
    order = [_axes(kind, block_scaled, sparse).index(axis) for axis in _MATRIX_AXES]
    matrix = lanes.reshape(blocks, chunks, 4, 8, *[2] * 7).permute(order)
    return matrix.reshape(blocks * BLOCK_ROWS, chunks * CHUNK_K)
