"""Packed words to the fragments of an 8-bit MMA, whose k-step is 32 columns in the order of `tensors.activations`."""

from qmm.backends.cute.kernels import ptx
from qmm.backends.cute.kernels.decode import BOTH, BYTES, constant, group_floats
from qmm.backends.cute.kernels.ptx import word
from qmm.elements import INT4

_TOP_BITS = 0x88888888 - 2**32
_SUBNORMAL_STEP = 2.0**-9  # up to 15, the bits of an E4M3 count multiples of this


def _tables(record, row, sign):
    """A row's sixteen E4M3 weights, four to a word: 8..1 times the scale and `sign`, then 0..7 times the scale."""
    if "scales" in record:
        scale = ptx.permute(record["scales"][0], 0, 0x4141 if row else 0x4040) << 7  # in fp16, 2^-8 of its value
    else:
        scale = constant("float16", 2.0**-8)
    unit = 256.0 * sign
    pairs = [ptx.pair_mul("float16", scale, constant("float16", unit * v, unit * (v - 1))) for v in (8, 6, 4, 2)]
    down = [ptx.to_e4m3(*pairs[:2]), ptx.to_e4m3(*pairs[2:])]
    if sign > 0:  # the zero is then the spread sign of any entry
        return down, [ptx.permute(*down, 0x5678), ptx.permute(*down, 0x1234)]
    return down, [ptx.permute(*down, 0x5670) & 0x7F7F7F00, ptx.permute(*down, 0x1234) & 0x7F * BYTES]


def _look_up(x, record):
    index, side = x & 0x7777 * BOTH, ptx.mask_xor(ptx.shift_right(x, 1), 0x4444 * BOTH, 0x3210 * BOTH)
    registers = []
    for row in range(2):
        halves = [ptx.permute(*table, ptx.shift_right(index, 16 * row)) for table in _tables(record, row, -1)]
        registers.append(ptx.permute(*halves, ptx.shift_right(side, 16 * row)))
    return registers


def magnitudes(words, record, step, negative):
    """A fragment of `int4_fp8` with only the weights of one sign, which costs a third of one with both.

    A selector with its top bit set gives the sign of a table's entry, and that is zero.
    """
    return [
        ptx.permute(*_tables(record, row, 1)[not negative], ptx.shift_right(x if negative else x ^ _TOP_BITS, 16 * row))
        for x in words[2 * (step % 2) : 2 * (step % 2) + 2]
        for row in range(2)
    ]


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
