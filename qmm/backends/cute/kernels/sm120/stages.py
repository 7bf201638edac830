"""The block-scaled kernel's shared memory: a ring of stages, filled by one producer warp.

A stage is one run of memory, so that its address is all that a main loop keeps track of. It holds tokens, codes as
[block, chunk, strip], records as [block, K tile, strip], token scales, and its two barriers. Scales come a K tile at
a time, so where a stage is half of one, both halves carry the whole tile's.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr
from cutlass.cute.nvgpu import cpasync

from qmm.backends.cute.kernels import operands, ptx, warp_tile
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K

SCALE_TILE_TOKENS = 128


class Position(NamedTuple):
    stage: Int32  # its address
    phase: Int32
    first: Int32  # the first stage's


def first_stage():
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())


def start(phase):
    first = cute.arch.make_warp_uniform(first_stage())  # or ptxas works the address out again in the main loop
    return Position(first, Int32(phase), first)


def advance(v, at):
    wraps = at.stage == at.first + (v.stages - 1) * v.slot_bytes
    return Position(cutlass.select_(wraps, at.first, at.stage + v.slot_bytes), at.phase ^ Int32(wraps), at.first)


def codes(v, stage):
    return stage + v.activation_bytes


def records(v, stage):
    return codes(v, stage) + v.code_bytes


def token_scales(v, stage):
    """[128 tokens, K tile, 128x4 tile], or floats as [K tile, token]."""
    return records(v, stage) + v.record_bytes


def full(v, stage):
    return cute.make_ptr(Int64, stage + v.stage_bytes, cutlass.AddressSpace.smem, assumed_align=8)


def empty(v, stage):
    return full(v, stage) + 1


def move_on(v, at, waits):
    """Tell the producer that this thread has read this stage, and wait for the next if it is to be read too."""
    following = advance(v, at)
    # Before the wait, the fence stalls on the last reads, and a team's warp has no other beside it to hide that.
    if waits and v.teams > 1:
        cute.arch.mbarrier_wait(full(v, following.stage), following.phase)
    ptx.fence_before_refill()
    cute.arch.mbarrier_arrive(empty(v, at.stage))
    if waits and v.teams == 1:
        cute.arch.mbarrier_wait(full(v, following.stage), following.phase)
    return following


def skip(v, at, first_round, last_round):
    """Past the stages of the other team's job."""
    count = (at.stage - at.first) // v.slot_bytes + (last_round - first_round) * (v.round_k // v.tile_k)
    return Position(at.first + count % v.stages * v.slot_bytes, at.phase ^ (count // v.stages & 1), at.first)


def _blocks(p, v, job):
    """A tile that overhangs the weight reads its last block again."""
    return [cutlass.min(job.block + i, operands.row_blocks(p) - 1) for i in range(v.blocks)]


def prefetch(p, v, job):
    """Pull the first stages of the weight into L2, which is safe even while an earlier kernel still writes it."""
    first, tile_bytes = job.start * v.k_tiles, v.encoding.tile_bytes
    count = cutlass.min(p.prefetch_tiles, cutlass.min(job.stop * v.k_tiles, operands.k_tiles(p)) - first)
    for block in _blocks(p, v, job):
        ptx.prefetch_bulk(
            operands.block_codes(p, v, block) + Int64(first) * tile_bytes, count * tile_bytes, job.token == 0
        )


def _copy_weights(p, v, job, stage, piece, k_tile, chunk, policy):
    code_bytes, record_bytes = v.code_bytes // v.blocks // v.k_tiles, 4 * v.encoding.record_bytes
    barrier = ptx.address(full(v, stage))
    for i, block in enumerate(_blocks(p, v, job)):
        source, slot = operands.block_codes(p, v, block), i * v.k_tiles + piece
        target = codes(v, stage) + slot * code_bytes
        ptx.copy_bulk(target, source + Int64(chunk) * (4 * v.encoding.chunk_bytes), code_bytes, barrier, policy)
        if record_bytes:
            source = operands.block_records(p, v, block) + Int64(k_tile * operands.record_step(p) * record_bytes)
            target = records(v, stage) + slot * record_bytes
            ptx.copy_bulk(target, source, record_bytes, barrier, policy)


def _scale_tile(p, v, token, k_tile):
    """The address of the 128x4 tiles that hold a token's scales for a K tile."""
    row_tile = Int64(cutlass.min(token, p.m - 1) // SCALE_TILE_TOKENS)
    return p.tile_scales + (row_tile * Int64(operands.k_tiles(p)) + Int64(k_tile)) * v.scale_tile_bytes


def scale_place(token):
    """Of a token's word in a 128x4 tile."""
    return 16 * (token & 31) + 4 * (token >> 5 & 3)


def _copy_token_scales(p, v, job, stage, piece, k_tile):
    first, barrier, policy = token_scales(v, stage), ptx.address(full(v, stage)), ptx.cache_policy(False)
    if v.grouped_tokens:
        source, nbytes = operands.float_scales(p, k_tile), operands.float_scale_bytes(p, v, job.token)
        ptx.copy_bulk(first + 4 * v.tile_m * piece, source + 4 * Int64(job.token), nbytes, barrier, policy)
    elif v.scale_tile_bytes:
        for i, token in enumerate(range(0, v.tile_m, SCALE_TILE_TOKENS)):
            target = first + (i * v.k_tiles + piece) * v.scale_tile_bytes
            ptx.copy_bulk(target, _scale_tile(p, v, job.token + token, k_tile), v.scale_tile_bytes, barrier, policy)


def _gather_row(p, v, job, stage, step, row):
    token, inside = cutlass.min(job.token + row, p.m - 1), row < v.tile_m
    for piece, k_tile in enumerate(_k_tiles(p, v, step)):
        if v.grouped_tokens:
            source = operands.float_scales(p, k_tile) + 4 * Int64(token)
            ptx.copy_4(token_scales(v, stage) + 4 * (v.tile_m * piece + row), source, inside)
            continue
        source = _scale_tile(p, v, token, k_tile) + Int64(scale_place(token))
        target = token_scales(v, stage) + ((row >> 7) * v.k_tiles + piece) * v.scale_tile_bytes + scale_place(row)
        for start in range(0, v.scale_tile_bytes, 512):
            ptx.copy_4(target + start, source + start, inside)


@cute.jit
def _gather_token_scales(p, v: Constexpr, job, stage, step):
    """Into the places that they would have if the tile's first token were token 0."""
    for start in cutlass.range(0, v.tile_m, 32, unroll=1):
        _gather_row(p, v, job, stage, step, start + cute.arch.lane_idx())
    ptx.arrive_after_copies(ptx.address(full(v, stage)))


def _k_tiles(p, v, step):
    """A stage that overhangs K has the last K tile again, and TMA gives it tokens of zero."""
    return [cutlass.min(step * v.tile_k // TILE_K + piece, operands.k_tiles(p) - 1) for piece in range(v.k_tiles)]


def _copy_stage(p, v, job, stage, step, policy):
    """All but the tokens, and scales that are gathered."""
    nbytes = v.stage_bytes - (v.token_scale_bytes if v.stacked or v.grouped_tokens else 0)
    if v.grouped_tokens and not v.stacked:
        nbytes += v.k_tiles * operands.float_scale_bytes(p, v, job.token)
    cute.arch.mbarrier_arrive_and_expect_tx(full(v, stage), nbytes)
    for piece, k_tile in enumerate(_k_tiles(p, v, step)):
        chunk = step if v.tile_k == CHUNK_K else v.encoding.chunks * k_tile
        _copy_weights(p, v, job, stage, piece, k_tile, chunk, policy)
        if not v.stacked:
            _copy_token_scales(p, v, job, stage, piece, k_tile)


def _copy_tokens(v, tma, gA, layout, stage):
    pointer = cute.make_ptr(cutlass.Uint8, stage, cutlass.AddressSpace.smem, assumed_align=8 * v.panel_bytes)
    sA = cute.make_tensor(cute.recast_ptr(pointer, layout.inner, dtype=cutlass.Uint8), layout.outer)
    whole_tiles = cute.group_modes(sA, 0, 2), cute.group_modes(gA, 0, 2)
    tAsA, tAgA = cpasync.tma_partition(tma, 0, cute.make_layout(1), *whole_tiles)
    cute.copy(tma, tAgA, tAsA, tma_bar_ptr=full(v, stage))


@cute.jit
def produce(p, v: Constexpr, tma, mA, layout):
    at, stages_per_round = start(phase=1), const_expr(v.round_k // v.tile_k)
    for index in cutlass.range(cute.arch.block_idx()[0], warp_tile.job_count(p, v), p.grid, unroll=1):
        own, job = warp_tile.locate_job(p, v, index)
        gA = cute.local_tile(cute.domain_offset((job.token, 0), mA), (v.tile_m, v.row_bytes), (0, None))
        policy = ptx.cache_policy(job.alone)
        for step in cutlass.range(job.start * stages_per_round, job.stop * stages_per_round, unroll=1):
            cute.arch.mbarrier_wait(empty(v, at.stage), at.phase)
            with cute.arch.elect_one():
                _copy_stage(own, v, job, at.stage, step, policy)
            _copy_tokens(v, tma, gA[None, None, step], layout, at.stage)
            if const_expr(v.gathers_scales):
                _gather_token_scales(p, v, job, at.stage, step)
            at = advance(v, at)
