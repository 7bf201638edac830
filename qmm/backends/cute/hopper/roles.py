"""Warp specialisation on Hopper: two producer warps fill the pipeline by TMA, and warpgroups multiply with `wgmma`.

CTAs are persistent, unless a cluster shares one tile's K.
"""

from collections.abc import Callable
from typing import NamedTuple

from cutlass import Constexpr, Int32, const_expr, cute

from qmm.backends.cute.common import experts, pipeline, scheduler, tma
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.hopper import cluster, drain, producers
from qmm.backends.cute.hopper.smem import carve
from qmm.backends.cute.hopper.variant import Hopper
from qmm.instructions import ptx
from qmm.layouts.codecs.table import TABLES
from qmm.layouts.codecs.table import cute as table


class Warp(NamedTuple):
    index: Int32
    lane: Int32


@cute.jit
def run(p: KernelArgs, v: Constexpr[Hopper], maps: list, consume: Constexpr[Callable]):
    """A kernel's body. Its warpgroups call `consume(p, v, smem, schedule, warp)`."""
    thread = cute.arch.thread_idx()[0]
    warp = Warp(cute.arch.make_warp_uniform(thread >> 5), thread & 31)
    smem, schedule = carve(v), scheduler.start(p, v)
    if warp.index == v.warps:
        tma.prefetch(maps)
        with cute.arch.elect_one():
            pipeline.initialize(v, smem.ring)
            drain.initialize(v, smem)
            if const_expr(v.split):
                cluster.initialize(p, v, smem)
        cute.arch.mbarrier_init_fence()
    if const_expr(v.split):
        cute.arch.cluster_arrive_relaxed()
    if const_expr(v.knows_work_early):
        if warp.index == 0:
            producers.prefetch(p, v, scheduler.take_run(p, v, schedule, early=True), warp.lane)
    if const_expr(v.table_bytes > 0):
        table.store_table(smem.tables, thread, thread < TABLES)
    if const_expr(v.split):
        cute.arch.cluster_wait()
    if const_expr(v.table_bytes > 0 or not v.split):
        cute.arch.barrier()
    ptx.pdl_wait()
    ptx.pdl_launch_dependents()
    schedule = scheduler.take_run(p, v, schedule)

    if warp.index >= v.warps:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_decrease(v.producer_registers)
        if const_expr(v.gathers):
            if warp.index == v.warps + v.gather_warps:
                producers.produce_weights(p, v, smem, schedule)
            else:
                producers.gather_tokens(p, v, smem, schedule, warp.index - v.warps)
        else:
            if warp.index == v.warps:
                producers.produce_tokens(p, v, smem, schedule, maps)
            elif warp.index == v.warps + 1:
                producers.produce_weights(p, v, smem, schedule)
            elif warp.index == v.warps + 2:
                if const_expr(v.output_stages > 0):
                    drain.run(p, v, smem, schedule, maps)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        consume(p, v, smem, schedule, warp)
        if const_expr(v.grouped and not v.routed):
            experts.clear_unrouted(p, v, thread)
