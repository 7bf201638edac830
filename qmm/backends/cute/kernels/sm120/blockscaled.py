"""The persistent, warp-specialised SM120 kernel: TMA into a ring of stages, and the block-scaled `mma.sync`.

Each k-step's operands are read while the step before multiplies. With tiles of 128x128, two teams of four warps take
the tiles in turn, so that one multiplies while the other stores. Plain FP8 takes the same instruction with scales of
one, which is reported to run at twice the rate of the unscaled one on GeForce cards.
"""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.kernels import experts, partial_sums, ptx, warp_tile
from qmm.backends.cute.kernels.sm120 import multiply, stages


def _round(v, warp, job, at, held, sums, at_end=None):
    """`at_end` marks a job's last round, and is called once that has nothing more to read."""
    steps, parts = v.round_k // v.step_k, warp_tile.new_sums(v) if v.promotes else None
    for step in range(1, steps + 1):
        following, goes_on = None, step < steps or at_end is None
        if step % v.steps_per_stage == 0:
            at = stages.move_on(v, at, goes_on)
        if goes_on:
            following = multiply.load(v, warp, job, at.stage, step % steps, held if step < steps else None)
        elif v.passes_turn_early:
            at_end()
        multiply.multiply(v, held, step - 1, sums, parts)
        if not (goes_on or v.passes_turn_early):
            at_end()
        held = following
    return at, held


def _end_turn(v, team, has_next):
    if v.teams > 1:
        ptx.pass_turn(team, has_next)


@cute.jit
def _consume(whole, v: Constexpr, team, warp):
    at, first, jobs = stages.start(phase=0), cute.arch.block_idx()[0], warp_tile.job_count(whole, v)
    for index in cutlass.range(first + team * whole.grid, jobs, v.teams * whole.grid, unroll=1):
        (p, job), sums = warp_tile.locate_job(whole, v, index), warp_tile.new_sums(v)
        ends = warp_tile.load_ends(p, v, warp, job) if const_expr(v.loads_ends_first) else None
        if const_expr(v.teams > 1):
            if index > first:
                at = stages.skip(v, at, *warp_tile.span(p, v, index - p.grid)[1:])
                ptx.wait_for_turn(team)
        cute.arch.mbarrier_wait(stages.full(v, at.stage), at.phase)
        held = multiply.load(v, warp, job, at.stage, 0, None)
        for _ in cutlass.range(job.start, job.stop - 1, unroll=1):
            at, held = _round(v, warp, job, at, held, sums)
        at = _round(v, warp, job, at, held, sums, functools.partial(_end_turn, v, team, index + p.grid < jobs))[0]
        warp_tile.finish(
            p, v, warp, job, sums, ends if const_expr(v.loads_ends_first) else warp_tile.load_ends(p, v, warp, job)
        )


@cute.kernel
def kernel(p, v: Constexpr, tma: cute.CopyAtom, mA: cute.Tensor, layout: cute.ComposedLayout):
    thread = cute.arch.thread_idx()[0]
    index = cute.arch.make_warp_uniform(thread >> 5)
    if index == v.warps:
        cpasync.prefetch_descriptor(tma)
        with cute.arch.elect_one():
            for i in cutlass.range_constexpr(v.stages):
                cute.arch.mbarrier_init(
                    stages.full(v, stages.first_stage() + i * v.slot_bytes), 1 + 32 * v.gathers_scales
                )
                cute.arch.mbarrier_init(stages.empty(v, stages.first_stage() + i * v.slot_bytes), 32 * v.team_warps)
            if const_expr(not v.stacked):
                stages.prefetch(p, v, warp_tile.locate_job(p, v, cute.arch.block_idx()[0])[1])
        cute.arch.mbarrier_init_fence()
    cute.arch.barrier()
    ptx.wait_for_previous_kernel()
    ptx.launch_dependents()

    if index >= v.warps:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_decrease(v.producer_registers)
        if index == v.warps:
            stages.produce(p, v, tma, mA, layout)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        team = index >> 2 if const_expr(v.teams > 1) else Int32(0)
        _consume(p, v, team, warp_tile.place_warp(v, index & (v.team_warps - 1), thread & 31))
        if const_expr(v.stacked):
            experts.clear_unrouted(p, v, thread)


@cute.jit
def launch(p, v: Constexpr, stream):
    pointer = cute.make_ptr(cutlass.Uint8, p.a, cutlass.AddressSpace.gmem, assumed_align=16)
    stride = cute.assume(p.a_stride, divby=16)  # quantized rows are padded, and have nothing between them
    a = cute.make_tensor(pointer, cute.make_layout((p.m, Int32(p.a_stride)), stride=(stride, 1)))
    swizzle = getattr(warpgroup.SmemLayoutAtomKind, f"K_SW{v.panel_bytes}")
    atom = warpgroup.make_smem_layout_atom(swizzle, cutlass.Uint8)
    layout = cute.tile_to_shape(atom, (v.tile_m, v.row_bytes), (0, 1))
    tma, mA = cpasync.make_tiled_tma_atom(cpasync.CopyBulkTensorTileG2SOp(), a, layout, (v.tile_m, v.row_bytes))
    kernel(p, v, tma, mA, layout).launch(
        grid=(p.grid, 1, 1),
        block=(v.threads, 1, 1),
        smem=v.shared_bytes,
        stream=stream,
        use_pdl=True,
        min_blocks_per_mp=v.resident,
        preferred_smem_carveout=100,
    )
    if const_expr(v.split):
        partial_sums.launch(p, v, stream)
