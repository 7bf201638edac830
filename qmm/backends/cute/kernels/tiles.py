"""Which output tiles and which part of K a block works on."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Int32

from qmm.backends.cute.kernels import operands

_BAND_TOKENS = 1024  # tiles that run together come from this many tokens, so that they share operands in L2


class Schedule(NamedTuple):
    first: Int32
    count: Int32
    stride: Int32
    rank: Int32  # in the cluster
    k_start: Int32
    k_stop: Int32


class Tile(NamedTuple):
    token_tile: Int32
    block: Int32  # the first of its 64-row blocks


def _extent(p, v):
    return (p.m + (v.tile_m - 1)) // v.tile_m, (p.n + (v.tile_n - 1)) // v.tile_n


def count(p, v):
    token_tiles, feature_tiles = _extent(p, v)
    return token_tiles * feature_tiles


def schedule(p, v):
    """Persistent blocks, or clusters that share a tile's K."""
    tiles, k_tiles = count(p, v), operands.k_tiles(p)
    if not v.split:
        return Schedule(cute.arch.block_idx()[0], tiles, p.grid, Int32(0), Int32(0), k_tiles)
    first, stride, rank = cute.arch.cluster_idx()[0], cute.arch.cluster_dim()[0], cute.arch.block_idx_in_cluster()
    return Schedule(first, tiles, stride, rank, rank * k_tiles // p.split_k, (rank + 1) * k_tiles // p.split_k)


def locate(p, v, index):
    token_tiles, feature_tiles = _extent(p, v)
    height = _BAND_TOKENS // v.tile_m
    band, within = index // (height * feature_tiles), index % (height * feature_tiles)
    rows = cutlass.min(token_tiles - band * height, height)
    return Tile(band * height + within % rows, within // rows * v.blocks)
