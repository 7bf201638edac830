"""The `blockscaled` kernel, persistent and warp-specialised: TMA into the pipeline, and the block-scaled `mma.sync`.

With tiles of 128x128, two groups of four warps play ping-pong, so that one multiplies while the other stores. Plain FP8
takes the same instruction with scales of one, which is reported to be twice as fast as the unscaled one on GeForce.
int8 has no block-scaled MMA, and takes the plain one.
"""

import functools

import cutlass
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from qmm.backends.cute.common import addresses, experts, narrow, pipeline, scheduler, tma, warp_tile
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.pipeline import Pipeline
from qmm.backends.cute.common.scheduler import Schedule
from qmm.backends.cute.common.warp_tile import Warp
from qmm.backends.cute.kernels.blockscaled import mainloop, producer
from qmm.backends.cute.kernels.blockscaled.variant import BlockScaled
from qmm.instructions import ptx


def _ring(v: BlockScaled):
    first = cute.arch.make_warp_uniform(addresses.shared_base())  # Or ptxas works it out again in the mainloop.
    return Pipeline(first, Int32(v.stage_bytes))


def _end_turn(v: BlockScaled, group: Int32, has_next: Boolean):
    if v.consumer_groups > 1:
        pipeline.pass_turn(v, group, has_next)


@cute.jit
def _consume(whole: KernelArgs, v: Constexpr, ring: Pipeline, schedule: Schedule, group: Int32, warp: Warp):
    at, count, stride = pipeline.start(ring), scheduler.count(whole, v, schedule), schedule.stride
    for index in cutlass.range(schedule.first + group * stride, count, v.consumer_groups * stride, unroll=1):
        (p, work), acc = scheduler.locate(whole, v, schedule, index), warp_tile.new_acc(v)
        inputs = warp_tile.load_epilogue_inputs(p, v, warp, work) if const_expr(v.preloads_epilogue) else None
        if const_expr(v.consumer_groups > 1):
            if index > schedule.first:  # The other group has read the work tile before this one.
                start, stop = scheduler.k_range(p, v, index - stride)[1:]
                at = pipeline.skip(v, ring, at, (stop - start) * (v.round_k // v.tile_k))
                pipeline.wait_for_turn(v, group)
        end_turn = functools.partial(_end_turn, v, group, index + stride < count)
        at = mainloop.run(v, mainloop.Tile(ring, warp, work), at, acc, end_turn)
        warp_tile.reduce_and_finish(p, v, warp, work, acc, inputs)


@cute.kernel
def kernel(p: KernelArgs, v: Constexpr[BlockScaled], maps: list):
    thread, schedule = cute.arch.thread_idx()[0], scheduler.start(p, v)
    index, ring = cute.arch.make_warp_uniform(thread >> 5), _ring(v)
    if index == v.warps:
        tma.prefetch(maps)
        with cute.arch.elect_one():
            pipeline.initialize(v, ring)
        cute.arch.mbarrier_init_fence()
        if const_expr(v.knows_work_early):
            own, work = scheduler.locate(p, v, schedule, schedule.first, early=True)
            with cute.arch.elect_one():
                producer.prefetch(own, v, work)
    narrow.store_tables(v, thread)
    cute.arch.barrier()
    ptx.pdl_wait()
    ptx.pdl_launch_dependents()

    if index >= v.warps:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_decrease(v.producer_registers)
        if index == v.warps:
            producer.produce(p, v, ring, schedule, maps)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        group = index >> 2 if const_expr(v.consumer_groups > 1) else Int32(0)
        lane = cute.arch.lane_idx()  # From `thread`, ptxas would spill it in the largest tile of FP6 experts.
        _consume(p, v, ring, schedule, group, warp_tile.place_warp(v, index & (v.stage_readers - 1), lane))
        if const_expr(v.grouped and not v.routed):
            experts.clear_unrouted(p, v, thread)
