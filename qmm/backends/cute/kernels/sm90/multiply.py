"""What a warpgroup of the wgmma kernel does with one stage: decode its weights and multiply."""

from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.kernels import decode, decode_narrow, ptx
from qmm.backends.cute.kernels.sm90 import stages
from qmm.backends.cute.kernels.variants import STEP_BYTES


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    block: Int32  # the first of its warpgroup's, within the tile


def new_sums(v):
    """For each of the warpgroup's blocks."""
    return [[(Int32 if v.operand == "int8" else Float32)(0)] * (v.tile_m // 2) for _ in range(v.blocks_per_warpgroup)]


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


def _fragments(v, decoder, loaded, step, pre):
    """The MMAs of a k-step: their registers, and whether they subtract."""
    if v.signs_apart:
        both = [(decode_narrow.magnitudes(loaded.chunks[step // 2], loaded.record, step, x), x) for x in (False, True)]
    elif v.narrow:
        both = [(decode_narrow.fragment(v.encoding, loaded.chunks[step // 2], loaded.record, step), False)]
    else:
        both = [(decode.fragment(decoder, loaded.chunks[step // 4], loaded.record, step, pre), False)]
    return [([ptx.pinned(register) for register in registers], subtract) for registers, subtract in both]


def _multiply(v, shared, sums, fragments, kept, piece, step, stage, accumulate=True):
    """`kept` is a sparse weight's metadata word and selector."""
    panel, column = divmod(step * STEP_BYTES << v.sparse, 128)
    tokens = shared.token_descriptor + stage * (v.activation_bytes >> 4)
    tokens += (128 * (panel * v.tile_m + piece * v.piece) + column) >> 4
    for registers, subtract in fragments:
        sums, accumulate = ptx.wgmma(v.operand, sums, registers, tokens, accumulate, subtract, *kept), True
    return sums


def wait(stage, pending, metadata):
    """Until only `pending` groups are running.

    ptxas would reuse a register of `metadata` while an MMA still reads it, but for a store that never happens.
    """
    warpgroup.wait_group(pending)
    for word in metadata:
        ptx.store("shared", stage, [word], when=stage < 0)


def stage_in_batches(v, decoder, shared, warp, sums, pre, stage, previous, in_use):
    """Each batch is decoded while the one before it multiplies, so the last is still running on return.

    `in_use` is the metadata of the batch that is running. Returns that and the sums.
    """
    loaded, sums = _load_stage(v, shared, warp, stage), list(sums)
    for start in range(0, v.steps, v.batch):
        metadata = [ptx.load("shared", block.metadata + start // 2 * 4, 4)[0] for block in loaded if v.sparse]
        batch = [(step, i) for step in range(start, start + v.batch) for i in range(len(sums))]
        decoded = [_fragments(v, decoder, loaded[i], step, pre[i]) for step, i in batch]
        warpgroup.fence()
        for (step, i), fragments in zip(batch, decoded, strict=True):
            kept = (metadata[i], step % 2) if v.sparse else ()
            sums[i] = _multiply(v, shared, sums[i], fragments, kept, 0, step, stage)
        warpgroup.commit_group()
        wait(stage, 1, in_use)
        in_use = metadata
        if start == 0:
            stages.release(shared, previous, warp.lane, previous >= 0)
    return sums, in_use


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
    wait(stage, pending, metadata if (piece + 1) * v.piece == v.tile_m else [])
    if pending == 0 and not v.grouped_tokens:
        stages.release(shared, stage, warp.lane)
    part[:] = ptx.settled(part)
    for j, factor in enumerate(_factors(v, shared, warp, stage, piece, row_scales)):
        total[v.piece // 2 * piece + j] += part[j] if factor is None else part[j] * factor
    if pending == 0 and v.grouped_tokens:
        cute.arch.sync_warp()
        stages.release(shared, stage, warp.lane)


def stage_in_pieces(v, shared, warp, sums, stage):
    """Each piece of the tile is added to the fp32 sums while the next one multiplies. Returns the sums."""
    loaded, earlier, pieces = _load_stage(v, shared, warp, stage), None, v.tile_m // v.piece
    sums, parts = [list(total) for total in sums], [[Float32(0.0)] * (v.piece // 2) for _ in range(2)]
    for i, total in enumerate(sums):
        decoded = [_fragments(v, None, loaded[i], step, None) for step in range(v.steps)]
        metadata = ptx.load("shared", loaded[i].metadata, 8) if v.sparse else []
        row_scales = decode_narrow.tile_scales(v.encoding, loaded[i].record)
        for piece in range(pieces):
            turn = i * pieces + piece
            # Always false, but ptxas cannot tell. So it reuses the registers of this part, instead of spilling.
            keep, part = stage < 0 if turn >= 2 else False, parts[turn % 2]
            # In step with each other, two warpgroups would both decode while the tensor cores idle.
            if v.takes_turns and turn == 0:
                ptx.wait_for_turn(warp.index >> 2)
            warpgroup.fence()
            for step, fragments in enumerate(decoded):
                kept = metadata[step : step + 1]
                part[:] = _multiply(v, shared, part, fragments, kept, piece, step, stage, step > 0 or keep)
            warpgroup.commit_group()
            if v.takes_turns and turn + 1 == pieces * len(sums):
                ptx.pass_turn(warp.index >> 2)
            if earlier is not None:
                _promote(v, shared, warp, stage, 1, *earlier)
            earlier = (total, part, piece, row_scales, metadata)
    _promote(v, shared, warp, stage, 0, *earlier)
    return sums
