"""What a warpgroup of the wgmma kernel does with one stage: decode its weights and multiply."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import OperandMajorMode, warpgroup
from cutlass.utils import hopper_helpers

from qmm.backends.cute.kernels import decode, decode_narrow, ptx
from qmm.backends.cute.kernels.sm90 import stages
from qmm.layouts.fragments import BLOCK_ROWS

OPERAND_TYPES = {
    "bfloat16": cutlass.BFloat16,
    "float16": cutlass.Float16,
    "fp8": cutlass.Float8E4M3FN,
    "int8": cutlass.Int8,
}


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    block: Int32  # the first of its warpgroup's, within the tile


def sum_type(v):
    return Int32 if v.operand == "int8" else Float32


def tiled_mma(v, accumulate=True):
    dtype, major = OPERAND_TYPES[v.operand], OperandMajorMode.K
    mma = hopper_helpers.make_trivial_tiled_mma(
        dtype, dtype, major, major, sum_type(v), (1, 1, 1), (BLOCK_ROWS, v.piece), warpgroup.OperandSource.RMEM
    )
    mma.set(warpgroup.Field.ACCUMULATE, accumulate)
    return mma


def new_sums(tokens, dtype):
    return cute.make_rmem_tensor(((2, 2, tokens // 8), 1, 1), dtype)


def _as_operand(v, registers):
    mma = tiled_mma(v)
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


def stage_in_batches(v, decoder, shared, warp, tCrA, sums, pre, stage, previous):
    """Each batch is decoded while the one before it multiplies, so the last is still running on return."""
    mma, loaded = tiled_mma(v), _load_stage(v, shared, warp, stage)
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


def stage_in_pieces(v, shared, warp, tCrA, sums, stage):
    """Each piece of the tile is added to the fp32 sums while the next one multiplies."""
    loaded, pending, pieces = _load_stage(v, shared, warp, stage), None, v.tile_m // v.piece
    parts = [new_sums(v.piece, Float32) for _ in range(2)]
    for i, total in enumerate(sums):
        weights = [_weights(v, None, loaded[i], step, None) for step in range(4)]
        row_scales = decode_narrow.tile_scales(v.encoding, loaded[i][1])
        for piece in range(pieces):
            turn = i * pieces + piece
            # Always false, but ptxas cannot tell. So it reuses the registers of this part, instead of spilling.
            keep = stage < 0 if turn >= 2 else False
            # In step with each other, two warpgroups would both decode while the tensor cores idle.
            if v.takes_turns and turn == 0:
                ptx.wait_for_turn(warp.index >> 2)
            warpgroup.fence()
            for step, tCrW in enumerate(weights):
                tokens = cute.append_ones(tCrA[None, piece, step, stage], 2)
                cute.gemm(tiled_mma(v, accumulate=step > 0 or keep), parts[turn % 2], tCrW, tokens, parts[turn % 2])
            warpgroup.commit_group()
            if v.takes_turns and turn + 1 == pieces * len(sums):
                ptx.pass_turn(warp.index >> 2)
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
