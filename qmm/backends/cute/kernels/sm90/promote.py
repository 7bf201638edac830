"""The wgmma kernel's loop over K for FP8. It sums a K tile piece by piece, and adds each piece to real fp32 sums."""

import functools
import operator
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, const_expr
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.kernels import decode_narrow, ptx
from qmm.backends.cute.kernels.sm90 import instructions, multiply, stages
from qmm.backends.cute.kernels.sm90.instructions import Step


class Piece(NamedTuple):
    """Some tokens of one block, summed over one K tile."""

    total: list  # the block's fp32 sums
    part: list
    index: int
    row_scales: list | None
    metadata: list  # that no later piece needs


def _token_scales(v, shared, warp, stage, piece):
    first = shared.token_scales + stage * v.token_scale_bytes + 4 * v.piece * piece.index + 8 * (warp.lane & 3)
    return [ptx.load("shared", first + 32 * octet, 8, Float32) for octet in range(v.piece // 8) if v.grouped_tokens]


def scaled(value, factors):
    """The factors are multiplied first, since many values share them."""
    return value * functools.reduce(operator.mul, factors) if factors else value


def _promote(v, piece, token_scales):
    piece.part[:] = instructions.settled(piece.part)
    rows = piece.row_scales[:1] * 2 if v.block_scales and piece.row_scales else piece.row_scales
    for j, value in enumerate(piece.part):
        factors = [token_scales[j >> 2][j & 1]] if token_scales else []
        factors += [rows[j >> 1 & 1]] if rows else []
        piece.total[len(piece.part) * piece.index + j] += scaled(value, factors)


def _keeps(stage, reuses_part):
    """Always false, but ptxas cannot tell. So it reuses the registers of a part, instead of spilling."""
    return stage < 0 if reuses_part else False


def _load(v, shared, warp, at):
    stages.wait_for(shared, at)
    return multiply.load_stage(v, shared, warp, at.stage)


@cute.jit
def _load_following(v: Constexpr, shared, warp, loaded, following, ready, wanted):
    if wanted:
        if not ready:
            stages.wait_for(shared, following)
        loaded = multiply.load_stage(v, shared, warp, following.stage)
    return loaded


def _stage_of_bytes(v, shared, warp, sums, loaded, stage, following, goes_on):
    """Each piece is added while the next one multiplies, and the following stage is read behind the last addition."""
    earlier, pieces = None, v.tile_m // v.piece
    sums, parts = [list(total) for total in sums], [[Float32(0.0)] * (v.piece // 2) for _ in range(2)]
    for i, total in enumerate(sums):
        fragments = [multiply.fragment_of(v, None, loaded[i], step, None) for step in range(v.steps)]
        row_scales, metadata = decode_narrow.tile_scales(v.encoding, loaded[i].record), loaded[i].metadata
        for piece in range(pieces):
            turn = i * pieces + piece
            keep, part = _keeps(stage, turn >= 2), parts[turn % 2]
            warpgroup.fence()
            for step, fragment in enumerate(fragments):
                tokens = multiply.tokens_of(v, shared, stage, step, piece)
                inputs = Step(fragment, tokens, metadata[step : step + 1])
                part[:] = instructions.multiply(v.operand, part, inputs, step > 0 or keep)
            warpgroup.commit_group()
            if earlier is not None:
                token_scales = _token_scales(v, shared, warp, stage, earlier)
                multiply.wait(stage, 1, earlier.metadata)
                _promote(v, earlier, token_scales)
            earlier = Piece(total, part, piece, row_scales, metadata if piece + 1 == pieces else [])
    token_scales = _token_scales(v, shared, warp, stage, earlier)
    ready = stages.has_arrived(shared, following)
    multiply.wait(stage, 0, earlier.metadata)
    stages.release(shared, stage)
    loaded = _load_following(v, shared, warp, loaded, following, ready, goes_on)
    _promote(v, earlier, token_scales)
    return sums, loaded


def _stage_of_nibbles(v, shared, warp, sums, loaded, stage, following, goes_on):
    """A block's first MMA starts before the rest is decoded, and another warpgroup multiplies while this one adds."""
    sums, part, pieces = [list(total) for total in sums], [Float32(0.0)] * (v.piece // 2), v.tile_m // v.piece
    for i, total in enumerate(sums):
        fragments, row_scales = [], decode_narrow.tile_scales(v.encoding, loaded[i].record)
        for index in range(pieces):
            keep, last = _keeps(stage, i + index > 0), (i + 1, index + 1) == (len(sums), pieces)
            for step in range(v.steps):
                if index == 0:
                    fragments.append(multiply.fragment_of(v, None, loaded[i], step, None))
                if index == 0 or step == 0:
                    warpgroup.fence()
                inputs = Step(fragments[step], multiply.tokens_of(v, shared, stage, step, index), [])
                part[:] = instructions.multiply(v.operand, part, inputs, step > 0 or keep)
            warpgroup.commit_group()
            piece = Piece(total, part, index, row_scales, [])
            token_scales = _token_scales(v, shared, warp, stage, piece)
            if last and v.reads_ahead:
                ready = stages.has_arrived(shared, following)
                loaded = _load_following(v, shared, warp, loaded, following, ready, goes_on)
            warpgroup.wait_group(0)
            if last:
                stages.release(shared, stage)
            _promote(v, piece, token_scales)
    return sums, loaded


@cute.jit
def sum_in_pieces(v: Constexpr, shared, work, warp, at):
    one_stage = functools.partial(_stage_of_nibbles if const_expr(v.widens) else _stage_of_bytes, v)
    sums, loaded = multiply.new_sums(v), _load(v, shared, warp, at) if const_expr(v.reads_ahead) else []
    for following in cutlass.range(work.k_start + 1, work.k_stop + 1, unroll=1):
        stage, after, goes_on = at.stage, stages.advance(v, at), following < work.k_stop
        if const_expr(v.reads_ahead):
            sums, loaded = one_stage(shared, warp, sums, loaded, stage, after, goes_on)
        else:
            sums = one_stage(shared, warp, sums, _load(v, shared, warp, at), stage, after, goes_on)[0]
        at = after
    return sums, at
