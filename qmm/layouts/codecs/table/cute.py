"""`int4_fp8` in CuTe kernels."""

from cutlass import Int32

from qmm.instructions import ptx
from qmm.instructions.ptx import BOTH, BYTES, Words
from qmm.layouts.codecs.nibble import cute as nibble
from qmm.layouts.codecs.table import TABLE_BYTES

load = nibble.load


def integers(dtype: str, words: Words, step: int, zeros: None):
    x = ptx.permute(words[step], 0, 0x3120)
    return nibble.less_zeros(dtype, [ptx.shift_right(x, shift) for shift in (0, 8, 4, 12)], zeros)


def store_table(tables: Int32, byte: Int32, when: ptx.When):
    """Store the sixteen weights that a scale byte gives, as magnitudes in the form that `byte_fragment` takes."""
    scale = byte * (128 * BOTH)  # In fp16, this is 2^-8 of its value.
    pairs = [ptx.pair_mul("float16", scale, ptx.constant("float16", 256 * v, 256 * (v - 1))) for v in (8, 6, 4, 2)]
    down = [ptx.to_e4m3(*pairs[:2]), ptx.to_e4m3(*pairs[2:])]
    up = [ptx.permute(*down, 0x5678), ptx.permute(*down, 0x1234)]  # The zero is the spread sign of an entry.
    ptx.store("shared", tables + TABLE_BYTES * byte, [x + BYTES for x in down] + [0x7F * BYTES - x for x in up], when)


def load_tables(tables: Int32, record: dict):
    """The record with the two rows' tables in the place of their scales, which are 1 if there are none."""
    scales = record["scales"][0] if record else 0x38 * BYTES
    places = (tables + TABLE_BYTES * ptx.permute(scales, 0, 0x4440 + row) for row in range(2))
    return {"tables": [ptx.load("shared", place, 16) for place in places]}


def byte_fragment(words: Words, step: int, record: dict):
    """A selector with its top bit set gives the sign of an entry, which is zero, so each code hits one half of a table.

    The sum is then 0x80 plus the magnitude for a negative weight, and the magnitude alone for the rest.
    """
    registers = []
    for x in words[2 * step : 2 * step + 2]:
        for row, table in enumerate(record["tables"]):
            negative = ptx.permute(*table[:2], ptx.shift_right(x, 16 * row))
            positive = ptx.permute(*table[2:], ptx.shift_right(x ^ (0x88888888 - 2**32), 16 * row))
            registers.append(negative - positive + 0x7F * BYTES)
    return registers
