"""The warp-specialised Hopper kernel: TMA into a ring of stages, weights decoded into registers, and `wgmma`.

It computes the transposed product, since only the MMA's A operand can come from registers. Blocks are persistent,
unless a cluster shares one tile's K.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute.nvgpu import OperandMajorMode, cpasync, warpgroup
from cutlass.utils import hopper_helpers

from qmm.backends.cute.kernels import cluster_sum, decode, decode_narrow, operands, ptx, stages, tiles
from qmm.backends.cute.kernels.decode import Decoder
from qmm.backends.cute.kernels.stages import Position
from qmm.backends.cute.kernels.variants import QUAD_BYTES
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS
from qmm.layouts.groups import TILE_K
from qmm.layouts.rows import always_foldable

_FIRST_TURN_BARRIER = 1  # and one for each further warpgroup; 0 is the whole block's
_OPERAND_TYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "fp8": cutlass.Float8E4M3FN,
    "int8": cutlass.Int8,
}


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    block: Int32  # the first of its warpgroup's, within the tile


def _sum_type(v):
    return Int32 if v.operand == "int8" else Float32


def _tiled_mma(v, accumulate=True):
    dtype, major = _OPERAND_TYPES[v.operand], OperandMajorMode.K
    mma = hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, major, major, _sum_type(v), (1, 1, 1), (BLOCK_ROWS, v.piece), warpgroup.OperandSource.RMEM
    )
    mma.set(warpgroup.Field.ACCUMULATE, accumulate)
    return mma


def _new_sums(tokens, dtype):
    return cute.make_rmem_tensor(((2, 2, tokens // 8), 1, 1), dtype)


def _as_operand(v, registers):
    mma = _tiled_mma(v)
    tCrW = mma.make_fragment_A(mma.partition_shape_A((BLOCK_ROWS, 32 if v.narrow else 16)))
    as_words = cute.recast_tensor(tCrW, Int32)
    for i, register in enumerate(registers):
        as_words[i] = ptx.pinned(register)
    return tCrW[None, None, 0]


def _load_stage(v, shared, warp, stage):
    """For each of the warpgroup's blocks: this lane's words of both chunks, and its record."""
    encoding, loaded = v.encoding, []
    for i in range(v.blocks_per_warpgroup):
        block, strip = warp.block + i, warp.index & 3
        codes = shared.codes + stage * v.code_bytes + (8 * block + strip) * encoding.chunk_bytes
        record = shared.records + stage * v.record_bytes + (4 * block + strip) * encoding.record_bytes
        record = decode.load_record(encoding, record, warp.lane)
        loaded.append(
            ([decode.load_codes(encoding, codes + 4 * j * encoding.chunk_bytes, warp.lane) for j in range(2)], record)
        )
    return loaded


def _weights(v, decoder, loaded, step, pre):
    chunks, record = loaded
    if v.narrow:
        return _as_operand(v, decode_narrow.fragment(v.encoding, chunks[step // 2], record, step))
    return _as_operand(v, decode.fragment(decoder, chunks[step // 4], record, step, pre))


def _multiply_stage(v, decoder, shared, warp, tCrA, sums, pre, stage, previous):
    """Each batch is decoded while the one before it multiplies, so the last is still running on return."""
    mma, loaded = _tiled_mma(v), _load_stage(v, shared, warp, stage)
    for start in range(0, 4 if v.narrow else 8, v.batch):
        batch = [(step, i) for step in range(start, start + v.batch) for i in range(len(sums))]
        weights = [_weights(v, decoder, loaded[i], step, pre[i]) for step, i in batch]
        warpgroup.fence()
        for (step, i), tCrW in zip(batch, weights, strict=True):
            cute.gemm(mma, sums[i], tCrW, tCrA[None, None, step, stage], sums[i])
        warpgroup.commit_group()
        warpgroup.wait_group(1)
        if start == 0:
            stages.release(shared, previous, warp.lane, previous >= 0)


def _wait_for_turn(warp):
    ptx.asm("bar.sync $0, 256;", _FIRST_TURN_BARRIER + (warp.index >> 2))


def _pass_turn(v, warp, when=None):
    following = cutlass.select_(warp.index >= v.warps - 4, Int32(0), (warp.index >> 2) + 1)
    ptx.asm("bar.arrive $0, 256;", _FIRST_TURN_BARRIER + following, when=when)


def _promote(v, shared, warp, stage, total, part, piece, row_scales):
    place = shared.token_scales + stage * v.token_scale_bytes + 4 * v.piece * piece + 8 * (warp.lane & 3)
    for octet in range(v.piece // 8):
        factors = [None] * 4 if row_scales is None else [row_scales[j // 2] for j in range(4)]
        if v.grouped_tokens:
            tokens = ptx.load("shared", place + 32 * octet, 8, Float32)
            rows = None if row_scales is None else row_scales[:1] * 2 if v.block_scales else row_scales
            factors = [tokens[j % 2] if rows is None else tokens[j % 2] * rows[j // 2] for j in range(4)]
        for j, factor in enumerate(factors):
            value = part[4 * octet + j]
            total[v.piece // 2 * piece + 4 * octet + j] += value if factor is None else value * factor


def _multiply_and_promote(v, shared, warp, tCrA, sums, stage):
    """Each piece of the tile is added to the fp32 sums while the next one multiplies."""
    loaded, pending, pieces = _load_stage(v, shared, warp, stage), None, v.tile_m // v.piece
    parts = [_new_sums(v.piece, Float32) for _ in range(2)]
    for i, total in enumerate(sums):
        weights = [_weights(v, None, loaded[i], step, None) for step in range(4)]
        row_scales = decode_narrow.tile_scales(v.encoding, loaded[i][1])
        for piece in range(pieces):
            turn = i * pieces + piece
            # Always false, but ptxas cannot tell. So it reuses the registers of this part, instead of spilling.
            keep = stage < 0 if turn >= 2 else False
            if v.handoff and turn == 0:
                _wait_for_turn(warp)
            warpgroup.fence()
            for step, tCrW in enumerate(weights):
                tokens = cute.append_ones(tCrA[None, piece, step, stage], 2)
                cute.gemm(_tiled_mma(v, accumulate=step > 0 or keep), parts[turn % 2], tCrW, tokens, parts[turn % 2])
            warpgroup.commit_group()
            if turn + 1 == v.handoff:
                _pass_turn(v, warp)
            if pending is not None:
                warpgroup.wait_group(1)
                _promote(v, shared, warp, stage, *pending)
            pending = (total, parts[turn % 2], piece, row_scales)
    warpgroup.wait_group(0)
    if not v.grouped_tokens:
        stages.release(shared, stage, warp.lane)
    _promote(v, shared, warp, stage, *pending)
    if v.grouped_tokens:
        cute.arch.sync_warp()
        stages.release(shared, stage, warp.lane)


def _load_token_scales(p, v, warp, tile):
    """A lane takes every 32nd token's; the epilogue shuffles them to where they are needed."""
    tokens = [tile.token_tile * v.tile_m + start + warp.lane for start in range(0, v.tile_m, 32)]
    return [ptx.load("global", p.token_scales + 4 * Int64(cutlass.min(x, p.m - 1)), 4, Float32)[0] for x in tokens]


def _finish(p, v, shared, work, warp, tile, sums, posts, biases, lane_scales):
    token, octets = tile.token_tile * v.tile_m + 2 * (warp.lane & 3), range(v.tile_m // 8)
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
        cluster_sum.collect(p, v, shared, work.rank, tile, warp.index, warp.lane)


def _feature(tile, warp, block):
    return (tile.block + warp.block + block) * BLOCK_ROWS + STRIP_ROWS * (warp.index & 3) + 2 * (warp.lane >> 2)


@cute.jit
def _consume(p, v: Constexpr, decoder: Constexpr, shared, work, warp):
    mma = _tiled_mma(v)
    tCrA = mma.make_fragment_B(mma.get_slice(0).partition_B(shared.sA))  # (mma, piece, k-step, stage)
    at = Position(Int32(0), Int32(0))
    if const_expr(v.handoff):
        _pass_turn(v, warp, warp.index >= v.warps - 4)
    for index in cutlass.range(work.first, work.count, work.stride, unroll=1):
        tile = tiles.locate(p, v, index)
        features = [_feature(tile, warp, i) for i in range(v.blocks_per_warpgroup)]
        factors = [operands.load_factors(p, v, feature) for feature in features]
        pre, posts = [both[0] for both in factors], [both[1] for both in factors]
        if const_expr(v.narrow):  # scales are applied in fp32, so `pre` is only there to be undone
            unit = decode_narrow.fragment_unit(v.encoding)
            posts = [[both[0][j] * both[1][j] * (1 / unit) for j in range(2)] for both in factors]
        biases = [operands.load_bias(p, feature) for feature in features]
        # A short tile cannot hide this load's latency later; a long one has no registers for it now.
        lane_scales = _load_token_scales(p, v, warp, tile) if const_expr(v.narrow and v.tile_m <= 128) else None
        sums = [_new_sums(v.tile_m, _sum_type(v)) for _ in features]
        for i in cutlass.range_constexpr(len(sums)):
            sums[i].fill(0)
        previous = Int32(-1)
        for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
            cute.arch.mbarrier_wait(shared.full + at.stage, at.phase)
            if const_expr(v.promotes):
                _multiply_and_promote(v, shared, warp, tCrA, sums, at.stage)
            else:
                _multiply_stage(v, decoder, shared, warp, tCrA, sums, pre, at.stage, previous)
            previous = at.stage
            at = stages.advance(v, at)
        if const_expr(not v.promotes):
            warpgroup.wait_group(0)
            stages.release(shared, previous, warp.lane)
        _finish(p, v, shared, work, warp, tile, sums, posts, biases, lane_scales)


@cute.jit
def _consume_decoded(p, v: Constexpr, shared, work, warp):
    plain, folded = Decoder(v.encoding, v.operand), Decoder(v.encoding, v.operand, folded=True)
    if const_expr(v.narrow or plain.fold is None):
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
            cute.arch.mbarrier_init(shared.full + stage, 1)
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
    shared, work = stages.carve(v, _OPERAND_TYPES[v.operand], layout), tiles.schedule(p, v)
    if index == v.warps:
        cpasync.prefetch_descriptor(tma)
        _initialize_barriers(p, v, shared, work)
    if const_expr(v.split):
        cute.arch.cluster_arrive_relaxed()
    if index == 0:
        stages.prefetch(p, v, work, lane)
    if const_expr(v.split):
        cute.arch.cluster_wait()
    else:
        cute.arch.barrier()
    cute.arch.griddepcontrol_wait()
    cute.arch.griddepcontrol_launch_dependents()

    if index >= v.warps:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_decrease(v.producer_registers)
        if index == v.warps:
            stages.produce(p, v, shared, work, tma, mA)
    else:
        if const_expr(v.donates_registers):
            cute.arch.setmaxregister_increase(v.register_budget)
        _consume_decoded(p, v, shared, work, Warp(index, lane, (index >> 2) * v.blocks_per_warpgroup))


@cute.jit
def launch(p, v: Constexpr, stream):
    dtype = _OPERAND_TYPES[v.operand]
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
