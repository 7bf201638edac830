"""Bringing another kernel's codes and scales into the layout of `Activations`, for `from_codes`. A CTA takes a row."""

import functools
import math
import operator

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.activations import rows
from qmm.backends.cute.activations.rows import Part
from qmm.backends.cute.activations.variant import RowArgs, RowVariant
from qmm.backends.cute.common import stores
from qmm.elements import E4M3
from qmm.instructions import ptx


@cute.jit
def _load_codes(p: RowArgs, part: Part, column: Int32):
    """A run's words, with the code of zero past K."""
    first, words = p.a + Int64(part.token) * p.a_stride + Int64(column), [Int32(0)] * 4
    if (p.a | p.a_stride | Int64(p.k)) & 15 == 0:
        words = ptx.load_if(first, 16, column < p.k, p.zero_codes)
    else:
        codes = [ptx.load_if(first + i, 1, column + i < p.k, p.zero_codes)[0] for i in range(16)]
        words = [rows.join_bytes(codes[i : i + 4]) for i in range(0, 16, 4)]
    return [word ^ p.zero_codes for word in words]


def _load_scale(p: RowArgs, v: RowVariant, part: Part, column: Int32):
    group = Int64(column >> (v.group.bit_length() - 1) if v.group else 0)
    address = p.scales + Int64(part.token) * p.scale_stride + group * p.group_stride
    (word,) = ptx.load_if(address, {None: 1, "float32": 4}.get(v.dtype, 2), column < p.k)
    return word if v.dtype is None else stores.floats(v.dtype, [word])[0]


def _pack_run(p: RowArgs, v: RowVariant, part: Part, column: Int32):
    """The result is 1 if a code or the scale is invalid, and otherwise 0."""
    element, words = v.element, _load_codes(p, part, column)
    rows.store_codes(p, v, part, column, [ptx.shift_right(word, 8 * i) for word in words for i in range(4)])
    if element.bits < 8:
        marks = [word & ptx.word((256 - 2 * element.high_bit) * ptx.BYTES) for word in words]
    else:  # A magnitude above the top code carries into its byte's high bit.
        margin, magnitudes = 0 if element.is_integer else 0x7F - element.top_code, 0x7F * ptx.BYTES
        marks = [((word & magnitudes) + margin * ptx.BYTES) & ptx.word(0x80 * ptx.BYTES) for word in words]
    is_invalid = functools.reduce(operator.or_, marks) != 0
    if v.scale is not None:
        rows.store_group_scale(p, v, part, column, stored := _load_scale(p, v, part, column))
    if v.tiles_scales:
        is_invalid = is_invalid | (stored > (E4M3.top_code if v.scale == "e4m3" else 254))
    return Int32(is_invalid)


@cute.kernel
def kernel(p: RowArgs, v: Constexpr[RowVariant]):
    part, faults = rows.claim(p, v), Int32(0)
    token_scale = rows.load_multiplier(p, part.token) * ptx.as_float(p.multiplier_bits)
    if const_expr(v.scale is None and v.dtype is not None):
        token_scale = token_scale * _load_scale(p, v, part, Int32(0))
    for start in cutlass.range(0, part.stop, v.run * p.threads, unroll=1):
        faults = faults | _pack_run(p, v, part, start + part.columns[0])
    rows.store_token_scale(p, part, cutlass.select_(rows.row_max(p, faults) == 0, token_scale, Float32(math.nan)))
