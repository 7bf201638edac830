"""Which codes a sparse weight keeps, in the order of the sparse MMA's metadata.

Two of every four units are kept: a unit is a column, or an aligned pair of columns for E2M1. Each four has a nibble,
with the two kept indices in ascending order from its low bits. Words are int32 [N/64 blocks, K/128 tiles, 4 strips,
32 lanes * words a lane], and a word holds eight nibbles. Lane `4g + t` has, as in `fragments`, rows `2g` and `2g + 1`:

- Integers, for a 16-bit MMA: word `w` has columns `64w + 16t` and up, with a half for each row.
- Floats, for an 8-bit or block-scaled MMA: row `t % 2` alone, and half `t // 2` of the columns of step `w`. A step is
  64 columns, or 128 for E2M1, whose lanes therefore have one word instead of two.
"""

import torch

from qmm.formats import Format
from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.groups import TILE_K
from qmm.tensors.nibbles import join_nibbles, split_nibbles


def _kept(mask: int) -> int:
    """The nibble of a four whose nonzero units are the bits of `mask`."""
    first, second = sorted(sorted(range(4), key=lambda unit: not mask >> unit & 1)[:2])
    return first | second << 2


_NIBBLES = sum(_kept(mask) << 4 * mask for mask in range(15))  # a table in an int64, so that no tensor is uploaded


def _places(nibbles: torch.Tensor, unit: int) -> torch.Tensor:
    return torch.stack((nibbles & 3, nibbles >> 2), dim=-1).long()[..., None].expand(-1, -1, -1, unit)


def compress(codes: torch.Tensor, nonzero: torch.Tensor, kind: Format) -> tuple[torch.Tensor, torch.Tensor]:
    """The kept codes [N, K/2] and the nibbles, for whole tiles that follow the pattern."""
    fours = (codes.shape[0], -1, 4, kind.sparse_unit)
    mask = (nonzero.reshape(fours).any(-1).long() << torch.arange(4, device=codes.device)).sum(-1)
    nibbles = (_NIBBLES >> 4 * mask & 15).to(torch.uint8)
    return codes.reshape(fours).gather(2, _places(nibbles, kind.sparse_unit)).flatten(1), nibbles


def expand(kept: torch.Tensor, nibbles: torch.Tensor, zeros: torch.Tensor, kind: Format) -> torch.Tensor:
    """The inverse of `compress`. `zeros` is [N, K]: the code that stands for zero in each place."""
    rows, unit = kept.shape[0], kind.sparse_unit
    fours = zeros.reshape(rows, -1, 4, unit).scatter(2, _places(nibbles, unit), kept.reshape(rows, -1, 2, unit))
    return fours.flatten(1)


def _by_lane(kind: Format) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """The axes of a tile's nibbles in one row, and the order of (block, strip, g, row, tile, *those) in the words."""
    if kind.element.is_integer:
        return (2, 4, 4), (0, 4, 1, 2, 6, 5, 3, 7)  # word, t, nibble
    return (2 // kind.sparse_unit, 2, 8), (0, 4, 1, 2, 6, 3, 5, 7)  # word, half, nibble


def pack_metadata(nibbles: torch.Tensor, kind: Format) -> torch.Tensor:
    blocks, tiles = nibbles.shape[0] // BLOCK_ROWS, nibbles.shape[1] * 4 * kind.sparse_unit // TILE_K
    sizes, order = _by_lane(kind)
    lanes = nibbles.reshape(blocks, 4, 8, 2, tiles, *sizes).permute(order).reshape(blocks, tiles, 4, -1)
    return join_nibbles(lanes).view(torch.int32)


def unpack_metadata(words: torch.Tensor, kind: Format) -> torch.Tensor:
    (blocks, tiles), (sizes, order) = words.shape[:2], _by_lane(kind)
    packed, shape = words.contiguous().view(torch.uint8), (blocks, 4, 8, 2, tiles, *sizes)
    lanes = split_nibbles(packed).reshape([shape[axis] for axis in order])
    return lanes.permute([order.index(axis) for axis in range(len(order))]).reshape(blocks * BLOCK_ROWS, -1)
