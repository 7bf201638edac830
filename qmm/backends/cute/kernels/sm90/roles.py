"""The warp-specialised Hopper kernel: two warps fill a ring of stages by TMA, and warpgroups multiply with `wgmma`.

Blocks are persistent, unless a cluster shares one tile's K. `wgmma` and `direct` are the two ways to multiply.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, const_expr
from cutlass.cute.nvgpu import cpasync

from qmm.backends.cute.kernels import decode_narrow, experts, ptx, tiles
from qmm.backends.cute.kernels.sm90 import cluster_sum, direct, held_sums, produce, stages, tokens, wgmma
from qmm.backends.cute.kernels.sm90.multiply import Warp
from qmm.backends.cute.kernels.sm90.variants import TABLES
from qmm.backends.cute.kernels.variants import QUAD_BYTES


@cute.jit
def _initialize_barriers(p, v: Constexpr, shared, work):
    with cute.arch.elect_one():
        for stage in cutlass.range_constexpr(v.stages):
            cute.arch.mbarrier_init(shared.full + stage, 1 + 32 * v.gathers_scales)
            cute.arch.mbarrier_init(shared.empty + stage, 32 * v.warps)
        if const_expr(v.split):
            cute.arch.mbarrier_init(shared.delivered, 1)
            nbytes = cluster_sum.owned_quads(p, v, work.rank) * p.split_k * QUAD_BYTES
            cute.arch.mbarrier_arrive_and_expect_tx(shared.delivered, nbytes)
    cute.arch.mbarrier_init_fence()


@cute.kernel
def kernel(p, v: Constexpr, tensor_maps):
    if const_expr(not v.promotes):
        held_sums.declare(v)
    thread = cute.arch.thread_idx()[0]
    index, lane = cute.arch.make_warp_uniform(thread >> 5), thread & 31
    shared, work = stages.carve(v), tiles.schedule(p, v)
    if index == v.warps:
        for i in cutlass.range_constexpr(len(tensor_maps)):
            cpasync.prefetch_descriptor(tensor_maps[i].tma)
        _initialize_barriers(p, v, shared, work)
    if const_expr(v.split):
        cute.arch.cluster_arrive_relaxed()
    if const_expr(not v.stacked):
        if index == 0:
            produce.prefetch(p, v, work, lane)
    if const_expr(v.table_bytes > 0):
        decode_narrow.store_table(shared.tables, thread, thread < TABLES)
    if const_expr(v.split):
        cute.arch.cluster_wait()
    if const_expr(v.table_bytes > 0 or not v.split):
        cute.arch.barrier()
    ptx.wait_for_previous_kernel()
    ptx.launch_dependents()

    if index >= v.warps:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_decrease(v.producer_registers)
        if index == v.warps:
            produce.bring_tokens(p, v, shared, work, tensor_maps)
        elif index == v.warps + 1:
            produce.bring_weights(p, v, shared, work)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        consume = direct.consume if const_expr(v.name == "direct") else wgmma.consume
        consume(p, v, shared, work, Warp(index, lane, (index >> 2) * v.blocks_per_warpgroup))
        if const_expr(v.stacked):
            experts.clear_unrouted(p, v, thread)


@cute.jit
def launch(p, v: Constexpr, stream):
    cluster = (p.split_k, 1, 1) if const_expr(v.split) else None
    kernel(p, v, tokens.tensor_maps(p, v)).launch(
        grid=(p.grid, 1, 1),
        block=(v.threads, 1, 1),
        cluster=cluster,
        smem=v.shared_bytes,
        stream=stream,
        use_pdl=True,
        min_blocks_per_mp=v.resident,
        preferred_smem_carveout=100,
    )
