"""Which output tiles and which part of K a block works on."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Int32

from qmm.backends.cute.kernels import experts, operands, ptx

_BAND_TOKENS = 1024  # tiles that run together come from this many tokens, so that they share operands in L2


class Schedule(NamedTuple):
    first: Int32
    stride: Int32
    rank: Int32  # in the cluster
    k_start: Int32
    k_stop: Int32


class Tile(NamedTuple):
    token: Int32  # its first
    strip: Int32  # the same
    alone: Boolean  # no other tile reads these weights
    exists: Boolean  # a grid that is not persistent has room for any routing, and so some blocks to spare

    @property
    def block(self):
        return self.strip >> 2


def strip_of(v, tile, index):
    """The weight's strip at an index of the tile. A tile that starts halfway through a block takes that half last."""
    if v.strips % 4 == 0:
        return tile.strip + index
    index = index + (tile.strip & 2)
    return tile.strip + cutlass.select_(index < v.strips, index, index - v.strips)


def count(p, v):
    """For a stack this reads `ends`, as `locate` does: both are for a whole warp, once the previous kernel is done."""
    token_tiles = experts.find(p, v, Int32(0)).total if v.stacked else p.token_tiles
    return token_tiles * ptx.ceil_div(p.n, v.tile_n)


def share(steps, part, parts):
    """The start and stop of one part's steps."""
    return [ptx.divide((part + i) * steps, parts)[0] for i in range(2)]


def schedule(p, v):
    """Persistent blocks, or clusters that share a tile's K."""
    k_tiles = operands.k_tiles(p)
    if not v.split:
        return Schedule(cute.arch.block_idx()[0], p.grid, Int32(0), Int32(0), k_tiles)
    first, stride, rank = cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0], cute.arch.block_idx_in_cluster()
    return Schedule(first, stride, rank, *share(k_tiles, rank, p.split_k))


def _place(v, index, token_tiles, feature_tiles):
    """The token tile and the feature tile."""
    if v.name == "mma":  # whose few tokens need no bands, and whose latency has no room for more divisions
        return ptx.divide(index, token_tiles)[::-1]
    height = _BAND_TOKENS // v.tile_m
    band, within = ptx.divide(index, height * feature_tiles)
    rows = cutlass.max(cutlass.min(token_tiles - band * height, height), 1)
    feature_tile, row = ptx.divide(within, rows)
    return band * height + row, feature_tile


def locate(p, v, index):
    """The operands as a tile sees them, and the tile."""
    feature_tiles, start, exists = ptx.ceil_div(p.n, v.tile_n), Int32(0), Boolean(True)
    if v.stacked:
        found = experts.find(p, v, ptx.divide(index, feature_tiles)[0])
        p, start, exists = operands.of_expert(p, v, found.expert, found.stop), found.start, found.stop > 0
        index -= found.before * feature_tiles
    token_tiles = cutlass.max(ptx.ceil_div(p.m - start, v.tile_m), 1) if v.stacked else p.token_tiles
    token_tile, feature_tile = _place(v, index, token_tiles, feature_tiles)
    token = start + token_tile * (p.tile_tokens if v.evens_tiles else v.tile_m)
    if v.evens_tiles:
        p = p._replace(m=cutlass.min(p.m, token + p.tile_tokens))
    return p, Tile(token, feature_tile * v.strips, token_tiles == 1, exists)


def claim(p, v, thread, parts=1):
    """As `locate`, for a block that is one of `parts` on a single tile.

    For a stack, this waits for the previous kernel, and does not return if the routing leaves the block nothing to do.
    """
    if v.stacked:
        ptx.wait_for_previous_kernel()
    own, tile = locate(p, v, ptx.divide(cute.arch.block_idx()[0], parts)[0])
    if v.stacked:
        experts.clear_unrouted(p, v, thread)
        ptx.exit_if(~tile.exists)
    return own, tile
