"""Where a packed weight's parts lie. `sizes` counts its blocks of 64 rows, its K tiles and its tiles of records."""

import triton
import triton.language as tl

from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.rows import GIVEN_PLANE

_BLOCK_FACTORS = tl.constexpr((GIVEN_PLANE + 1) * BLOCK_ROWS * 2)  # Each plane has two for a row.


@triton.jit
def of_expert(stack, expert, sizes, v: tl.constexpr):
    """One expert's words, scale records and row factors."""
    words, groups, factors = stack
    row_blocks, k_tiles, record_tiles = sizes
    words += expert * row_blocks * k_tiles * v.weight.tile_words
    groups += expert * row_blocks * record_tiles * (4 * v.weight.record_bytes)
    return words, groups, factors + expert * row_blocks * _BLOCK_FACTORS


@triton.jit
def of_tile(words, groups, first_row, step, sizes, v: tl.constexpr):
    """A tile's blocks, and its strips' records for K tile `step`, or their first ones if that is None.

    A tile that overhangs the weight reads the last again.
    """
    row_blocks, k_tiles, record_tiles = sizes
    block = tl.minimum(first_row // 64 + tl.arange(0, v.tile_n // 64), row_blocks - 1).to(tl.int64)
    blocks = words + block * k_tiles * v.weight.tile_words
    strip = tl.minimum(first_row // 16 + tl.arange(0, v.tile_n // 16), 4 * row_blocks - 1).to(tl.int64)
    tile = strip // 4 * record_tiles
    if step is not None:
        tile += tl.minimum(step, record_tiles - 1)
    return blocks, groups + (tile * 4 + strip % 4) * v.weight.record_bytes
