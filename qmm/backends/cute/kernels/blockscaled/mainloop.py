"""The `blockscaled` kernel's mainloop. Each k-step's operands are read while the step before multiplies.

Steps are counted from the start of a round. A load that serves several steps happens at the first of them.
"""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, cute

from qmm.backends.cute.common import dequant, pipeline, warp_tile
from qmm.backends.cute.common.pipeline import Pipeline, State
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import STEP_BYTES
from qmm.backends.cute.common.warp_tile import Warp
from qmm.backends.cute.kernels.blockscaled.producer import scale_place
from qmm.backends.cute.kernels.blockscaled.variant import SCALE_TILE_TOKENS, BlockScaled
from qmm.instructions import ptx
from qmm.instructions.ptx import BYTES, Floats
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K

_ONE = {"e4m3": 0x38, "e8m0": 127}


class Tile(NamedTuple):
    """What stays the same through one tile's mainloop."""

    ring: Pipeline
    warp: Warp
    work: WorkTile


class Fragments(NamedTuple):
    """A k-step's operands: the weights by strip, with any metadata last, and the tokens by octet."""

    codes: list
    weight_scales: list
    tokens: list
    token_scales: list


def _load_codes(v: BlockScaled, warp: Warp, stage: Int32, column: int):
    chunk, step = divmod(column % v.tile_k // v.mma_k, CHUNK_K // v.step_k)
    size, codes, codec = v.encoding.chunk_bytes, [], dequant.codec(v.encoding)
    for i in range(v.warp_strips):
        place = stage + v.codes_at + warp_tile.strip_place(v, warp, i, v.code_bytes, size) + 4 * chunk * size
        codes.append(codec.load(place, warp.lane) if v.pads_fp4 else codec.load_step(place, warp.lane, step))
        if v.sparse:
            start = v.encoding.metadata_start
            codes[-1] += ptx.load("shared", place + (size - start) // 32 * warp.lane + (start + 4 * step), 4)
    return codes


def _octets(v: BlockScaled, step: int):
    """The octets of a k-step. A sparse MMA spans two steps, so each takes half of the octets."""
    half = v.warp_octets // 2
    return range(step % 2 * half, (step % 2 + 1) * half) if v.sparse else range(v.warp_octets)


def _load_sparse_tokens(v: BlockScaled, warp: Warp, stage: Int32, step: int):
    panel, column = divmod(STEP_BYTES * (step & -2), v.panel_bytes)
    place = (warp.token + (warp.lane & 7)) * v.panel_bytes + column + 16 * (warp.lane >> 3)
    first = stage + warp_tile.swizzled(v, place)
    rows = [panel * v.tile_m + octet * v.octet_stride for octet in _octets(v, step)]
    return [ptx.load_matrices(first + row * v.panel_bytes) for row in rows]


def _records(v: BlockScaled, warp: Warp, stage: Int32, column: int):
    size = v.encoding.record_bytes
    first = stage + v.records_at + 4 * size * (column // TILE_K)
    return [first + warp_tile.strip_place(v, warp, i, v.record_bytes, size) for i in range(v.warp_strips)]


def _load_weight_scales(v: BlockScaled, warp: Warp, stage: Int32, column: int):
    """A word for each strip. The MMA reads one row's from the first lane of each four, and the next from the second."""
    row = 2 * (warp.lane >> 2) + (warp.lane & 1)
    place = v.encoding.groups_per_tile * row + column % TILE_K // v.scale_k
    return [ptx.load("shared", record + place, v.word_k // v.scale_k)[0] for record in _records(v, warp, stage, column)]


def _load_token_scales(v: BlockScaled, warp: Warp, work: WorkTile, stage: Int32, column: int):
    """A word for each octet. In a 128x4 tile, those of tokens 32 apart are neighbours, and come in one load."""
    token = work.token % SCALE_TILE_TOKENS if v.tile_m < SCALE_TILE_TOKENS and not v.grouped else 0
    token += warp.token + (warp.lane >> 2)
    first = stage + v.token_scales_at + scale_place(token) + 512 * (column // v.word_k)
    count, words = max(1, min(v.tile_m, SCALE_TILE_TOKENS) // 32), {}
    for i, start in enumerate(range(0, v.tile_m, SCALE_TILE_TOKENS)):
        for row in range(0, min(v.tile_m, 32), v.octet_stride):
            loaded = ptx.load("shared", first + (i * v.k_tiles * v.scale_tile_bytes + 16 * row), 4 * count)
            words |= {start + row + 32 * j: word for j, word in enumerate(loaded)}
    return [words[octet * v.octet_stride] for octet in range(v.warp_octets)]


def _load_float_scales(v: BlockScaled, warp: Warp, stage: Int32, column: int):
    """What a K tile's sums are multiplied by, as pairs for each strip and for each octet; no pair stands for 1."""
    records = [dequant.load_record(v.encoding, at, warp.lane) for at in _records(v, warp, stage, column)]
    first = stage + v.token_scales_at + 4 * v.tile_m * (column // TILE_K)
    first += 4 * warp.token + 8 * (warp.lane & 3)
    places = [first + 4 * v.octet_stride * octet for octet in range(v.warp_octets)]
    tokens = [ptx.load("shared", place, 8, Float32) if v.act_group_scales else [] for place in places]
    return [dequant.tile_scales(v.encoding, record) or [] for record in records], tokens


def _ends_k_tile(v: BlockScaled, step: int):
    return (step + 1) * v.step_k % TILE_K == 0


def _load(v: BlockScaled, warp: Warp, work: WorkTile, stage: Int32, step: int, held: Fragments | None):
    """A k-step's operands. `held` is the step before's, or None at the start of a round."""
    column = step * v.step_k
    codes, weight_scales, _, token_scales = held or Fragments([], [], [], [])
    if column % (CHUNK_K if v.pads_fp4 else v.mma_k) == 0:
        codes = _load_codes(v, warp, stage, column)
    load_tokens = _load_sparse_tokens if v.sparse else warp_tile.load_tokens
    tokens = load_tokens(v, warp, stage, step % v.steps_per_stage)
    if v.promotes:
        if _ends_k_tile(v, step):
            weight_scales, token_scales = _load_float_scales(v, warp, stage, column)
    elif v.scale_tile_bytes and column % v.word_k == 0:
        token_scales = _load_token_scales(v, warp, work, stage, column)
        if v.encoding.scale_dtype is not None:
            weight_scales = _load_weight_scales(v, warp, stage, column)
    return Fragments(codes, weight_scales, tokens, token_scales)


def _scale_words(v: BlockScaled, held: Fragments, step: int):
    """For each strip and each octet, a word that starts with this step's scales."""
    byte, one = step * v.step_k // v.mma_k * v.mma_k % v.word_k // v.scale_k, _ONE[v.scale_type] * BYTES
    return [
        [ptx.shift_right(x, 8 * byte) for x in words] if words and not v.promotes else [one] * count
        for words, count in ((held.weight_scales, v.warp_strips), (held.token_scales, v.warp_octets))
    ]


def _promoted(total: Floats, part: Floats, rows: Floats, tokens: Floats):
    if rows and tokens:
        return [total[i] + part[i] * (rows[i // 2] * tokens[i % 2]) for i in range(4)]
    return [total[i] + part[i] * (rows[i // 2] if rows else tokens[i % 2]) for i in range(4)]


def _multiply(v: BlockScaled, held: Fragments, step: int, acc: cute.Tensor, parts: cute.Tensor | None):
    """`parts` takes the sums of one K tile, where its scales are floats."""
    weight_scales, token_scales = _scale_words(v, held, step)
    target, fresh = (parts, step * v.step_k % TILE_K == 0) if v.promotes else (acc, False)
    for strip in range(v.warp_strips):
        words, codec = held.codes[strip], dequant.codec(v.encoding)
        weights = codec.byte_fragment(words, step % 2, {}) if v.pads_fp4 else codec.step_fragment(words)
        for octet, tokens in zip(_octets(v, step), held.tokens, strict=True):
            quad = [0.0] * 4 if fresh else warp_tile.get_quad(target, strip, octet)
            scales = weight_scales[strip], token_scales[octet]
            quad = ptx.warp_mma(v.instruction, quad, weights, tokens, (words[-1], 0) if v.sparse else (), scales)
            if v.promotes and _ends_k_tile(v, step):
                total, rows = warp_tile.get_quad(acc, strip, octet), held.weight_scales[strip]
                rows = rows[:1] * 2 if v.scales_2d else rows
                warp_tile.set_quad(acc, strip, octet, _promoted(total, quad, rows, held.token_scales[octet]))
            else:
                warp_tile.set_quad(target, strip, octet, quad)


def _move_on(v: BlockScaled, ring: Pipeline, at: State, waits: bool):
    """Release a stage, and wait for the next if it is to be read too."""
    following = pipeline.advance(v, ring, at)
    # Before the wait, the fence stalls on the last reads, and in ping-pong a warp has no other beside it to hide that.
    if waits and v.consumer_groups > 1:
        pipeline.wait_full(v, ring, following)
    pipeline.release(v, ring, at.stage, fence=True)
    if waits and v.consumer_groups == 1:
        pipeline.wait_full(v, ring, following)
    return following


def _round(v: BlockScaled, tile: Tile, at: State, held: Fragments, acc: cute.Tensor, end_turn: Callable | None):
    """Multiply `round_k` columns. Only a work tile's last round has `end_turn`."""
    steps, parts = v.round_k // v.step_k, warp_tile.new_acc(v) if v.promotes else None
    for step in range(1, steps + 1):
        following, goes_on = None, step < steps or end_turn is None
        if step % v.steps_per_stage == 0:
            at = _move_on(v, tile.ring, at, goes_on)
        if goes_on:
            following = _load(v, tile.warp, tile.work, at.stage, step % steps, held if step < steps else None)
        elif v.passes_turn_early:
            end_turn()
        _multiply(v, held, step - 1, acc, parts)
        if not (goes_on or v.passes_turn_early):
            end_turn()
        held = following
    return at, held


@cute.jit
def run(v: Constexpr[BlockScaled], tile: Tile, at: State, acc: cute.Tensor, end_turn: Constexpr[Callable]):
    """Multiply a work tile into `acc`, and return the pipeline's next state. `end_turn` follows the last read."""
    pipeline.wait_full(v, tile.ring, at)
    held = _load(v, tile.warp, tile.work, at.stage, 0, None)
    for _ in cutlass.range(tile.work.k_start, tile.work.k_stop - 1, unroll=1):
        at, held = _round(v, tile, at, held, acc, None)
    return _round(v, tile, at, held, acc, end_turn)[0]
