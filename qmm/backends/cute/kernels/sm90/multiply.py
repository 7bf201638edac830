"""What a warpgroup of the wgmma kernel does with one stage: decode its weights and multiply."""

import functools
import operator
from typing import NamedTuple

import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32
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
    metadata: list  # of an 8-bit MMA; a 16-bit one reads its own a batch at a time


def _codes(v, shared, warp, stage, block):
    first = shared.codes + stage * v.code_bytes + (warp.block + block) * v.encoding.tile_bytes
    return first + (warp.index & 3) * v.encoding.chunk_bytes


def load_stage(v, shared, warp, stage):
    encoding, loaded = v.encoding, []
    for i in range(v.blocks_per_warpgroup):
        codes, strip = _codes(v, shared, warp, stage, i), 4 * (warp.block + i) + (warp.index & 3)
        record = shared.records + stage * v.record_bytes + strip * encoding.record_bytes
        record = decode.load_record(encoding, record, warp.lane)
        chunks = [codes + 4 * j * encoding.chunk_bytes for j in range(encoding.chunks)]
        words = [
            (decode.load_codes if v.narrow else decode.load_for_pairs)(encoding, chunk, warp.lane) for chunk in chunks
        ]
        place = codes + encoding.metadata_start + 8 * warp.lane
        loaded.append(Loaded(words, record, ptx.load("shared", place, 8) if v.narrow and v.sparse else []))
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

    `in_use` is the metadata of the batch that is running. Returns the sums and that.
    """
    loaded, sums = load_stage(v, shared, warp, stage), list(sums)
    for start in range(0, v.steps, v.batch):
        chunks = [_codes(v, shared, warp, stage, i) for i in range(len(sums)) if v.sparse]
        metadata = [decode.load_metadata(v.encoding, chunk, warp.lane, start // 2) for chunk in chunks]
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
            stages.release(shared, previous, previous >= 0)
    return sums, in_use


class Piece(NamedTuple):
    """Some tokens of one block, summed over one K tile."""

    total: list  # the block's fp32 sums
    part: list
    index: int
    row_scales: list | None
    metadata: list  # that no later piece needs


def _token_scales(v, shared, warp, stage, piece):
    first = shared.token_scales + stage * v.token_scale_bytes + 4 * v.piece * piece.index + 8 * (warp.lane & 3)
    return [ptx.load("shared", first + 32 * octet, 8, Float32) for octet in range(v.piece // 8) if v.grouped_tokens]


def scaled(value, factors):
    """The factors are multiplied first, since many values share them."""
    return value * functools.reduce(operator.mul, factors) if factors else value


def _promote(v, piece, token_scales):
    piece.part[:] = ptx.settled(piece.part)
    rows = piece.row_scales[:1] * 2 if v.block_scales and piece.row_scales else piece.row_scales
    for j, value in enumerate(piece.part):
        factors = [token_scales[j >> 2][j & 1]] if token_scales else []
        factors += [rows[j >> 1 & 1]] if rows else []
        piece.total[len(piece.part) * piece.index + j] += scaled(value, factors)


@cute.jit
def _load_following(v: Constexpr, shared, warp, loaded, following, ready, wanted):
    if wanted:
        if not ready:
            cute.arch.mbarrier_wait(shared.full + following.stage, following.phase)
        loaded = load_stage(v, shared, warp, following.stage)
    return loaded


def stage_in_pieces(v, shared, warp, sums, loaded, stage, following, goes_on):
    """Each piece of the tile is added to the fp32 sums while the next one multiplies.

    The following stage's weights are read behind the last addition. Returns them after the sums.
    """
    earlier, pieces = None, v.tile_m // v.piece
    sums, parts = [list(total) for total in sums], [[Float32(0.0)] * (v.piece // 2) for _ in range(2)]
    for i, total in enumerate(sums):
        decoded = [_fragments(v, None, loaded[i], step, None) for step in range(v.steps)]
        row_scales, metadata = decode_narrow.tile_scales(v.encoding, loaded[i].record), loaded[i].metadata
        for piece in range(pieces):
            turn = i * pieces + piece
            # Always false, but ptxas cannot tell. So it reuses the registers of this part, instead of spilling.
            keep, part = stage < 0 if turn >= 2 else False, parts[turn % 2]
            warpgroup.fence()
            for step, fragments in enumerate(decoded):
                kept = metadata[step : step + 1]
                part[:] = _multiply(v, shared, part, fragments, kept, piece, step, stage, step > 0 or keep)
            warpgroup.commit_group()
            if earlier is not None:
                token_scales = _token_scales(v, shared, warp, stage, earlier)
                wait(stage, 1, earlier.metadata)
                _promote(v, earlier, token_scales)
            earlier = Piece(total, part, piece, row_scales, metadata if piece + 1 == pieces else [])
    token_scales = _token_scales(v, shared, warp, stage, earlier)
    ready = stages.has_arrived(shared, following)
    wait(stage, 0, earlier.metadata)
    stages.release(shared, stage)
    loaded = _load_following(v, shared, warp, loaded, following, ready, goes_on)
    _promote(v, earlier, token_scales)
    return sums, loaded
