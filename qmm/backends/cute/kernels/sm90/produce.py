"""Filling the ring of stages. One warp brings the tokens, and another the weights.

Beside warps that multiply, one warp takes about half a microsecond over a stage's addresses, and would hold them up.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr

from qmm.backends.cute.kernels import operands, ptx, tiles
from qmm.backends.cute.kernels.sm90 import stages, tokens
from qmm.backends.cute.kernels.sm90.stages import Position
from qmm.layouts.fragments import STRIP_ROWS


def _weight_sources(p, v, tile):
    """Each block's codes and records. A tile that overhangs the weight reads its last block again."""
    blocks = [cutlass.min(tiles.strip_of(v, tile, 4 * i) >> 2, operands.row_blocks(p) - 1) for i in range(v.blocks)]
    return [(operands.block_codes(p, v, block), operands.block_records(p, v, block)) for block in blocks]


@cute.jit
def prefetch(p, v: Constexpr, work, lane):
    """Pull the start of the weight into L2, which is safe even while an earlier kernel still writes it."""
    tile = tiles.locate(p, v, work.first)[1]
    sources, tile_bytes = _weight_sources(p, v, tile), v.encoding.tile_bytes
    record_bytes = 4 * v.encoding.record_bytes
    count = cutlass.min(p.prefetch_tiles, work.k_stop - work.k_start)
    if tile.token == 0:
        with cute.arch.elect_one():
            for i in cutlass.range_constexpr(v.blocks):
                if const_expr(v.record_bytes > 0):
                    step = operands.record_step(p) * record_bytes
                    ptx.prefetch_bulk(sources[i][1] + Int64(work.k_start * step), (count - 1) * step + record_bytes)
            for k_tile in cutlass.range(work.k_start, work.k_start + count, unroll=1):
                for i in cutlass.range_constexpr(v.blocks):
                    ptx.prefetch_bulk(sources[i][0] + Int64(k_tile) * tile_bytes, tile_bytes)
        ptx.prefetch_line(operands.factors_address(p, v, STRIP_ROWS * (tile.strip + lane % v.strips)))
        ptx.prefetch_line(p.foldable)


def _steps(p, v):
    """From one K tile of a block to the next: in its codes, and in its records."""
    return v.encoding.tile_bytes, Int64(operands.record_step(p) * (4 * v.encoding.record_bytes))


def _moved(sources, steps):
    return [[source + step for source, step in zip(both, steps, strict=True)] for both in sources]


def _copy_weights(v, shared, sources, stage, policy):
    runs = 2 if v.name == "direct" and v.blocks > 1 else 1  # its MMA needs each chunk's strips evenly spaced
    strip_bytes, record_bytes = v.code_bytes // v.strips // runs, v.encoding.record_bytes
    full = ptx.address(shared.full + stage)
    for i, (codes, records) in enumerate(sources):
        strips = min(4, v.strips - 4 * i)
        for run in range(runs):
            target = shared.codes + stage * v.code_bytes + (run * v.strips + 4 * i) * strip_bytes
            ptx.copy_bulk(target, codes + 4 * run * strip_bytes, strips * strip_bytes, full, policy)
        if record_bytes:
            target = shared.records + stage * v.record_bytes + 4 * i * record_bytes
            ptx.copy_bulk(target, records, strips * record_bytes, full, policy)


@cute.jit
def bring_weights(whole, v: Constexpr, shared, work):
    """Addresses are carried from stage to stage, or ptxas works each out afresh."""
    at, steps = Position(Int32(0), Int32(1)), _steps(whole, v)
    for index in cutlass.range(work.first, stages.tile_count(whole, v, work), work.stride, unroll=1):
        p, tile = tiles.locate(whole, v, index)
        sources, policy = _weight_sources(p, v, tile), ptx.cache_policy(tile.alone)
        sources = _moved(sources, [Int64(work.k_start) * step for step in steps])
        if const_expr(v.strips % 4):  # only `direct` takes half a block, and both halves have the same scales
            sources[-1][0] += Int64((tile.strip & 2) * v.encoding.chunk_bytes)
        for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
            cute.arch.mbarrier_wait(shared.empty + at.stage, at.phase)
            with cute.arch.elect_one():
                _copy_weights(v, shared, sources, at.stage, policy)
            at, sources = stages.advance(v, at), _moved(sources, steps)


def _gather_token_scales(p, v, shared, tile, k_tile, stage):
    lane, first = cute.arch.lane_idx(), operands.float_scales(p, k_tile)
    for start in range(0, v.tile_m, 32):
        source = first + 4 * Int64(cutlass.min(tile.token + start + lane, p.m - 1))
        target = shared.token_scales + stage * v.token_scale_bytes + 4 * (start + lane)
        ptx.copy_4(target, source, start + lane < v.tile_m)
    ptx.arrive_after_copies(ptx.address(shared.full + stage))


@cute.jit
def bring_tokens(whole, v: Constexpr, shared, work, tensor_maps):
    """This warp also tells each stage's barrier how many bytes to expect, the weights' included."""
    at, copies_scales = Position(Int32(0), Int32(1)), const_expr(v.grouped_tokens and not v.stacked)
    for index in cutlass.range(work.first, stages.tile_count(whole, v, work), work.stride, unroll=1):
        p, tile = tiles.locate(whole, v, index)
        scale_bytes = operands.float_scale_bytes(p, v, tile.token) if const_expr(copies_scales) else 0
        boxes = tokens.boxes(p, v, tile.token)
        nbytes = tokens.nbytes(v, boxes) + (v.code_bytes + v.record_bytes) + scale_bytes
        for k_tile in cutlass.range(work.k_start, work.k_stop, unroll=1):
            full = shared.full + at.stage
            cute.arch.mbarrier_wait(shared.empty + at.stage, at.phase)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, nbytes)
                if const_expr(copies_scales):
                    source = operands.float_scales(whole, k_tile) + 4 * Int64(tile.token)
                    target = shared.token_scales + at.stage * v.token_scale_bytes
                    ptx.copy_bulk(target, source, scale_bytes, ptx.address(full), ptx.cache_policy(False))
            tokens.copy(v, tensor_maps, shared.tokens + at.stage * v.activation_bytes, tile.token, boxes, k_tile, full)
            if const_expr(v.gathers_scales):
                _gather_token_scales(whole, v, shared, tile, k_tile, at.stage)
            at = stages.advance(v, at)
