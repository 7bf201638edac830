"""The `wgmma` kernel's mainloop for FP8. It sums a K tile piece by piece, and promotes each piece to real fp32."""

import functools
from typing import NamedTuple

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.common import dequant, pipeline
from qmm.backends.cute.common.pipeline import State
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import STEP_BYTES
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.kernels.wgmma import e5m2, mainloop
from qmm.backends.cute.kernels.wgmma.mainloop import Warp
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.instructions import ptx, ptxas, wgmma
from qmm.instructions.wgmma import Step


class Piece(NamedTuple):
    """Some tokens of one block, summed over one K tile."""

    total: list  # The block's fp32 accumulators.
    part: list
    index: int
    row_scales: list | None
    metadata: list  # The metadata that no later piece needs.


def _token_scales(v: Wgmma, smem: Smem, warp: Warp, stage: Int32, piece: Piece):
    first = smem.token_scales + stage * v.token_scale_bytes + 4 * v.mma_n * piece.index + 8 * (warp.lane & 3)
    return [ptx.load("shared", first + 32 * octet, 8, Float32) for octet in range(v.mma_n // 8) if v.act_group_scales]


def _promote(v: Wgmma, piece: Piece, token_scales: list):
    piece.part[:] = ptxas.fence_accumulators(piece.part)
    rows = piece.row_scales[:1] * 2 if v.scales_2d and piece.row_scales else piece.row_scales
    for j, value in enumerate(piece.part):
        factors = [token_scales[j >> 2][j & 1]] if token_scales else []
        factors += [rows[j >> 1 & 1]] if rows else []
        piece.total[len(piece.part) * piece.index + j] += wgmma.promoted(value, factors)


@cute.jit
def _load_next(v: Constexpr[Wgmma], smem: Smem, warp: Warp, loaded: list, at: State, ready: Boolean, wanted: Boolean):
    if wanted:
        if not ready:
            pipeline.wait_full(v, smem.ring, at)
        loaded = mainloop.load_stage(v, smem, warp, at.stage)
    return loaded


def _w8_stage(v: Wgmma, smem: Smem, warp: Warp, acc: list, loaded: list, stage: Int32, after: State, goes_on: Boolean):
    """Each piece is added while the next one multiplies, and the following stage is read behind the last addition."""
    earlier, pieces = None, v.tile_m // v.mma_n
    acc, parts = [list(total) for total in acc], [[Float32(0.0)] * (v.mma_n // 2) for _ in range(2)]
    for i, total in enumerate(acc):
        fragments = [mainloop.byte_fragment(v, loaded[i], step) for step in range(v.steps)]
        row_scales, metadata = dequant.tile_scales(v.encoding, loaded[i].record), loaded[i].metadata
        for piece in range(pieces):
            turn = i * pieces + piece
            keep, part = turn >= 2 and ptxas.never(stage), parts[turn % 2]
            warpgroup.fence()
            for step, fragment in enumerate(fragments):
                tokens = mainloop.token_descriptor(v, smem, stage, step, piece)
                inputs = Step(fragment, tokens, metadata[step : step + 1])
                part[:] = wgmma.multiply(v.mma_type, part, inputs, step > 0 or keep)
            warpgroup.commit_group()
            if earlier is not None:
                token_scales = _token_scales(v, smem, warp, stage, earlier)
                mainloop.wait_for_mmas(stage, 1, earlier.metadata)
                _promote(v, earlier, token_scales)
            earlier = Piece(total, part, piece, row_scales, metadata if piece + 1 == pieces else [])
    token_scales = _token_scales(v, smem, warp, stage, earlier)
    ready = pipeline.is_full(v, smem.ring, after)
    mainloop.wait_for_mmas(stage, 0, earlier.metadata)
    pipeline.release(v, smem.ring, stage)
    loaded = _load_next(v, smem, warp, loaded, after, ready, goes_on)
    _promote(v, earlier, token_scales)
    return acc, loaded


def _w4_stage(v: Wgmma, smem: Smem, warp: Warp, acc: list, loaded: list, stage: Int32, after: State, goes_on: Boolean):
    """A block's first MMA starts before the rest is dequantized. Another warpgroup multiplies while this one adds."""
    acc, part, pieces = [list(total) for total in acc], [Float32(0.0)] * (v.mma_n // 2), v.tile_m // v.mma_n
    for i, total in enumerate(acc):
        fragments, row_scales = [], dequant.tile_scales(v.encoding, loaded[i].record)
        for index in range(pieces):
            keep, last = i + index > 0 and ptxas.never(stage), (i + 1, index + 1) == (len(acc), pieces)
            for step in range(v.steps):
                if index == 0:
                    fragments.append(mainloop.byte_fragment(v, loaded[i], step))
                if index == 0 or step == 0:
                    warpgroup.fence()
                inputs = Step(fragments[step], mainloop.token_descriptor(v, smem, stage, step, index), [])
                part[:] = wgmma.multiply(v.mma_type, part, inputs, step > 0 or keep)
            warpgroup.commit_group()
            piece = Piece(total, part, index, row_scales, [])
            token_scales = _token_scales(v, smem, warp, stage, piece)
            if last and v.reads_ahead:
                ready = pipeline.is_full(v, smem.ring, after)
                loaded = _load_next(v, smem, warp, loaded, after, ready, goes_on)
            warpgroup.wait_group(0)
            if last:
                pipeline.release(v, smem.ring, stage)
            _promote(v, piece, token_scales)
    return acc, loaded


@cute.jit
def run(v: Constexpr[Wgmma], smem: Smem, work: WorkTile, warp: Warp, at: State):
    """A work tile's accumulators, and the pipeline's next state."""
    one_stage = functools.partial(_w4_stage if const_expr(v.widens) else _w8_stage, v)
    acc = [[Float32(0.0)] * (v.tile_m // 2) for _ in range(v.warpgroup_blocks)]
    loaded = mainloop.wait_and_load(v, smem, warp, at) if const_expr(v.reads_ahead) else []
    for following in cutlass.range(work.k_start + 1, work.k_stop + 1, unroll=1):
        stage, after, goes_on = at.stage, pipeline.advance(v, smem.ring, at), following < work.k_stop
        if const_expr(v.reads_ahead):
            acc, loaded = one_stage(smem, warp, acc, loaded, stage, after, goes_on)
        else:
            acc = one_stage(smem, warp, acc, mainloop.wait_and_load(v, smem, warp, at), stage, after, goes_on)[0]
        at = after
    return acc, at


def _one_group(v: Wgmma, smem: Smem, acc: list, loaded: list, prescales: list, stage: Int32, step: Int32):
    """Add one k-step, whose codes are multiplied unscaled."""
    acc, gap = [list(total) for total in acc], ptx.constant("float16", 2.0**e5m2.GAP)
    for total, own, factors in zip(acc, loaded, prescales, strict=True):
        words = [x for chunk in own.chunks for x in chunk]
        scales = [dequant.group_floats(v.encoding, own.record, "scales", i) for i in range(v.steps)]
        choices = [words[2 * i : 2 * i + 2] + scales[i] for i in range(v.steps)]
        chosen = choices[0]
        for i in range(1, v.steps):
            chosen = [cutlass.select_(step == i, *both) for both in zip(choices[i], chosen, strict=True)]
        fragment = [ptxas.pinned(x) for x in e5m2.fragment(v, chosen[:2], 0, gap)]
        scales, part = [x * y for x, y in zip(chosen[2:], factors, strict=True)], [Float32(0.0)] * (v.mma_n // 2)
        for index in range(v.tile_m // v.mma_n):
            tokens = mainloop.token_descriptor(v, smem, stage, 0, index) + step * (STEP_BYTES >> 4)
            warpgroup.fence()
            part[:] = wgmma.multiply(v.mma_type, part, Step(fragment, tokens, []), index > 0 and ptxas.never(stage))
            warpgroup.commit_group()
            warpgroup.wait_group(0)
            _promote(v, Piece(total, part, index, scales, []), [])
    return acc


@cute.jit
def run_by_group(v: Constexpr[Wgmma], smem: Smem, work: WorkTile, warp: Warp, prescales: list, at: State):
    """`run` for an MXFP4 weight that E5M2 cannot hold. It promotes each group with its own scale, and is slow."""
    acc = [[Float32(0.0)] * (v.tile_m // 2) for _ in range(v.warpgroup_blocks)]
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        loaded = mainloop.wait_and_load(v, smem, warp, at)
        for step in cutlass.range(v.steps, unroll=1):
            acc = _one_group(v, smem, acc, loaded, prescales, at.stage, step)
        pipeline.release(v, smem.ring, at.stage)
        at = pipeline.advance(v, smem.ring, at)
    return acc, at
