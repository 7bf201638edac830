"""Quantizing activations, with the bits of `quantization.activations`. The result is their codes, or their values."""

import functools
import math

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.activations import rows
from qmm.backends.cute.activations.rows import Part
from qmm.backends.cute.activations.variant import RowArgs, RowVariant
from qmm.backends.cute.common import stores
from qmm.elements import E4M3, Element
from qmm.instructions import ptx
from qmm.quantization.scaling import NVFP4_RANGE, SMALLEST_SCALE

_EXPONENT = 0x7F800000
_INTEGER_ROUNDER = 1.5 * 2**23  # Adding it leaves the nearest integer in the low bits, in two's complement.
_SCANNED_WORDS = 16  # Those that a thread has in flight, of the parts that are not its CTA's.

# Named roundings keep the compilers from fusing what the reference does in two steps.
_mul, _div, _fma = (functools.partial(ptx.float_op, name) for name in ("mul.rn", "div.rn", "fma.rn"))


def _load(p: RowArgs, v: RowVariant, part: Part, column: Int32, count: int, stop: Int32):
    """The words of `count` columns, with zeros from `stop` on."""
    size = 4 if v.dtype == "float32" else 2
    first = p.a + Int64(part.token) * p.a_stride + Int64(size * column)
    return [x for i in range(0, count, 16 // size) for x in ptx.load_if(first + size * i, 16, column + i < stop)]


def amax(v: RowVariant, words: ptx.Words):
    """The bits of the largest magnitude in fp32. As integers, those of Inf and NaN are the largest."""
    if v.dtype == "float32":
        return functools.reduce(cutlass.max, [x & 0x7FFFFFFF for x in words])
    pair = functools.reduce(functools.partial(ptx.pair_max, v.dtype), [x & 0x7FFF7FFF for x in words])
    return cutlass.max(*[ptx.as_word(x) for x in ptx.from_pair(v.dtype, pair)])


@cute.jit
def _scan(p: RowArgs, v: Constexpr[RowVariant], part: Part):
    """This thread's share of the row's `amax`. Reading a row again takes less time than a meeting of its CTAs."""
    count, top = const_expr(4 if v.dtype == "float32" else 8), Int32(0)
    step, own = count * p.threads, count * part.thread
    for start in cutlass.range(0, cutlass.select_(p.parts > 1, p.k, Int32(0)), _SCANNED_WORDS // 4 * step, unroll=1):
        loads = [_load(p, v, part, start + own + i * step, count, p.k) for i in range(_SCANNED_WORDS // 4)]
        top = cutlass.max(top, amax(v, [x for words in loads for x in words]))
    return top


def _outer_scale(largest: Float32, full_range: float):
    return ptx.float_op("max", _div(largest, float(full_range)), SMALLEST_SCALE)


def _divided(values: ptx.Floats, divisor: Float32):
    """True division without its branches: Markstein's correction of a product with the rounded reciprocal.

    A power of two first brings the divisor near 1, so that only a quotient which rounds to zero can underflow.
    """
    shift = ptx.as_float(cutlass.max(0x7F000000 - (ptx.as_word(divisor) & _EXPONENT), Int32(1 << 23)))
    divisor = _mul(divisor, shift)
    reciprocal, quotients = ptx.float_op("rcp.rn", divisor), []
    for x in values:
        x = ptx.clamp("float32", _mul(x, shift), ptx.float_bits(2.0**20))
        near = _mul(x, reciprocal)
        quotients.append(_fma(_fma(near, divisor, -x), -reciprocal, near))  # These signs keep that of a zero.
    return quotients


def _rounded_integer(x: Float32):
    return ptx.float_op("add.rn", ptx.float_op("min", ptx.float_op("max", x, -128.0), 127.0), _INTEGER_ROUNDER)


def _nearest(element: Element, x: Float32):
    """As `Element.nearest`."""
    if element.is_integer:
        return ptx.float_op("sub.rn", _rounded_integer(x), _INTEGER_ROUNDER)
    x, factor = ptx.clamp("float32", x, ptx.float_bits(element.largest)), 1.5 * 2.0 ** (23 - element.mantissa_bits)
    binade = ptx.as_float(cutlass.max(ptx.as_word(x) & _EXPONENT, Int32((128 - element.bias) << 23)))
    return _fma(binade, -factor, _fma(binade, factor, x))


def _encode(element: Element, x: Float32):
    """As `Element.encode`, in the low byte."""
    if element.is_integer:
        return ptx.as_word(_rounded_integer(x))
    if element.bits == 8 and ptx.capability() >= 89:
        return ptx.to_fp8(element.name, x)
    aligned = ptx.as_word(_mul(_nearest(element, x), 2.0 ** (element.bias - 127)))  # Its exponent is now the code's.
    sign = ptx.shift_right(ptx.as_word(x), 32 - element.bits)
    return ptx.select_bits(element.high_bit, sign, ptx.shift_right(aligned, 23 - element.mantissa_bits))


def _group_scale(v: RowVariant, largest: Float32, token_scale: Float32):
    """As it is stored."""
    if v.scale == "e4m3":
        return cutlass.max(_encode(E4M3, _div(_div(largest, float(v.element.largest)), token_scale)) & 0xFF, Int32(1))
    if v.scale == "float":
        return _outer_scale(_div(largest, token_scale), v.element.largest)
    bits = ptx.as_word(_div(_div(largest, token_scale), float(v.element.largest))) & 0x7FFFFFFF
    return cutlass.select_(bits > 0x00400000, cutlass.min(ptx.shift_right(bits + 0x007FFFFF, 23), 254), Int32(0))


def _units(v: RowVariant, words: ptx.Words, token_scale: Float32):
    """A run's values over their scales, its group's scale as it is stored, and that scale's value."""
    values = stores.floats(v.dtype, words)
    if v.scale is None:
        return _divided(values, token_scale), None, None
    top = amax(v, words)
    for distance in range((v.group // v.run).bit_length() - 1):
        top = cutlass.max(top, cute.arch.shuffle_sync_bfly(top, 1 << distance))
    stored = _group_scale(v, ptx.as_float(top), token_scale)
    scale = rows.scale_value(v, stored)
    if v.scale == "e4m3":
        factor = _div(ptx.float_op("rcp.rn", token_scale), scale)
        units = [_mul(x, factor) for x in values]
    else:
        unit = _mul(scale, token_scale)
        units = _divided(values, cutlass.select_(unit == 0.0, Float32(1.0), unit))
    if not v.scans:  # A whole run of NaN spoils the row's sums, even where a sparse weight skips columns.
        scale = cutlass.select_(top < _EXPONENT, scale, Float32(math.nan))
    return units, stored, scale


def widened(v: RowVariant, words: ptx.Words, token_scale: Float32):
    """A run's quantized values, less the token's scale. Neighbouring lanes have the rest of its group."""
    units, _, scale = _units(v, words, token_scale)
    values = [_nearest(v.element, x) for x in units]
    return values if scale is None else [_mul(x, scale) for x in values]


def row_scales(v: RowVariant, top: Int32, given: Float32, is_given: Boolean):
    """From a row's `amax`: the scale to divide it by, and its token's scale, which is NaN unless the row is finite."""
    sound, scale = top < _EXPONENT, given
    if v.scale in (None, "e4m3"):
        largest = ptx.as_float(cutlass.select_(sound, top, Int32(0)))
        own = _outer_scale(largest, v.element.largest if v.scale is None else NVFP4_RANGE)
        scale = cutlass.select_(is_given, given, own)
    return scale, cutlass.select_(sound, scale, Float32(math.nan))


def _emit(p: RowArgs, v: RowVariant, part: Part, runs: list, token_scale: Float32, sound: Boolean, i: int):
    column, words = part.columns[i], runs[i]
    if v.widens:
        return rows.store_values(p, v, part, column, widened(v, words, token_scale))
    units, stored, _ = _units(v, [cutlass.select_(sound, x, Int32(0)) for x in words], token_scale)
    if v.scale is not None:
        rows.store_group_scale(p, v, part, column, stored)
    rows.store_codes(p, v, part, column, [_encode(v.element, x) for x in units])


@cute.kernel
def kernel(p: RowArgs, v: Constexpr[RowVariant]):
    part = rows.claim(p, v)
    runs = [_load(p, v, part, column, v.run, cutlass.min(part.stop, p.k)) for column in part.columns]
    token_scale = stored = rows.load_multiplier(p, part.token)
    sound = Boolean(True)
    if const_expr(v.scans):
        top = rows.row_max(p, cutlass.max(_scan(p, v, part), amax(v, [x for words in runs for x in words])))
        (token_scale, stored), sound = row_scales(v, top, token_scale, p.multipliers != 0), top < _EXPONENT
    rows.store_token_scale(p, part, stored)
    rows.for_each_run(p, v, part, functools.partial(_emit, p, v, part, runs, token_scale, sound))
