"""Filling Hopper's pipeline. One warp brings the tokens, and another the weights.

Beside warps that multiply, one warp takes about half a microsecond over a stage's addresses, and would hold them up.
"""

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import addresses, gather, pipeline, scheduler, slots, tma
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.hopper import drain
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.hopper.variant import Hopper
from qmm.instructions import ptx
from qmm.layouts.fragments import STRIP_ROWS


def _weight_sources(p: KernelArgs, v: Hopper, work: WorkTile):
    """Each block's codes and records. A tile that overhangs the weight reads its last block again."""
    last = addresses.n_blocks(p) - 1
    blocks = [cutlass.min(scheduler.strip_of(v, work, 4 * i) >> 2, last) for i in range(v.n_blocks)]
    return [(addresses.block_codes(p, v, block), addresses.block_records(p, v, block)) for block in blocks]


@cute.jit
def prefetch(p: KernelArgs, v: Constexpr[Hopper], schedule: Schedule, lane: Int32):
    """Pull the start of the weight into L2, which is safe even while an earlier kernel still writes it."""
    p, work = scheduler.locate(p, v, schedule, schedule.first, early=True)
    sources, tile_bytes = _weight_sources(p, v, work), v.encoding.tile_bytes
    record_bytes = 4 * v.encoding.record_bytes
    count = cutlass.min(p.prefetch_tiles, work.k_stop - work.k_start)
    if work.leads:
        with cute.arch.elect_one():
            for i in cutlass.range_constexpr(v.n_blocks):
                if const_expr(v.record_bytes > 0):
                    step = addresses.record_step(p) * record_bytes
                    ptx.prefetch_bulk(sources[i][1] + Int64(work.k_start * step), (count - 1) * step + record_bytes)
            for k_tile in cutlass.range(work.k_start, work.k_start + count, unroll=1):
                for i in cutlass.range_constexpr(v.n_blocks):
                    ptx.prefetch_bulk(sources[i][0] + Int64(k_tile) * tile_bytes, tile_bytes)
        ptx.prefetch_line(addresses.row_factors(p, v, STRIP_ROWS * (work.strip + lane % v.strips)))
        ptx.prefetch_line(p.foldable)


def _moved(sources: list, steps: list):
    return [[source + step for source, step in zip(both, steps, strict=True)] for both in sources]


def _copy_weights(v: Hopper, smem: Smem, sources: list, stage: Int32, policy: Int64):
    strip_bytes, record_bytes = v.code_bytes // v.strips // v.weight_runs, v.encoding.record_bytes
    full = pipeline.full(v, smem.ring, stage)
    for i, (codes, records) in enumerate(sources):
        strips = min(4, v.strips - 4 * i)
        for run in range(v.weight_runs):
            target = smem.codes + stage * v.code_bytes + (run * v.strips + 4 * i) * strip_bytes
            ptx.copy_bulk(target, codes + 4 * run * strip_bytes, strips * strip_bytes, full, policy)
        if record_bytes:
            target = smem.records + stage * v.record_bytes + 4 * i * record_bytes
            ptx.copy_bulk(target, records, strips * record_bytes, full, policy)


@cute.jit
def produce_weights(whole: KernelArgs, v: Constexpr[Hopper], smem: Smem, schedule: Schedule):
    """Addresses are carried from stage to stage, or ptxas works each out afresh."""
    at = pipeline.start(smem.ring, producer=True)
    steps = [v.encoding.tile_bytes, Int64(addresses.record_step(whole) * (4 * v.encoding.record_bytes))]
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        sources, policy = _weight_sources(p, v, work), ptx.cache_policy(work.read_once)
        sources = _moved(sources, [Int64(work.k_start) * step for step in steps])
        if const_expr(v.strips % 4):  # Both halves of a block have the same scales in any kernel that takes a half.
            sources[-1][0] += Int64((work.strip & 2) * v.encoding.chunk_bytes)
        for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
            pipeline.acquire(v, smem.ring, at)
            with cute.arch.elect_one():
                _copy_weights(v, smem, sources, at.stage, policy)
            at, sources = pipeline.advance(v, smem.ring, at), _moved(sources, steps)
        at = drain.pass_stages(v, smem, at)


def _later_boxes(v: Hopper, rows: Int32):
    """TMA's boxes have a fixed size, so a tile comes as its first half, then as its second half or a few slices of it.

    This gives how many of each follow the first.
    """
    half, slice_rows = v.tma_boxes[0][0], v.tma_boxes[-1][0]
    if len(v.tma_boxes) == 1:
        return Int32(rows > half) if half < v.tile_m else 0, 0
    slices = ptx.ceil_div(cutlass.max(rows - half, 0), slice_rows)
    whole = slices * slice_rows >= half
    return Int32(whole), cutlass.select_(whole, Int32(0), slices)


def _copy_box(v: Hopper, maps: list, which: int, smem: Smem, stage: Int32, token: Int32, row: Int32, k_tile: Int32):
    first, panels = smem.tokens + stage * v.activation_bytes, v.row_bytes // v.panel_bytes
    for panel in range(panels):
        target = first + (row + panel * v.tile_m) * v.panel_bytes
        tma.copy(v, maps, which, target, token + row, panels * k_tile + panel, pipeline.full(v, smem.ring, stage))


def _gather_token_scales(p: KernelArgs, v: Hopper, smem: Smem, sources: list, k_tile: Int32, stage: Int32, turn: Int32):
    lane, scales = cute.arch.lane_idx(), addresses.float_scales(p, k_tile)
    for first, source in zip(gather.batches(v, turn), sources, strict=True):
        target = smem.token_scales + stage * v.token_scale_bytes + 4 * (first + lane)
        ptx.copy_4(target, scales + 4 * Int64(source), first + lane < v.tile_m)


@cute.jit
def gather_tokens(whole: KernelArgs, v: Constexpr[Hopper], smem: Smem, schedule: Schedule, turn: Int32):
    """`produce_tokens` for an expert layer's first product, from each of `v.gather_warps` warps."""
    at, tokens = pipeline.start(smem.ring, producer=True), slots.of_activations(whole, v)
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        sources, rows = gather.load_sources(p, v, work.token, turn), cutlass.min(p.m - work.token, v.tile_m)
        for k_tile in cutlass.range(work.k_start, work.k_stop, unroll=1):
            pipeline.acquire(v, smem.ring, at)
            if turn == 0:
                with cute.arch.elect_one():
                    pipeline.expect_bytes(v, smem.ring, at.stage, v.code_bytes + v.record_bytes)
            gather.copy(whole, v, smem.tokens + at.stage * v.activation_bytes, k_tile, sources, rows, turn)
            if const_expr(v.gathers_scales):
                _gather_token_scales(tokens, v, smem, sources, k_tile, at.stage, turn)
            pipeline.arrive_after_gather(v, smem.ring, at.stage)
            at = pipeline.advance(v, smem.ring, at)


@cute.jit
def produce_tokens(whole: KernelArgs, v: Constexpr[Hopper], smem: Smem, schedule: Schedule, maps: list):
    """This warp also tells each stage's barrier how many bytes to expect, the weights' included.

    The last box is moved back to end with the tile's rows, since TMA takes longer over a row past the tensor's end than
    over a real one. The rest of the stage keeps what it held, which only reaches sums that are never stored.
    """
    at, copies_scales = pipeline.start(smem.ring, producer=True), const_expr(v.act_group_scales and not v.grouped)
    half, slice_rows = v.tma_boxes[0][0], v.tma_boxes[-1][0]
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        scale_bytes = addresses.float_scale_bytes(p, v, work.token) if const_expr(copies_scales) else 0
        rows = cutlass.min(p.m - work.token, v.tile_m)
        halves, slices = _later_boxes(v, rows)
        nbytes = ((1 + halves) * half + slices * slice_rows) * v.row_bytes + (v.code_bytes + v.record_bytes)
        for k_tile in cutlass.range(work.k_start, work.k_stop, unroll=1):
            pipeline.acquire(v, smem.ring, at)
            with cute.arch.elect_one():
                pipeline.expect_bytes(v, smem.ring, at.stage, nbytes + scale_bytes)
                if const_expr(copies_scales):
                    source = addresses.float_scales(whole, k_tile) + 4 * Int64(work.token)
                    target = smem.token_scales + at.stage * v.token_scale_bytes
                    full = pipeline.full(v, smem.ring, at.stage)
                    ptx.copy_bulk(target, source, scale_bytes, full, ptx.cache_policy(False))
            _copy_box(v, maps, 0, smem, at.stage, work.token, 0, k_tile)
            if const_expr(half < v.tile_m):
                if halves > 0:
                    _copy_box(v, maps, 0, smem, at.stage, work.token, rows - half, k_tile)
            for i in cutlass.range_constexpr((half - 1) // slice_rows):
                if i < slices:
                    _copy_box(v, maps, 1, smem, at.stage, work.token, rows - (i + 1) * slice_rows, k_tile)
            if const_expr(v.gathers_scales):
                _gather_token_scales(whole, v, smem, gather.load_sources(whole, v, work.token, 0), k_tile, at.stage, 0)
                pipeline.arrive_after_gather(v, smem.ring, at.stage)
            at = pipeline.advance(v, smem.ring, at)
        at = drain.fill_stages(p, v, smem, work, maps, at)
