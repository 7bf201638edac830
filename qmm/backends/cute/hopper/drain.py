"""Outputs that leave through the ring by TMA, so that a tile's stores and its residual's loads overlap with MMAs.

After its K tiles, a work tile takes `v.output_stages` more stages. Their activations' panels hold 64 columns each of
the residual, if there is one, and then of the outputs. A spare warp, the drainer, sends those on.

    producers                  consumers                                     drainer
    acquire, TMA --[ full ]--> add the residual, round, write --[ written ]--> TMA, release

Each stage has its own `written` barrier, and a tile uses that of its first output stage. With only one, a short K would
let a warp arrive for the next tile before another had arrived for this one.
Where TMA cannot address the output, the stages go round empty, and the consumers store it themselves.
"""

import functools
from collections.abc import Callable

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute

from qmm.backends.cute.common import epilogue, pipeline, scheduler, stores, tma
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.pipeline import State
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.common.tma import OUTPUT_COLUMNS
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.hopper.variant import Hopper
from qmm.instructions import ptx
from qmm.layouts.fragments import STRIP_ROWS

_ROW_BYTES = 2 * OUTPUT_COLUMNS
_BATCH = 8  # The runs whose residuals a consumer reads together.


def _first_column(v: Hopper, work: WorkTile):
    return work.strip * (STRIP_ROWS >> v.epilogue.gated)


def _panels(v: Hopper, i: int):
    """Those of a tile's `i`-th output stage."""
    count = v.row_bytes // _ROW_BYTES
    return range(i * count, min((i + 1) * count, v.output_panels))


def _written(v: Hopper, smem: Smem, stage: Int32):
    return pipeline.full(v, smem.ring, stage) + 2 * v.empty_offset


def initialize(v: Hopper, smem: Smem):
    """Set up the barriers, from one thread. They count the consumers and the weight producer."""
    for stage in range(v.stages if v.output_stages else 0):
        cute.arch.mbarrier_init(pipeline.pointer(_written(v, smem, stage)), 32 * (v.warps + 1))


@cute.jit
def _copy(
    p: KernelArgs,
    v: Constexpr,
    smem: Smem,
    work: WorkTile,
    tensor: tuple,
    i: Constexpr,
    stage: Int32,
    barrier: Int32 | None,
):
    """Copy the tile's `i`-th output stage: in, if there is a `barrier` to count its bytes, and otherwise out."""
    rows, panels = cutlass.min(p.m - work.token, v.tile_m), const_expr(_panels(v, i))
    if epilogue.can_stage(epilogue.output_of(p, v), v):
        for j in cutlass.range_constexpr(len(panels)):
            place = smem.tokens + stage * v.activation_bytes + j * v.tile_m * _ROW_BYTES
            tma.copy_outputs(
                v, tensor, place, work.token, rows, _first_column(v, work) + OUTPUT_COLUMNS * panels[j], barrier
            )


@cute.jit
def fill_stages(p: KernelArgs, v: Constexpr[Hopper], smem: Smem, work: WorkTile, maps: list, at: State):
    """The token producer's part, which returns the ring's next state."""
    for i in cutlass.range_constexpr(v.output_stages):
        nbytes = const_expr(len(_panels(v, i)) * v.tile_m * _ROW_BYTES * (v.residual_dtype is not None))
        pipeline.acquire(v, smem.ring, at)
        with cute.arch.elect_one():
            pipeline.expect_bytes(
                v, smem.ring, at.stage, Int32(epilogue.can_stage(epilogue.output_of(p, v), v)) * nbytes
            )
        if const_expr(nbytes > 0):
            _copy(p, v, smem, work, maps[-2], i, at.stage, pipeline.full(v, smem.ring, at.stage))
        if const_expr(v.gathers_scales):
            pipeline.arrive_after_gather(v, smem.ring, at.stage)
        at = pipeline.advance(v, smem.ring, at)
    return at


def pass_stages(v: Hopper, smem: Smem, at: State):
    """The weight producer's part. It holds up their release, or the ring could go round without it."""
    first = at.stage
    for _ in range(v.output_stages):
        pipeline.acquire(v, smem.ring, at)
        at = pipeline.advance(v, smem.ring, at)
    if v.output_stages:
        pipeline.arrive(_written(v, smem, first))
    return at


def _write(v: Hopper, smem: Smem, work: WorkTile, stage: Int32, token: Int32, column: Int32, runs: dict):
    """Write runs of the same columns. Each one's key is how many tokens it is past `token`, a multiple of 8."""
    panel, column = ptx.divide(column - _first_column(v, work), OUTPUT_COLUMNS)
    panel, ring_panels = panel + stage * (v.row_bytes // _ROW_BYTES), v.stages * v.row_bytes // _ROW_BYTES
    panel = cutlass.select_(panel < ring_panels, panel, panel - ring_panels)
    first = smem.tokens + ptx.swizzled((panel * v.tile_m + token - work.token) * _ROW_BYTES + 2 * column, _ROW_BYTES)
    for start in range(0, len(runs), _BATCH):
        batch = [(first + ahead * _ROW_BYTES, runs[ahead]) for ahead in list(runs)[start : start + _BATCH]]
        if v.residual_dtype:
            held = [stores.floats(v.residual_dtype, ptx.load("shared", place, 2 * len(run))) for place, run in batch]
            batch = [(place, [x + held[i][j] for j, x in enumerate(run)]) for i, (place, run) in enumerate(batch)]
        for place, run in batch:
            if len(run) == 1:
                ptx.store_half(place, ptx.to_pair(v.out_dtype, *run * 2), None, "shared")
            else:
                ptx.store("shared", place, [ptx.to_pair(v.out_dtype, *run[i : i + 2]) for i in range(0, len(run), 2)])


def with_stages(v: Hopper, smem: Smem, work: WorkTile, at: State, finish: Callable):
    """A consumer's part. It calls `finish` with the epilogue's `to_shared`, which is None if there are no stages."""
    first = at.stage
    for _ in range(v.output_stages):
        pipeline.wait_full(v, smem.ring, at)
        at = pipeline.advance(v, smem.ring, at)
    finish(functools.partial(_write, v, smem, work, first) if v.output_stages else None)
    if v.output_stages:
        pipeline.proxy_fence()
        pipeline.arrive(_written(v, smem, first))
    return at


@cute.jit
def run(whole: KernelArgs, v: Constexpr[Hopper], smem: Smem, schedule: Schedule, maps: list):
    """The drainer's part."""
    stage, phases = Int32(0), Int32(0)  # Bit `i` is the phase of stage `i`'s `written` barrier.
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        stage = ptx.divide(stage + work.k_stop - work.k_start, v.stages)[1]
        cute.arch.mbarrier_wait(pipeline.pointer(_written(v, smem, stage)), (phases >> stage) & 1)
        own, phases = stage, phases ^ (Int32(1) << stage)
        for i in cutlass.range_constexpr(v.output_stages):
            _copy(p, v, smem, work, maps[-1], i, own, None)
            cute.arch.cp_async_bulk_commit_group()
            own = pipeline.next_stage(v, own)
        for i in cutlass.range_constexpr(v.output_stages):
            cute.arch.cp_async_bulk_wait_group(v.output_stages - 1 - i, read=True)
            cute.arch.sync_warp()
            pipeline.release(v, smem.ring, stage, count=v.stage_readers)
            stage = pipeline.next_stage(v, stage)
