"""Turning `Activations` into bf16 values, each an element times its group's scale."""

import functools

from cutlass import Constexpr, Float32, Int32, Int64, cute

from qmm.backends.cute.activations import rows
from qmm.backends.cute.activations.rows import Part
from qmm.backends.cute.activations.variant import RowArgs, RowVariant
from qmm.elements import Element
from qmm.instructions import ptx


def _load(p: RowArgs, v: RowVariant, part: Part, column: Int32):
    """A run's codes, and its scale as it is stored."""
    nbytes, inside = 8 if v.element.bits == 4 else 16, (column < part.stop) & (column < p.k)
    words = ptx.load_if(p.a + Int64(part.token) * p.a_stride + Int64((column >> 4) * nbytes), nbytes, inside)
    if v.scale is None:
        return words, None
    size, zero = (4, Float32(0.0)) if v.scale == "float" else (1, Int32(0))
    return words, ptx.load_if(rows.scale_address(p, v, part.token, column), size, inside, zero)[0]


def _decode(element: Element, word: Int32, place: int):
    """The element whose lowest bit is at `place`."""
    top = word << (32 - element.bits - place)
    if element.is_integer:
        return Float32(top >> 24)
    bits = (top >> (8 - element.exponent_bits)) & ptx.word(1 << 31 | element.high_bit - 1 << 23 - element.mantissa_bits)
    return ptx.float_op("mul.rn", ptx.as_float(bits), 2.0 ** (127 - element.bias))


def _emit(p: RowArgs, v: RowVariant, part: Part, runs: list, i: int):
    (words, stored), values = runs[i], [None] * 16
    for word, fours in zip(words, rows.stored_order(v), strict=True):
        for nibble, four in enumerate(fours):
            for byte, column in enumerate(four):
                values[column] = _decode(v.element, word, 8 * byte + 4 * nibble)
    if stored is not None:
        scale = rows.scale_value(v, stored)
        values = [ptx.float_op("mul.rn", x, scale) for x in values]
    rows.store_values(p, v, part, part.columns[i], values)


@cute.kernel
def kernel(p: RowArgs, v: Constexpr[RowVariant]):
    part = rows.claim(p, v)
    runs = [_load(p, v, part, column) for column in part.columns]
    rows.for_each_run(p, v, part, functools.partial(_emit, p, v, part, runs))
