"""The warpgroups' loop over tiles, with weights decoded into registers.

It computes the transposed product, since only the MMA's A operand can come from registers.
"""

import functools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, const_expr

from qmm.backends.cute.kernels import decode_narrow, operands, ptx, tiles
from qmm.backends.cute.kernels.decode import Decoder
from qmm.backends.cute.kernels.sm90 import cluster_sum, held_sums, multiply, promote, stages
from qmm.backends.cute.kernels.sm90.stages import Position
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.rows import always_foldable


def _load_token_scales(p, v, warp, tile):
    """A lane takes every 32nd token's; the epilogue shuffles them to where they are needed."""
    tokens = [tile.token + start + warp.lane for start in range(0, v.tile_m, 32)]
    return [operands.load_token_scale(p, token) for token in tokens]


class Ends(NamedTuple):
    """What a tile needs beside its stages. The first three have a pair of features' values for each block."""

    pre: list
    posts: list
    biases: list
    lane_scales: list | None


def _load_ends(p, v, warp, tile):
    features = [_feature(tile, warp, i) for i in range(v.blocks_per_warpgroup)]
    factors = [operands.load_factors(p, v, feature) for feature in features]
    pre, posts = [both[0] for both in factors], [both[1] for both in factors]
    if v.narrow:  # scales are applied in fp32, so `pre` is only there to be undone
        unit = decode_narrow.fragment_unit(v.encoding)
        posts = [[both[0][j] * both[1][j] * (1 / unit) for j in range(2)] for both in factors]
    biases = [operands.load_bias(p, feature) for feature in features]
    # A short tile cannot hide this load's latency later; a long one has no registers for it now.
    return Ends(pre, posts, biases, _load_token_scales(p, v, warp, tile) if v.narrow and v.tile_m <= 128 else None)


def _finish(p, v, shared, work, warp, tile, sums, ends):
    _, posts, biases, lane_scales = ends
    token, octets = tile.token + 2 * (warp.lane & 3), range(v.tile_m // 8)
    token_scales = [None for _ in octets]
    if v.narrow:
        lane_scales = lane_scales or _load_token_scales(p, v, warp, tile)
        lanes = [[8 * i + 2 * (warp.lane & 3) + odd for odd in range(2)] for i in range(4)]
        token_scales = [[cute.arch.shuffle_sync(lane_scales[i // 4], lane) for lane in lanes[i % 4]] for i in octets]
    cluster_sum.wait_for_inboxes(v)
    for i, total in enumerate(sums):
        bias = [cutlass.select_(work.rank == 0, x, Float32(0.0)) for x in biases[i]] if v.split else biases[i]
        quads = [[Float32(total[4 * octet + j]) for j in range(4)] for octet in octets]
        quads = [operands.finish_quad(quads[octet], posts[i], bias, token_scales[octet]) for octet in octets]
        if v.split:
            cluster_sum.send(p, v, shared, work.rank, 4 * (warp.block + i) + (warp.index & 3), warp.lane, quads)
        else:
            operands.store_quads(p, v, token, _feature(tile, warp, i), quads)
    if v.split:
        store = functools.partial(_store_quad, p, v, tile, warp.lane)
        cluster_sum.collect(p, v, shared, work.rank, warp.index, warp.lane, store)


def _store_quad(p, v, tile, lane, index, quad):
    strip, octet = ptx.divide(index, cluster_sum.octets(p, v))
    token, feature = tile.token + 8 * octet + 2 * (lane & 3), STRIP_ROWS * (tile.strip + strip) + 2 * (lane >> 2)
    operands.store_quads(p, v, token, feature, [quad])


def _feature(tile, warp, block):
    return (tile.block + warp.block + block) * BLOCK_ROWS + STRIP_ROWS * (warp.index & 3) + 2 * (warp.lane >> 2)


@cute.jit
def _sum(v: Constexpr, decoder: Constexpr, shared, work, warp, pre, choice, at, foldable):
    held_sums.clear(v)
    if const_expr(foldable is None):
        at = multiply.add_in_batches(v, decoder, shared, work, warp, pre, choice, at)
    else:
        if foldable:
            at = multiply.add_in_batches(v, decoder, shared, work, warp, pre, choice, at)
        else:
            at = multiply.add_in_turns(v, Decoder(v.encoding, v.operand), shared, work, warp, pre, at)
    return held_sums.read(v), at


@cute.jit
def _consume(whole, v: Constexpr, decoder: Constexpr, shared, work, warp, foldable=None):
    """`foldable` is given if the weight may not suit a folded `decoder`."""
    at = Position(Int32(0), Int32(0))
    for index in cutlass.range(work.first, stages.tile_count(whole, v, work), work.stride, unroll=1):
        p, tile = tiles.locate(whole, v, index)
        ends = _load_ends(p, v, warp, tile) if const_expr(v.loads_ends_first) else None
        if const_expr(v.promotes):
            sums, at = promote.sum_in_pieces(v, shared, work, warp, at)
        else:
            sums, at = _sum(v, decoder, shared, work, warp, ends.pre, multiply.width_choice(p, v, tile), at, foldable)
        if const_expr(not v.loads_ends_first):
            ends = _load_ends(p, v, warp, tile)
        _finish(p, v, shared, work, warp, tile, sums, ends)


@cute.jit
def consume(p, v: Constexpr, shared, work, warp):
    plain, folded = Decoder(v.encoding, v.operand), Decoder(v.encoding, v.operand, folded=True)
    if const_expr(v.narrow or plain.fold is None):
        _consume(p, v, plain, shared, work, warp)
    elif const_expr(always_foldable(v.encoding)):
        _consume(p, v, folded, shared, work, warp)
    elif const_expr(v.compiles_slowly):
        _consume(p, v, folded, shared, work, warp, operands.load_foldable(p))
    else:
        if operands.load_foldable(p):
            _consume(p, v, folded, shared, work, warp)
        else:
            _consume(p, v, plain, shared, work, warp)
