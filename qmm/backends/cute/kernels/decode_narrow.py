"""Packed words to the fragments of an 8-bit MMA, whose k-step is 32 columns in the order of `tensors.activations`."""

from qmm.backends.cute.kernels import ptx
from qmm.backends.cute.kernels.decode import BOTH, BYTES, constant, group_floats
from qmm.backends.cute.kernels.ptx import word
from qmm.backends.cute.kernels.sm90.variants import TABLE_BYTES
from qmm.elements import INT4

_TOP_BITS = 0x88888888 - 2**32
_UNIT_SCALE = 0x38
_SUBNORMAL_STEP = 2.0**-9  # up to 15, the bits of an E4M3 count multiples of this


def store_table(tables, byte, when):
    """The sixteen `int4_fp8` weights that a scale byte gives, as magnitudes in the form that `_look_up` takes."""
    scale = byte * (128 * BOTH)  # in fp16, 2^-8 of its value
    pairs = [ptx.pair_mul("float16", scale, constant("float16", 256 * v, 256 * (v - 1))) for v in (8, 6, 4, 2)]
    down = [ptx.to_e4m3(*pairs[:2]), ptx.to_e4m3(*pairs[2:])]
    up = [ptx.permute(*down, 0x5678), ptx.permute(*down, 0x1234)]  # the zero is the spread sign of an entry
    ptx.store("shared", tables + TABLE_BYTES * byte, [x + BYTES for x in down] + [0x7F * BYTES - x for x in up], when)


def load_tables(tables, record):
    """Those of the two rows."""
    scales = record["scales"][0] if record else _UNIT_SCALE * BYTES
    return [ptx.load("shared", tables + TABLE_BYTES * ptx.permute(scales, 0, 0x4440 + row), 16) for row in range(2)]


def _look_up(x, record):
    """A selector with its top bit set gives the sign of an entry, which is zero, so each code hits one half of a table.

    The sum is then 0x80 plus the magnitude for a negative weight, and the magnitude alone for the rest.
    """
    registers = []
    for row, table in enumerate(record["tables"]):
        negative = ptx.permute(*table[:2], ptx.shift_right(x, 16 * row))
        positive = ptx.permute(*table[2:], ptx.shift_right(x ^ _TOP_BITS, 16 * row))
        registers.append(negative - positive + 0x7F * BYTES)
    return registers


def _subnormals(x, record):
    """Code minus zero point as sign and magnitude: subtract both ways round, and keep the one that did not borrow."""
    registers = []
    for row in range(2):
        zeros = ptx.permute(record["zeros"][0], 0, 0x1111 * row) if "zeros" in record else word(8 * BYTES)
        codes = ptx.shift_right(x, 4 * row) & 0x0F * BYTES
        negative = (zeros | word(0x80 * BYTES)) - codes
        positive = word(0x01010100) - negative  # each byte's two's complement
        from_negative = ptx.permute(negative, 0, 0xBA98) | word(0x80 * BYTES)
        registers.append(ptx.select_bits(from_negative, negative, positive))
    return registers


def fragment(encoding, words, record, step):
    """The four registers of k-step 0..3 of a tile, from the words of its chunk."""
    if encoding.kind.element != INT4:
        return words[4 * (step % 2) : 4 * (step % 2) + 4]
    widen = _subnormals if encoding.kind.rounded_to is None else _look_up
    return [register for x in words[2 * (step % 2) : 2 * (step % 2) + 2] for register in widen(x, record)]


def tile_scales(encoding, record):
    """What the two rows' sums over one K tile are still to be multiplied by, if anything."""
    if encoding.kind.rounded_to is not None or encoding.scale_dtype is None:
        return None
    return group_floats(encoding, record, "scales", 0)


def fragment_unit(encoding):
    """The value that a weight of 1 has in a fragment."""
    return _SUBNORMAL_STEP if encoding.kind.element == INT4 and encoding.kind.rounded_to is None else 1.0
