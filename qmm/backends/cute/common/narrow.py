"""One k-step of `mma.sync` on quantized activations: reading its operands from a stage, multiplying, and promoting.

Steps are counted from the start of a round. A load that serves several steps happens at the first of them.
"""

from typing import NamedTuple

from cutlass import Float32, Int32

from qmm.backends.cute.common import addresses, dequant, warp_tile
from qmm.backends.cute.common.variant import STEP_BYTES, WarpTiled
from qmm.backends.cute.common.warp_tile import Warp
from qmm.instructions import ptx
from qmm.instructions.ptx import Floats
from qmm.layouts.codecs.table import TABLES
from qmm.layouts.codecs.table import cute as table
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K

# A float whose last place is 1, and its bits. A K tile's integer sum starts from it, so a subtraction converts that.
_MAGIC, _MAGIC_BITS = 1.5 * 2**23, 0x4B400000


class Fragments(NamedTuple):
    """A k-step's operands: the weights by strip, with any metadata last, and the tokens by octet."""

    codes: list
    records: list  # The zero points or tables that widening needs.
    weight_scales: list
    tokens: list
    token_scales: list


def store_tables(v: WarpTiled, thread: Int32):
    """Every thread calls this, ahead of a barrier."""
    if v.table_bytes:
        table.store_table(addresses.shared_base() + v.tables_at, thread, thread < TABLES)


def _load_codes(v: WarpTiled, warp: Warp, stage: Int32, column: int):
    chunk, step = divmod(column % v.tile_k // v.mma_k, CHUNK_K // v.step_k)
    size, codes, codec = v.encoding.chunk_bytes, [], dequant.codec(v.encoding)
    for i in range(v.warp_strips):
        place = stage + v.codes_at + warp_tile.strip_place(v, warp, i, v.code_bytes, size) + 4 * chunk * size
        codes.append(codec.load(place, warp.lane) if v.widens else codec.load_step(place, warp.lane, step))
        if v.sparse:
            start = v.encoding.metadata_start
            codes[-1] += ptx.load("shared", place + (size - start) // 32 * warp.lane + (start + 4 * step), 4)
    return codes


def _octets(v: WarpTiled, step: int):
    """The octets of a k-step. A sparse MMA spans two steps, so each takes half of the octets."""
    half = v.warp_octets // 2
    return range(step % 2 * half, (step % 2 + 1) * half) if v.sparse else range(v.warp_octets)


def _load_sparse_tokens(v: WarpTiled, warp: Warp, stage: Int32, step: int):
    panel, column = divmod(STEP_BYTES * (step & -2), v.panel_bytes)
    place = (warp.token + (warp.lane & 7)) * v.panel_bytes + column + 16 * (warp.lane >> 3)
    first = stage + ptx.swizzled(place, v.panel_bytes)
    rows = [panel * v.tile_m + octet * v.octet_stride for octet in _octets(v, step)]
    return [ptx.load_matrices(first + row * v.panel_bytes) for row in rows]


def record_places(v: WarpTiled, warp: Warp, stage: Int32, column: int):
    size = v.encoding.record_bytes
    first = stage + v.records_at + 4 * size * (column // TILE_K)
    return [first + warp_tile.strip_place(v, warp, i, v.record_bytes, size) for i in range(v.warp_strips)]


def _load_records(v: WarpTiled, warp: Warp, stage: Int32, column: int, *sections: str):
    places = record_places(v, warp, stage, column)
    return [dequant.load_record(v.encoding, place, warp.lane, sections) for place in places]


def _load_widening(v: WarpTiled, warp: Warp, stage: Int32, column: int):
    if not v.table_bytes:
        return _load_records(v, warp, stage, column, "zeros")
    # A loop may read ahead into a stage that was never filled, whose bytes must not lead outside the tables.
    records = _load_records(v, warp, stage, column, "scales")
    records = [{name: [words[0] & (TABLES - 1) * 0x0101] for name, words in record.items()} for record in records]
    return [table.load_tables(addresses.shared_base() + v.tables_at, record) for record in records]


def _load_float_scales(v: WarpTiled, warp: Warp, stage: Int32, column: int):
    """What a K tile's sums are multiplied by, as pairs for each strip and for each octet; no pair stands for 1."""
    records = _load_records(v, warp, stage, column, *["scales"] * (not v.table_bytes))
    first = stage + v.token_scales_at + 4 * v.tile_m * (column // TILE_K)
    first += 4 * warp.token + 8 * (warp.lane & 3)
    places = [first + 4 * v.octet_stride * octet for octet in range(v.warp_octets)]
    tokens = [ptx.load("shared", place, 8, Float32) if v.act_group_scales else [] for place in places]
    return [dequant.tile_scales(v.encoding, record) or [] for record in records], tokens


def _ends_k_tile(v: WarpTiled, step: int):
    return (step + 1) * v.step_k % TILE_K == 0


def load(v: WarpTiled, warp: Warp, stage: Int32, step: int, held: Fragments | None):
    """A k-step's operands, less any block scales. `held` is the step before's, or None at the start of a round."""
    column = step * v.step_k
    codes, records, weight_scales, _, token_scales = held or Fragments([], [], [], [], [])
    if column % TILE_K == 0:
        records = _load_widening(v, warp, stage, column)
    if column % (CHUNK_K if v.widens else v.mma_k) == 0:
        codes = _load_codes(v, warp, stage, column)
    load_tokens = _load_sparse_tokens if v.sparse else warp_tile.load_tokens
    tokens = load_tokens(v, warp, stage, step % v.steps_per_stage)
    if v.promotes and _ends_k_tile(v, step):
        weight_scales, token_scales = _load_float_scales(v, warp, stage, column)
    return Fragments(codes, records, weight_scales, tokens, token_scales)


def _fragment(v: WarpTiled, words: ptx.Words, record: dict, step: int):
    codec = dequant.codec(v.encoding)
    if not v.widens:
        return codec.step_fragment(words)
    return (codec.int8_fragment if v.operand == "int8" else codec.byte_fragment)(words, step % 2, record)


def _promoted(v: WarpTiled, total: Floats, part: Floats, rows: Floats, tokens: Floats):
    part = [ptx.as_float(x) - _MAGIC for x in part] if v.operand == "int8" else part
    rows = rows[:1] * 2 if v.scales_2d else rows
    if rows and tokens:
        return [total[i] + part[i] * (rows[i // 2] * tokens[i % 2]) for i in range(4)]
    if rows or tokens:
        return [total[i] + part[i] * (rows[i // 2] if rows else tokens[i % 2]) for i in range(4)]
    return [total[i] + part[i] for i in range(4)]


def multiply(v: WarpTiled, held: Fragments, step: int, quads: dict, parts: dict, block_scales: list | None = None):
    """Add a k-step to `quads`. In a loop that promotes, `parts` has the K tile's sums until it ends.

    A block-scaled MMA takes `block_scales`: a word for each strip, and one for each octet.
    """
    target, empty = parts if v.promotes else quads, [_MAGIC_BITS if v.operand == "int8" else 0.0] * 4
    for strip, words in enumerate(held.codes):
        weights, sparse = _fragment(v, words, held.records[strip], step), (words[-1], 0) if v.sparse else ()
        for octet, tokens in zip(_octets(v, step), held.tokens, strict=True):
            place, scales = (strip, octet), (block_scales[0][strip], block_scales[1][octet]) if block_scales else ()
            target[place] = ptx.warp_mma(v.instruction, target.get(place, empty), weights, tokens, sparse, scales)
            if v.promotes and _ends_k_tile(v, step):
                factors = held.weight_scales[strip], held.token_scales[octet]
                quads[place] = _promoted(v, quads[place], parts.pop(place), *factors)
