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


class Loaded(NamedTuple):
    """This lane's part of one block in one stage."""

    chunks: list
    record: dict
    metadata: Int32  # its address


def _load_stage(v, shared, warp, stage):
    encoding, loaded = v.encoding, []
    for i in range(v.blocks_per_warpgroup):
        block, strip = warp.block + i, warp.index & 3
        codes = shared.codes + stage * v.code_bytes + block * encoding.tile_bytes + strip * encoding.chunk_bytes
        record = shared.records + stage * v.record_bytes + (4 * block + strip) * encoding.record_bytes
        record = decode.load_record(encoding, record, warp.lane)
        chunks = [codes + 4 * j * encoding.chunk_bytes for j in range(encoding.chunks)]
        words = [decode.load_codes(encoding, chunk, warp.lane) for chunk in chunks]
        loaded.append(Loaded(words, record, codes + encoding.metadata_start + 8 * warp.lane))
    return loaded


def _weights(v, decoder, loaded, step, pre):
    if v.narrow:
        registers = decode_narrow.fragment(v.encoding, loaded.chunks[step // 2], loaded.record, step)
    else:
        registers = decode.fragment(decoder, loaded.chunks[step // 4], loaded.record, step, pre)
    return [ptx.pinned(register) for register in registers]


def _issue(v, shared, tCrA, total, weights, metadata, piece, step, stage, accumulate=True):
    if v.sparse:  # which the DSL does not have
        panel, half = divmod(step, 2)
        offset = 128 * (panel * v.tile_m + piece * v.piece) + 64 * half
        tokens = shared.token_descriptor + stage * (v.activation_bytes >> 4) + (offset >> 4)
        kept = (metadata[step], 0) if v.narrow else (metadata[0], half)
        _assign(total, ptx.sparse_wgmma(v.operand, _values(total), weights, tokens, *kept, accumulate))
        return
    mma = tiled_mma(v, accumulate)
    tCrW = mma.make_fragment_A(mma.partition_shape_A((BLOCK_ROWS, 32 if v.narrow else 16)))
    _assign(cute.recast_tensor(tCrW, Int32), weights)
    cute.gemm(mma, total, tCrW[None, None, 0], cute.append_ones(tCrA[None, piece, step, stage], 2), total)


def _values(tensor):
    return [tensor[i] for i in range(cute.size(tensor))]


def _assign(tensor, values):
    for i, value in enumerate(values):
        tensor[i] = value


def wait(v, stage, pending, finished, metadata):
    """Until only `pending` groups are running. The sums in `finished` may then be read.

    ptxas would reuse a register of `metadata` while an MMA still reads it, but for a store that never happens.
    """
    warpgroup.wait_group(pending)
    for word in metadata:
        ptx.store("shared", stage, [word], when=stage < 0)
    for total in finished if v.sparse else ():
        _assign(total, ptx.settled(_values(total)))


def stage_in_batches(v, decoder, shared, warp, tCrA, sums, pre, stage, previous, in_use):
    """Each batch is decoded while the one before it multiplies, so the last is still running on return.

    `in_use` and the result are the metadata of the batch that is running.
    """
    loaded = _load_stage(v, shared, warp, stage)
    for start in range(0, v.steps, v.batch):
        metadata = [ptx.load("shared", block.metadata + start // 2 * 4, 4)[0] for block in loaded if v.sparse]
        batch = [(step, i) for step in range(start, start + v.batch) for i in range(len(sums))]
        decoded = [_weights(v, decoder, loaded[i], step, pre[i]) for step, i in batch]
        warpgroup.fence()
        for (step, i), weights in zip(batch, decoded, strict=True):
            _issue(v, shared, tCrA, sums[i], weights, metadata[i : i + 1], 0, step, stage)
        warpgroup.commit_group()
        wait(v, stage, 1, [], in_use)
        in_use = metadata
        if start == 0:
            stages.release(shared, previous, warp.lane, previous >= 0)
    return in_use


def _factors(v, shared, warp, stage, piece, row_scales):
    """What each of a piece's sums is multiplied by, or None."""
    place, factors = shared.token_scales + stage * v.token_scale_bytes + 4 * v.piece * piece + 8 * (warp.lane & 3), []
    if not v.grouped_tokens:
        return [None if row_scales is None else row_scales[j >> 1 & 1] for j in range(v.piece // 2)]
    rows = None if row_scales is None else row_scales[:1] * 2 if v.block_scales else row_scales
    for octet in range(v.piece // 8):
        tokens = ptx.load("shared", place + 32 * octet, 8, Float32)
        factors += [tokens[j % 2] if rows is None else tokens[j % 2] * rows[j // 2] for j in range(4)]
    return factors


def _promote(v, shared, warp, stage, pending, total, part, piece, row_scales, metadata):
    wait(v, stage, pending, [part], metadata if (piece + 1) * v.piece == v.tile_m else [])
    if pending == 0 and not v.grouped_tokens:
        stages.release(shared, stage, warp.lane)
    for j, factor in enumerate(_factors(v, shared, warp, stage, piece, row_scales)):
        total[v.piece // 2 * piece + j] += part[j] if factor is None else part[j] * factor
    if pending == 0 and v.grouped_tokens:
        cute.arch.sync_warp()
        stages.release(shared, stage, warp.lane)


def stage_in_pieces(v, shared, warp, tCrA, sums, stage):
    """Each piece of the tile is added to the fp32 sums while the next one multiplies."""
    loaded, earlier, pieces = _load_stage(v, shared, warp, stage), None, v.tile_m // v.piece
    parts = [new_sums(v.piece, Float32) for _ in range(2)]
    for i, total in enumerate(sums):
        decoded = [_weights(v, None, loaded[i], step, None) for step in range(v.steps)]
        metadata = ptx.load("shared", loaded[i].metadata, 8) if v.sparse else []
        row_scales = decode_narrow.tile_scales(v.encoding, loaded[i].record)
        for piece in range(pieces):
            turn = i * pieces + piece
            # Always false, but ptxas cannot tell. So it reuses the registers of this part, instead of spilling.
            keep = stage < 0 if turn >= 2 else False
            # In step with each other, two warpgroups would both decode while the tensor cores idle.
            if v.takes_turns and turn == 0:
                ptx.wait_for_turn(warp.index >> 2)
            warpgroup.fence()
            for step, weights in enumerate(decoded):
                _issue(v, shared, tCrA, parts[turn % 2], weights, metadata, piece, step, stage, step > 0 or keep)
            warpgroup.commit_group()
            if v.takes_turns and turn + 1 == pieces * len(sums):
                ptx.pass_turn(warp.index >> 2)
            if earlier is not None:
                _promote(v, shared, warp, stage, 1, *earlier)
            earlier = (total, parts[turn % 2], piece, row_scales, metadata)
    _promote(v, shared, warp, stage, 0, *earlier)
