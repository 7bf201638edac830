"""Which tile a program computes."""

import triton
import triton.language as tl

_BAND_TOKENS = tl.constexpr(1024)  # tiles that run together come from this many tokens, so that they share L2
_SCAN = tl.constexpr(256)  # experts a step


@triton.jit
def locate(token_tiles, feature_tiles, v: tl.constexpr):
    """The index of its tile of tokens, and its first feature."""
    height: tl.constexpr = _BAND_TOKENS // v.tile_m
    band, within = tl.program_id(0) // (height * feature_tiles), tl.program_id(0) % (height * feature_tiles)
    rows = tl.minimum(token_tiles - band * height, height)
    return band * height + within % rows, within // rows * v.tile_n


@triton.jit
def _bound(ends, index, experts, m):
    """Where the rows of expert `index` end, within 0..M. The rows of no expert count as those of expert E."""
    end = tl.load(ends + index, (index >= 0) & (index < experts), other=0)
    return tl.where(index < experts, tl.minimum(tl.maximum(end, 0), m), m)


@triton.jit
def route(ends, experts, tile, m, v: tl.constexpr):
    """A tile's expert, its first token, and where that expert's end. A tile that is not needed has no tokens."""
    expert, within, earlier = -1, 0, 0
    for first in range(0, experts + 1, _SCAN):
        index = first + tl.arange(0, _SCAN)
        rows = _bound(ends, index, experts, m) - _bound(ends, index - 1, experts, m)
        tiles = tl.cdiv(tl.maximum(rows, 0), v.tile_m)
        place = tile - (earlier + tl.cumsum(tiles, 0) - tiles)
        owns = (place >= 0) & (place < tiles)
        expert = tl.maximum(expert, tl.max(tl.where(owns, index, -1), 0))
        within = tl.maximum(within, tl.max(tl.where(owns, place, 0), 0))
        earlier += tl.sum(tiles, 0)
    return expert, _bound(ends, expert - 1, experts, m) + within * v.tile_m, _bound(ends, expert, experts, m)
