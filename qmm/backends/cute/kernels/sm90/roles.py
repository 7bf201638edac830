"""The warp-specialised Hopper kernel: one warp fills a ring of stages by TMA, and warpgroups multiply with `wgmma`.

Blocks are persistent, unless a cluster shares one tile's K. `wgmma` and `direct` are the two ways to multiply.
"""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.kernels import decode_narrow, experts, ptx, tiles
from qmm.backends.cute.kernels.sm90 import cluster_sum, direct, stages, wgmma
from qmm.backends.cute.kernels.sm90.multiply import Warp
from qmm.backends.cute.kernels.variants import QUAD_BYTES, TABLES
from qmm.layouts.groups import TILE_K


def _token_type(v):
    """To TMA, which only moves them."""
    return cutlass.Uint8 if v.narrow else cutlass.Uint16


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
def kernel(p, v: Constexpr, tma: cute.CopyAtom, mA: cute.Tensor, layout: cute.ComposedLayout):
    thread = cute.arch.thread_idx()[0]
    index, lane = cute.arch.make_warp_uniform(thread >> 5), thread & 31
    shared, work = stages.carve(v, _token_type(v), layout), tiles.schedule(p, v)
    if index == v.warps:
        cpasync.prefetch_descriptor(tma)
        _initialize_barriers(p, v, shared, work)
    if const_expr(v.split):
        cute.arch.cluster_arrive_relaxed()
    if const_expr(not v.stacked):
        if index == 0:
            stages.prefetch(p, v, work, lane)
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
            stages.produce(p, v, shared, work, tma, mA)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        consume = direct.consume if const_expr(v.name == "direct") else wgmma.consume
        consume(p, v, shared, work, Warp(index, lane, (index >> 2) * v.blocks_per_warpgroup))
        if const_expr(v.stacked):
            experts.clear_unrouted(p, v, thread)


@cute.jit
def launch(p, v: Constexpr, stream):
    dtype = _token_type(v)
    size = dtype.width // 8
    columns = (p.k + 31) & -32 if const_expr(v.narrow) else p.k  # 8-bit columns are reordered in runs
    pointer = cute.make_ptr(dtype, p.a, cutlass.AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(p.a_stride // size, divby=16 // size)
    a = cute.make_tensor(pointer, cute.make_layout((p.m, columns), stride=(stride, 1)))
    atom = warpgroup.make_smem_layout_atom(warpgroup.SmemLayoutAtomKind.K_SW128, dtype)
    layout = cute.tile_to_shape(atom, (v.tile_m, TILE_K, v.stages), (0, 1, 2))
    stage = cute.slice_(layout, (None, None, 0))
    tma, mA = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, stage, (v.tile_m, TILE_K))
    cluster = (p.split_k, 1, 1) if const_expr(v.split) else None
    kernel(p, v, tma, mA, layout).launch(
        grid=(p.grid, 1, 1),
        block=(v.threads, 1, 1),
        cluster=cluster,
        smem=v.shared_bytes,
        stream=stream,
        use_pdl=True,
        min_blocks_per_mp=v.resident,
        preferred_smem_carveout=100,
    )
