"""The warp-specialised Hopper kernel: TMA into a ring of stages, weights decoded into registers, and `wgmma`.

It computes the transposed product, since only the MMA's A operand can come from registers. Blocks are persistent,
unless a cluster shares one tile's K.
"""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, const_expr
from cutlass.cute.nvgpu import cpasync, warpgroup

from qmm.backends.cute.kernels import decode_narrow, experts, operands, ptx, tiles
from qmm.backends.cute.kernels.decode import Decoder
from qmm.backends.cute.kernels.sm90 import cluster_sum, direct, multiply, stages
from qmm.backends.cute.kernels.sm90.multiply import Warp
from qmm.backends.cute.kernels.sm90.stages import Position
from qmm.backends.cute.kernels.variants import QUAD_BYTES
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K
from qmm.layouts.rows import always_foldable


def _token_type(v):
    """To TMA, which only moves them."""
    return cutlass.Uint8 if v.narrow else cutlass.Uint16


def _load_token_scales(p, v, warp, tile):
    """A lane takes every 32nd token's; the epilogue shuffles them to where they are needed."""
    tokens = [tile.token + start + warp.lane for start in range(0, v.tile_m, 32)]
    return [operands.load_token_scale(p, token) for token in tokens]


def _finish(p, v, shared, work, warp, tile, sums, posts, biases, lane_scales):
    token, octets = tile.token + 2 * (warp.lane & 3), range(v.tile_m // 8)
    token_scales = [None for _ in octets]
    if v.narrow:
        lane_scales = lane_scales or _load_token_scales(p, v, warp, tile)
        lanes = [[8 * i + 2 * (warp.lane & 3) + odd for odd in range(2)] for i in range(4)]
        token_scales = [[cute.arch.shuffle_sync(lane_scales[i // 4], lane) for lane in lanes[i % 4]] for i in octets]
    for i, total in enumerate(sums):
        bias = [cutlass.select_(work.rank == 0, x, Float32(0.0)) for x in biases[i]] if v.split else biases[i]
        quads = [[Float32(total[4 * octet + j]) for j in range(4)] for octet in octets]
        quads = [operands.finish_quad(quads[octet], posts[i], bias, token_scales[octet]) for octet in octets]
        if v.split:
            cluster_sum.send(p, v, shared, work.rank, 4 * (warp.block + i) + (warp.index & 3), warp.lane, quads)
        else:
            operands.store_quads(p, v, token, _feature(tile, warp, i), quads)
    if v.split:
        store = functools.partial(_store_quad, p, v, tile, warp.lane)
        cluster_sum.collect(p, v, shared, work.rank, warp.index, warp.lane, store)


def _store_quad(p, v, tile, lane, index, quad):
    strip, octet = ptx.divide(index, v.tile_m // 8)
    token, feature = tile.token + 8 * octet + 2 * (lane & 3), STRIP_ROWS * (tile.strip + strip) + 2 * (lane >> 2)
    operands.store_quads(p, v, token, feature, [quad])


def _feature(tile, warp, block):
    return (tile.block + warp.block + block) * BLOCK_ROWS + STRIP_ROWS * (warp.index & 3) + 2 * (warp.lane >> 2)


@cute.jit
def _sum_in_batches(v: Constexpr, decoder: Constexpr, shared, work, warp, pre, at):
    sums, previous, in_use = multiply.new_sums(v), Int32(-1), [Int32(0)] * (v.blocks_per_warpgroup * v.sparse)
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        cute.arch.mbarrier_wait(shared.full + at.stage, at.phase)
        sums, in_use = multiply.stage_in_batches(v, decoder, shared, warp, sums, pre, at.stage, previous, in_use)
        previous, at = at.stage, stages.advance(v, at)
    multiply.wait(at.stage, 0, in_use)
    stages.release(shared, previous, warp.lane)
    return [ptx.settled(total) for total in sums], at


@cute.jit
def _sum_in_pieces(v: Constexpr, shared, work, warp, at):
    cute.arch.mbarrier_wait(shared.full + at.stage, at.phase)
    sums, loaded = multiply.new_sums(v), multiply.load_stage(v, shared, warp, at.stage)
    for following in cutlass.range(work.k_start + 1, work.k_stop + 1, unroll=1):
        stage, at = at.stage, stages.advance(v, at)
        sums, loaded = multiply.stage_in_pieces(v, shared, warp, sums, loaded, stage, at, following < work.k_stop)
    return sums, at


@cute.jit
def _consume(whole, v: Constexpr, decoder: Constexpr, shared, work, warp):
    at = Position(Int32(0), Int32(0))
    for index in cutlass.range(work.first, stages.tile_count(whole, v, work), work.stride, unroll=1):
        p, tile = tiles.locate(whole, v, index)
        features = [_feature(tile, warp, i) for i in range(v.blocks_per_warpgroup)]
        factors = [operands.load_factors(p, v, feature) for feature in features]
        pre, posts = [both[0] for both in factors], [both[1] for both in factors]
        if const_expr(v.narrow):  # scales are applied in fp32, so `pre` is only there to be undone
            unit = decode_narrow.fragment_unit(v.encoding)
            posts = [[both[0][j] * both[1][j] * (1 / unit) for j in range(2)] for both in factors]
        biases = [operands.load_bias(p, feature) for feature in features]
        # A short tile cannot hide this load's latency later; a long one has no registers for it now.
        lane_scales = _load_token_scales(p, v, warp, tile) if const_expr(v.narrow and v.tile_m <= 128) else None
        if const_expr(v.promotes):
            sums, at = _sum_in_pieces(v, shared, work, warp, at)
        else:
            sums, at = _sum_in_batches(v, decoder, shared, work, warp, pre, at)
        _finish(p, v, shared, work, warp, tile, sums, posts, biases, lane_scales)


@cute.jit
def _consume_decoded(p, v: Constexpr, shared, work, warp):
    plain, folded = Decoder(v.encoding, v.operand), Decoder(v.encoding, v.operand, folded=True)
    if const_expr(v.name == "direct"):
        direct.consume(p, v, shared, work, warp)
    elif const_expr(v.narrow or plain.fold is None):
        _consume(p, v, plain, shared, work, warp)
    elif const_expr(always_foldable(v.encoding)):
        _consume(p, v, folded, shared, work, warp)
    else:
        if operands.load_foldable(p):
            _consume(p, v, folded, shared, work, warp)
        else:
            _consume(p, v, plain, shared, work, warp)


@cute.jit
def _initialize_barriers(p, v: Constexpr, shared, work):
    with cute.arch.elect_one():
        for stage in cutlass.range_constexpr(v.stages):
            cute.arch.mbarrier_init(shared.full + stage, 1 + 32 * v.gathers_scales)
            cute.arch.mbarrier_init(shared.empty + stage, v.warps)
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
    if const_expr(v.split):
        cute.arch.cluster_wait()
    else:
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
        _consume_decoded(p, v, shared, work, Warp(index, lane, (index >> 2) * v.blocks_per_warpgroup))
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
