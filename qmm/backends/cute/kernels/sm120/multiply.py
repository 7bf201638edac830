"""One k-step of the block-scaled kernel: shared memory to registers, and registers through the MMA.

Steps are counted from the start of a round. A load that serves several steps happens at the first of them.
"""

from typing import NamedTuple

from cutlass import Float32

from qmm.backends.cute.kernels import decode, decode_narrow, ptx, warp_tile
from qmm.backends.cute.kernels.decode import BYTES
from qmm.backends.cute.kernels.sm120 import stages
from qmm.backends.cute.kernels.sm120.stages import SCALE_TILE_TOKENS
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K

_ONE = {"e4m3": 0x38, "e8m0": 127}


class Fragments(NamedTuple):
    codes: list  # for each strip, with any metadata last
    weight_scales: list
    tokens: list  # for each octet
    token_scales: list


def _is_boxed_fp4(v):
    """Whether each four-bit code gets a byte of the MMA to itself."""
    return v.encoding.kind.element.bits == 4 and v.operand_bits == 8


def _load_codes(v, warp, stage, column):
    chunk, step = divmod(column % v.tile_k // v.mma_k, CHUNK_K // v.step_k)
    size, codes = v.encoding.chunk_bytes, []
    for i in range(v.warp_strips):
        place = stages.codes(v, stage) + warp_tile.strip_place(v, warp, i, v.code_bytes, size) + 4 * chunk * size
        if _is_boxed_fp4(v):  # both steps of the chunk
            codes.append(decode.load_codes(v.encoding, place, warp.lane))
        elif v.encoding.kind.element.bits == 6:
            codes.append([ptx.load("shared", place + 8 * warp.lane + (256 * j + 4 * step), 4)[0] for j in range(3)])
        elif v.encoding.kind.element.bits == 8:
            codes.append(decode.load_bytes(place, warp.lane, step))
        else:
            codes.append(ptx.load("shared", place + 16 * warp.lane, 16))
        if v.sparse:
            start = v.encoding.metadata_start
            codes[-1] += ptx.load("shared", place + (size - start) // 32 * warp.lane + (start + 4 * step), 4)
    return codes


def _records(v, warp, stage, column):
    size = v.encoding.record_bytes
    first = stages.records(v, stage) + 4 * size * (column // TILE_K)
    return [first + warp_tile.strip_place(v, warp, i, v.record_bytes, size) for i in range(v.warp_strips)]


def _load_weight_scales(v, warp, stage, column):
    """A word for each strip. The MMA reads one row's from the first lane of each four, and the next from the second."""
    row = 2 * (warp.lane >> 2) + (warp.lane & 1)
    place = v.encoding.groups_per_tile * row + column % TILE_K // v.scale_k
    return [ptx.load("shared", record + place, v.word_k // v.scale_k)[0] for record in _records(v, warp, stage, column)]


def _load_token_scales(v, warp, job, stage, column):
    """A word for each octet. In a 128x4 tile, those of tokens 32 apart are neighbours, and come in one load."""
    token = job.token % SCALE_TILE_TOKENS if v.tile_m < SCALE_TILE_TOKENS and not v.stacked else 0
    token += warp.token + (warp.lane >> 2)
    first = stages.token_scales(v, stage) + stages.scale_place(token) + 512 * (column // v.word_k)
    count, words = max(1, min(v.tile_m, SCALE_TILE_TOKENS) // 32), {}
    for i, start in enumerate(range(0, v.tile_m, SCALE_TILE_TOKENS)):
        for row in range(0, min(v.tile_m, 32), v.octet_stride):
            loaded = ptx.load("shared", first + (i * v.k_tiles * v.scale_tile_bytes + 16 * row), 4 * count)
            words |= {start + row + 32 * j: word for j, word in enumerate(loaded)}
    return [words[octet * v.octet_stride] for octet in range(v.warp_octets)]


def _load_float_scales(v, warp, stage, column):
    """What a K tile's sums are multiplied by, as pairs for each strip and for each octet; no pair stands for 1."""
    records = [decode.load_record(v.encoding, at, warp.lane) for at in _records(v, warp, stage, column)]
    first = stages.token_scales(v, stage) + 4 * v.tile_m * (column // TILE_K)
    first += 4 * warp.token + 8 * (warp.lane & 3)
    return [decode_narrow.tile_scales(v.encoding, record) or [] for record in records], [
        ptx.load("shared", first + 4 * v.octet_stride * octet, 8, Float32) if v.grouped_tokens else []
        for octet in range(v.warp_octets)
    ]


def _ends_k_tile(v, step):
    return (step + 1) * v.step_k % TILE_K == 0


def load(v, warp, job, stage, step, held):
    """`held` is the step before's, or None at the start of a round."""
    column = step * v.step_k
    codes, weight_scales, _, token_scales = held or Fragments([], [], [], [])
    if column % (CHUNK_K if _is_boxed_fp4(v) else v.mma_k) == 0:
        codes = _load_codes(v, warp, stage, column)
    load_tokens = warp_tile.load_sparse_tokens if v.sparse else warp_tile.load_tokens
    tokens = load_tokens(v, warp, stage, step % v.steps_per_stage)
    if v.promotes:
        if _ends_k_tile(v, step):
            weight_scales, token_scales = _load_float_scales(v, warp, stage, column)
    elif v.scale_tile_bytes and column % v.word_k == 0:
        token_scales = _load_token_scales(v, warp, job, stage, column)
        if v.encoding.scale_dtype is not None:
            weight_scales = _load_weight_scales(v, warp, stage, column)
    return Fragments(codes, weight_scales, tokens, token_scales)


def _weights(v, words, step):
    """In a byte of the MMA, a narrower code ends at bit 5."""
    if _is_boxed_fp4(v):
        return [ptx.shift_right(x, 2) & 0x3C * BYTES for x in words[4 * (step % 2) : 4 * (step % 2) + 4]]
    if v.encoding.kind.element.bits != 6:
        return words[:4]
    dealt = ptx.select_bits(0x0F * BYTES, ptx.select_bits(0x03 * BYTES, words[0], words[1] << 2), words[2] << 4)
    return [x & 0x3F * BYTES for x in (*(ptx.shift_right(x, 2) for x in words[:3]), dealt)]


def _scale_words(v, held, step):
    """For each strip and each octet, a word that starts with this step's scales."""
    byte, one = step * v.step_k // v.mma_k * v.mma_k % v.word_k // v.scale_k, _ONE[v.scale] * BYTES
    return [
        [ptx.shift_right(x, 8 * byte) for x in words] if words and not v.promotes else [one] * count
        for words, count in ((held.weight_scales, v.warp_strips), (held.token_scales, v.warp_octets))
    ]


def _promoted(total, part, rows, tokens):
    if rows and tokens:
        return [total[i] + part[i] * (rows[i // 2] * tokens[i % 2]) for i in range(4)]
    return [total[i] + part[i] * (rows[i // 2] if rows else tokens[i % 2]) for i in range(4)]


def multiply(v, held, step, sums, parts):
    """`parts` takes the sums of one K tile, where its scales are floats."""
    weight_scales, token_scales = _scale_words(v, held, step)
    target, fresh = (parts, step * v.step_k % TILE_K == 0) if v.promotes else (sums, False)
    for strip in range(v.warp_strips):
        weights, metadata = _weights(v, held.codes[strip], step), held.codes[strip][-1] if v.sparse else None
        for octet, tokens in zip(warp_tile.step_octets(v, step), held.tokens, strict=True):
            quad = [0.0] * 4 if fresh else warp_tile.get_quad(target, strip, octet)
            scales = weight_scales[strip], token_scales[octet]
            quad = ptx.scaled_mma(v.instruction, quad, weights, tokens, metadata, *scales)
            if v.promotes and _ends_k_tile(v, step):
                total, rows = warp_tile.get_quad(sums, strip, octet), held.weight_scales[strip]
                rows = rows[:1] * 2 if v.block_scales else rows
                warp_tile.set_quad(sums, strip, octet, _promoted(total, quad, rows, held.token_scales[octet]))
            else:
                warp_tile.set_quad(target, strip, octet, quad)
