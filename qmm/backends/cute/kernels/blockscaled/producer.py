"""Filling the `blockscaled` kernel's pipeline, from one producer warp.

A stage is one run of memory, so a mainloop tracks only its address. Codes lie as [block, chunk, strip], records as
[block, K tile, strip], and token scales as [128 tokens, K tile, 128x4 tile], or floats as [K tile, token]. Scales come
a K tile at a time, so where a stage is half of one, both halves carry the whole tile's.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import addresses, gather, pipeline, scheduler, slots, tma
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.pipeline import Pipeline
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.kernels.blockscaled.variant import SCALE_TILE_TOKENS, BlockScaled
from qmm.instructions import ptx
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K


def _blocks(p: KernelArgs, v: BlockScaled, work: WorkTile):
    """A tile that overhangs the weight reads its last block again."""
    return [cutlass.min(work.block + i, addresses.n_blocks(p) - 1) for i in range(v.n_blocks)]


def _k_tiles(p: KernelArgs, v: BlockScaled, step: Int32):
    """A stage that overhangs K has the last K tile again, and TMA gives it tokens of zero."""
    return [cutlass.min(step * v.tile_k // TILE_K + piece, addresses.k_tiles(p) - 1) for piece in range(v.k_tiles)]


def prefetch(p: KernelArgs, v: BlockScaled, work: WorkTile):
    """Pull the first stages of the weight into L2, which is safe even while an earlier kernel still writes it."""
    first, size = work.k_start * v.k_tiles, v.encoding.tile_bytes
    count = cutlass.min(p.prefetch_tiles, cutlass.min(work.k_stop * v.k_tiles, addresses.k_tiles(p)) - first)
    for block in _blocks(p, v, work):
        ptx.prefetch_bulk(addresses.block_codes(p, v, block) + Int64(first) * size, count * size, work.leads)


def _scale_tile(p: KernelArgs, v: BlockScaled, token: Int32, k_tile: Int32):
    """The address of the 128x4 tiles that hold a token's scales for a K tile."""
    row_tile = Int64(cutlass.min(token, p.m - 1) // SCALE_TILE_TOKENS)
    return p.act_group_scales + (row_tile * Int64(addresses.k_tiles(p)) + Int64(k_tile)) * v.scale_tile_bytes


def scale_place(token: Int32):
    """The place of a token's word in a 128x4 tile."""
    return 16 * (token & 31) + 4 * (token >> 5 & 3)


def _copy_token_scales(p: KernelArgs, v: BlockScaled, token: Int32, stage: Int32, full: Int32, i: int, k_tile: Int32):
    first, policy = stage + v.token_scales_at, ptx.cache_policy(False)
    if v.act_group_scales:
        source, nbytes = addresses.float_scales(p, k_tile), addresses.float_scale_bytes(p, v, token)
        ptx.copy_bulk(first + 4 * v.tile_m * i, source + 4 * Int64(token), nbytes, full, policy)
    elif v.scale_tile_bytes:
        for j, start in enumerate(range(0, v.tile_m, SCALE_TILE_TOKENS)):
            target = first + (j * v.k_tiles + i) * v.scale_tile_bytes
            ptx.copy_bulk(target, _scale_tile(p, v, token + start, k_tile), v.scale_tile_bytes, full, policy)


def _copy_stage(
    p: KernelArgs, v: BlockScaled, ring: Pipeline, work: WorkTile, stage: Int32, step: Int32, policy: Int64
):
    """Copy all but the tokens, and scales that are gathered. TMA's bytes are counted here."""
    code_bytes, record_bytes = v.code_bytes // v.n_blocks // v.k_tiles, 4 * v.encoding.record_bytes
    nbytes = v.stage_bytes - (v.token_scale_bytes if v.grouped or v.act_group_scales else 0)
    nbytes -= v.activation_bytes * v.gathers
    if v.act_group_scales and not v.grouped:
        nbytes += v.k_tiles * addresses.float_scale_bytes(p, v, work.token)
    pipeline.expect_bytes(v, ring, stage, nbytes)
    full = pipeline.full(v, ring, stage)
    for piece, k_tile in enumerate(_k_tiles(p, v, step)):
        chunk = step if v.tile_k == CHUNK_K else v.encoding.chunks * k_tile
        for i, block in enumerate(_blocks(p, v, work)):
            source, slot = addresses.block_codes(p, v, block), i * v.k_tiles + piece
            target = stage + v.codes_at + slot * code_bytes
            ptx.copy_bulk(target, source + Int64(chunk) * (4 * v.encoding.chunk_bytes), code_bytes, full, policy)
            if record_bytes:
                source = addresses.block_records(p, v, block) + Int64(k_tile * addresses.record_step(p) * record_bytes)
                ptx.copy_bulk(stage + v.records_at + slot * record_bytes, source, record_bytes, full, policy)
        if not v.grouped:
            _copy_token_scales(p, v, work.token, stage, full, piece, k_tile)


def _gather_token_scales(p: KernelArgs, v: BlockScaled, token: Int32, stage: Int32, step: Int32, row: Int32):
    """Copy a row's scales to the places that they would have if the tile's first token were token 0."""
    inside, first = row < v.tile_m, stage + v.token_scales_at
    for piece, k_tile in enumerate(_k_tiles(p, v, step)):
        if v.act_group_scales:
            source = addresses.float_scales(p, k_tile) + 4 * Int64(token)
            ptx.copy_4(first + 4 * (v.tile_m * piece + row), source, inside)
            continue
        source = _scale_tile(p, v, token, k_tile) + Int64(scale_place(token))
        target = first + ((row >> 7) * v.k_tiles + piece) * v.scale_tile_bytes + scale_place(row)
        for start in range(0, v.scale_tile_bytes, 512):
            ptx.copy_4(target + start, source + start, inside)


@cute.jit
def produce(whole: KernelArgs, v: Constexpr[BlockScaled], ring: Pipeline, schedule: Schedule, maps: list):
    at, stages_per_round = pipeline.start(ring, producer=True), const_expr(v.round_k // v.tile_k)
    tokens = slots.of_activations(whole, v)
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        policy, rows = ptx.cache_policy(work.read_once), cutlass.min(p.m - work.token, v.tile_m)
        sources = gather.load_sources(p, v, work.token, 0) if const_expr(v.gathers) else None
        for step in cutlass.range(work.k_start * stages_per_round, work.k_stop * stages_per_round, unroll=1):
            pipeline.acquire(v, ring, at)
            with cute.arch.elect_one():
                _copy_stage(p, v, ring, work, at.stage, step, policy)
            if const_expr(v.gathers):
                gather.copy(whole, v, at.stage, step, sources, rows, Int32(0))
            else:
                tma.copy(v, maps, 0, at.stage, work.token, step, pipeline.full(v, ring, at.stage))
            if const_expr(v.gathers_scales):
                for start in cutlass.range(0, v.tile_m, 32, unroll=1):
                    row = start + cute.arch.lane_idx()
                    _gather_token_scales(tokens, v, slots.source(p, v, work.token + row), at.stage, step, row)
            if const_expr(v.gather_warps):
                pipeline.arrive_after_gather(v, ring, at.stage)
            at = pipeline.advance(v, ring, at)
