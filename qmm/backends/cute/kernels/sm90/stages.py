"""The wgmma kernel's shared memory: a ring of stages, filled by one producer warp."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr

from qmm.backends.cute.kernels import operands, ptx, tiles
from qmm.backends.cute.kernels.sm90 import tokens
from qmm.layouts.fragments import BLOCK_ROWS


class Shared(NamedTuple):
    tokens: Int32  # [stage, panel, token]
    token_descriptor: Int32  # the low word of a matrix descriptor of those
    codes: Int32
    records: Int32
    token_scales: Int32
    tables: Int32
    inbox: Int32
    full: cute.Pointer  # a barrier for each stage
    empty: cute.Pointer
    delivered: cute.Pointer  # the inbox's barrier


class Position(NamedTuple):
    stage: Int32
    phase: Int32


def carve(v):
    base = cute.arch.get_dyn_smem(cutlass.Uint8, 1024)
    sizes = [v.stages * size for size in (v.activation_bytes, v.code_bytes, v.record_bytes, v.token_scale_bytes)]
    sizes.append(v.table_bytes)
    first = cute.arch.make_warp_uniform(Int32(base.toint()))  # or ptxas works the address out again in the main loop
    starts = [first + sum(sizes[: i + 1]) for i in range(len(sizes))]
    full = cute.make_ptr(Int64, starts[-1] + v.inbox_bytes, cutlass.AddressSpace.smem, assumed_align=8)
    return Shared(first, (first & 0x3FFFF) >> 4, *starts, full, full + v.stages, full + 2 * v.stages)


def advance(v, at):
    wraps = at.stage == v.stages - 1
    return Position(cutlass.select_(wraps, Int32(0), at.stage + 1), at.phase ^ Int32(wraps))


def has_arrived(shared, at):
    """Asked early, this takes the barrier's latency off a main loop."""
    return ptx.has_completed(ptx.address(shared.full + at.stage), at.phase)


def release(shared, stage, when=None):
    """Tell the producer that this thread is done with a stage."""
    ptx.arrive(ptx.address(shared.empty + stage), when)


def _weight_sources(p, v, tile):
    """A tile that overhangs the weight reads its last block again."""
    blocks = [cutlass.min(tile.block + i, operands.row_blocks(p) - 1) for i in range(v.blocks)]
    return [(operands.block_codes(p, v, block), operands.block_records(p, v, block)) for block in blocks]


@cute.jit
def prefetch(p, v: Constexpr, work, lane):
    """Pull the start of the weight into L2, which is safe even while an earlier kernel still writes it."""
    tile = tiles.locate(p, v, work.first)[1]
    sources, tile_bytes = _weight_sources(p, v, tile), v.code_bytes // v.blocks
    count = cutlass.min(p.prefetch_tiles, work.k_stop - work.k_start)
    if tile.token == 0:
        with cute.arch.elect_one():
            for i in cutlass.range_constexpr(v.blocks):
                if const_expr(v.record_bytes > 0):
                    step = operands.record_step(p) * (v.record_bytes // v.blocks)
                    ptx.prefetch_bulk(
                        sources[i][1] + Int64(work.k_start * step), (count - 1) * step + v.record_bytes // v.blocks
                    )
            for k_tile in cutlass.range(work.k_start, work.k_start + count, unroll=1):
                for i in cutlass.range_constexpr(v.blocks):
                    ptx.prefetch_bulk(sources[i][0] + Int64(k_tile) * tile_bytes, tile_bytes)
        ptx.prefetch_line(operands.factors_address(p, v, tile.block * BLOCK_ROWS + 16 * (lane % v.strips)))
        ptx.prefetch_line(p.foldable)


def _copy_weights(p, v, shared, sources, k_tile, stage, policy):
    code_bytes, record_bytes, full = (
        v.code_bytes // v.blocks,
        v.record_bytes // v.blocks,
        ptx.address(shared.full + stage),
    )
    runs = 2 if v.name == "direct" and v.blocks > 1 else 1  # its MMA needs each chunk's strips evenly spaced
    for i, (codes, records) in enumerate(sources):
        for run in range(runs):
            target = shared.codes + stage * v.code_bytes + (run * v.blocks + i) * (code_bytes // runs)
            source = codes + Int64(k_tile) * code_bytes + run * (code_bytes // runs)
            ptx.copy_bulk(target, source, code_bytes // runs, full, policy)
        if record_bytes:
            source = records + Int64(k_tile * operands.record_step(p) * record_bytes)
            ptx.copy_bulk(
                shared.records + stage * v.record_bytes + i * record_bytes, source, record_bytes, full, policy
            )


def _gather_token_scales(p, v, shared, tile, k_tile, stage):
    lane, first = cute.arch.lane_idx(), operands.float_scales(p, k_tile)
    for start in range(0, v.tile_m, 32):
        source = first + 4 * Int64(cutlass.min(tile.token + start + lane, p.m - 1))
        target = shared.token_scales + stage * v.token_scale_bytes + 4 * (start + lane)
        ptx.copy_4(target, source, start + lane < v.tile_m)
    ptx.arrive_after_copies(ptx.address(shared.full + stage))


def tile_count(p, v, work):
    """A cluster's inbox serves one tile. Only ends that go backwards could ask for more."""
    return cutlass.min(tiles.count(p, v), work.stride) if v.split else tiles.count(p, v)


@cute.jit
def produce(p, v: Constexpr, shared, work, tensor_map):
    at = Position(Int32(0), Int32(1))
    for index in cutlass.range(work.first, tile_count(p, v, work), work.stride, unroll=1):
        own, tile = tiles.locate(p, v, index)
        sources, policy = _weight_sources(own, v, tile), ptx.cache_policy(tile.alone)
        copies_scales = const_expr(v.grouped_tokens and not v.stacked)
        scale_bytes = operands.float_scale_bytes(p, v, tile.token) if const_expr(copies_scales) else 0
        second = tokens.second_row(own, v, tile.token)
        nbytes = tokens.nbytes(v, second) + (v.code_bytes + v.record_bytes) + scale_bytes
        for k_tile in cutlass.range(work.k_start, work.k_stop, unroll=1):
            full = shared.full + at.stage
            cute.arch.mbarrier_wait(shared.empty + at.stage, at.phase)
            with cute.arch.elect_one():
                cute.arch.mbarrier_arrive_and_expect_tx(full, nbytes)
                _copy_weights(p, v, shared, sources, k_tile, at.stage, policy)
                if const_expr(copies_scales):
                    source = operands.float_scales(p, k_tile) + 4 * Int64(tile.token)
                    target = shared.token_scales + at.stage * v.token_scale_bytes
                    ptx.copy_bulk(target, source, scale_bytes, ptx.address(full), ptx.cache_policy(False))
            tokens.copy(v, tensor_map, shared.tokens + at.stage * v.activation_bytes, tile.token, second, k_tile, full)
            if const_expr(v.gathers_scales):
                _gather_token_scales(p, v, shared, tile, k_tile, at.stage)
            at = advance(v, at)
