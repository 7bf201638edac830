"""Dequantizing packed words to weight tiles. `layouts.codecs` and `layouts.groups` say where the bits are.

A tile's rows stay in the MMA's order, even features before odd ones in each strip, so that undoing the packing with
reshapes moves nothing between lanes. A sparse weight's tile is decoded and scaled at half the width, from the codes
that it keeps; `sparse.expand` then puts the zeros back.
"""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import sparse
from qmm.instructions import numbers
from qmm.layouts.codecs.byte import triton as byte
from qmm.layouts.codecs.e2m1 import triton as e2m1
from qmm.layouts.codecs.fp4_mma import triton as fp4_mma
from qmm.layouts.codecs.nibble import triton as nibble
from qmm.layouts.codecs.six_bit import triton as six_bit
from qmm.layouts.codecs.table import triton as table
from qmm.layouts.rows import BF16_FOLD_EXPONENT, NVFP4_FOLD

_BF16_FOLD_EXPONENT = tl.constexpr(BF16_FOLD_EXPONENT)
_NVFP4_FOLD = tl.constexpr(NVFP4_FOLD)


@triton.constexpr_function
def both(pattern: int):
    return pattern * 0x00010001 - (pattern >> 15 << 32)


@triton.constexpr_function
def stored_type(name: str):
    return {"bfloat16": tl.bfloat16, "float16": tl.float16, "float32": tl.float32}.get(name, tl.uint8)


@triton.jit
def features(first, v: tl.constexpr):
    row = tl.arange(0, v.tile_n)
    return first + (row & -16) + 2 * (row & 7) + ((row >> 3) & 1)


@triton.jit
def _four_strips(count: tl.constexpr, v: tl.constexpr):
    """Where the first `count` words of each strip are in a chunk."""
    word = tl.arange(0, 4 * count)
    if count != v.weight.chunk_words:
        word = word // count * v.weight.chunk_words + word % count
    return word[None, None, :]


@triton.jit
def load_registers(blocks, step, v: tl.constexpr):
    """The four fragment registers of each lane and k-step, as [chunk, block, strip and lane, step], with a code in the
    low bits of each half. Scattered E2M1 comes in bf16's positions instead. Other bits are left as they fall."""
    codec: tl.constexpr = v.weight.codec
    chunks: tl.constexpr = v.kept_k // 64
    base = blocks[None, :, None] + ((step * chunks + tl.arange(0, chunks)) * (4 * v.weight.chunk_words))[:, None, None]
    if codec == "byte":
        return byte.registers(base + _four_strips(256, v), chunks, v.tile_n // 64)
    elif codec == "six_bit":
        return six_bit.registers(base + _four_strips(64, v), chunks, v.tile_n // 64)
    elif codec == "table":
        return table.registers(base + _four_strips(128, v), chunks, v.tile_n // 64)
    elif codec == "e2m1":
        return e2m1.registers(base + _four_strips(128, v), chunks, v.tile_n // 64)
    elif codec == "fp4_mma" and not v.weight.sparse:
        return fp4_mma.registers(base + _four_strips(128, v), chunks, v.tile_n // 64)
    else:
        tl.static_assert(codec == "nibble" or codec == "fp4_mma")
        return nibble.registers(base + _four_strips(128, v), chunks, v.tile_n // 64)


@triton.jit
def _matrix(r0, r1, r2, r3, v: tl.constexpr, natural: tl.constexpr):
    """Registers to an int16 tile, with columns in their natural order or in that of quantized activations.

    Those of a sparse weight are always natural. Its floats are stored in runs, which changes what the axes mean.
    """
    pairs = tl.join(tl.join(r0, r2), tl.join(r1, r3))
    halves = tl.join(pairs.to(tl.int16), (pairs >> 16).to(tl.int16))
    # The axes are chunk, strip, g, t, step, upper, row and odd.
    halves = halves.reshape(v.kept_k // 64, v.tile_n // 16, 8, 4, 4, 2, 2, 2)
    if v.weight.sparse and v.weight.element.name == "e2m1":
        halves = halves.reshape(v.tile_n // 16, 8, 4, 2, 2, 4, 2)  # strip, g, t, step, row, register, half
        return halves.permute(0, 4, 1, 3, 2, 6, 5).reshape(v.tile_n, v.kept_k)
    elif v.weight.element.is_integer if v.weight.sparse else natural:
        return halves.permute(1, 6, 2, 0, 4, 5, 3, 7).reshape(v.tile_n, v.kept_k)
    else:
        return halves.permute(1, 6, 2, 0, 4, 3, 7, 5).reshape(v.tile_n, v.kept_k)


@triton.jit
def codes(blocks, step, v: tl.constexpr, natural: tl.constexpr):
    """An int32 tile of codes."""
    element: tl.constexpr = v.weight.element
    r0, r1, r2, r3 = load_registers(blocks, step, v)
    x = _matrix(r0, r1, r2, r3, v, natural).to(tl.int32)
    if v.weight.codec == "e2m1":
        return ((x >> 6) & 7) | ((x >> 12) & 8)
    elif element.name == "int8":
        return (x & 0xFF) ^ 0x80
    else:
        return x & (2 * element.high_bit - 1)


@triton.jit
def section(records, step, v: tl.constexpr, start: tl.constexpr, dtype: tl.constexpr):
    """[tile_n, groups in this step] values, from the records of each strip for this K tile."""
    per_tile: tl.constexpr = 128 // v.weight.group
    count: tl.constexpr = (v.tile_k + v.weight.group - 1) // v.weight.group
    first = (step * v.tile_k) % 128 // v.weight.group // count * count
    pointers = (records + start).to(tl.pointer_type(stored_type(dtype)))[:, None, None]
    if v.weight.block_scaled:
        within = (per_tile * tl.arange(0, 16))[:, None] + (first + tl.arange(0, count))[None, :]
        values = tl.load(pointers + within[None, :, :]).reshape(v.tile_n // 16, 8, 2, count).permute(0, 2, 1, 3)
    else:
        within = (2 * per_tile * tl.arange(0, 8))[:, None] + (2 * first + tl.arange(0, 2 * count))[None, :]
        values = tl.load(pointers + within[None, :, :]).reshape(v.tile_n // 16, 8, count, 2).permute(0, 3, 1, 2)
    return values.reshape(v.tile_n, count)


@triton.jit
def spread(values, columns: tl.constexpr):
    """Repeat each group's value over its columns."""
    shape: tl.constexpr = [values.shape[0], values.shape[1], columns // values.shape[1]]
    return tl.broadcast_to(values[:, :, None], shape).reshape(values.shape[0], columns)


@triton.jit
def scales(records, step, v: tl.constexpr):
    return numbers.decode_scales(section(records, step, v, 0, v.weight.scale), v.weight.scale)


@triton.jit
def integers(blocks, records, step, v: tl.constexpr, natural: tl.constexpr):
    """An int32 tile of codes less their zero points."""
    w: tl.constexpr = v.weight
    if w.zeros_at is not None:
        zeros = spread(section(records, step, v, w.zeros_at, "uint8").to(tl.int32), v.kept_k)
        return codes(blocks, step, v, natural) - zeros
    elif w.element.bits == 8:  # stored in two's complement
        r0, r1, r2, r3 = load_registers(blocks, step, v)
        return _matrix(r0, r1, r2, r3, v, natural).to(tl.int8).to(tl.int32)
    else:
        return codes(blocks, step, v, natural) - w.element.zero_code


@triton.jit
def elements(blocks, records, step, v: tl.constexpr, natural: tl.constexpr):
    """An fp32 tile before scaling; for `int4_fp8`, whose scale is part of the element, after."""
    w: tl.constexpr = v.weight
    if w.element.is_integer:
        values = integers(blocks, records, step, v, natural).to(tl.float32)
    else:
        values = numbers.decode_float(codes(blocks, step, v, natural), w.element)
    if w.rounded and w.scale is not None:
        rounded = numbers.encode_float(values * spread(scales(records, step, v), v.kept_k), w.rounded_to)
        values = numbers.decode_float(rounded, w.rounded_to)
    return values


@triton.jit
def _place(x, v: tl.constexpr):
    """A register's two codes as 16-bit floats: a magic number plus an integer, or a minifloat short of its gap."""
    element: tl.constexpr = v.weight.element
    if element.is_integer:
        return numbers.mask_or(x, both(0x000F), both(0x6400 if v.mma == "float16" else 0x4300), v.machine)
    elif v.weight.codec == "e2m1":
        pair = x & both(0x81C0)
        return (pair * 9) & both(0x8E00) if v.mma == "float16" else pair
    else:
        magnitude = (x & both(element.high_bit - 1)) << (numbers.mantissa_bits(v.mma) - element.mantissa_bits)
        return magnitude | ((x & both(element.high_bit)) << (16 - element.bits))


@triton.jit
def _constant(value: tl.constexpr, dtype: tl.constexpr, v: tl.constexpr):
    return numbers.narrow(tl.full((1, 1), value, tl.float32), dtype, v.machine)


@triton.jit
def _normalized_scales(records, step, pre, v: tl.constexpr):
    scale = scales(records, step, v) * pre[:, None]
    if v.mma == "float16" or v.weight.scale == "float32":
        # A group of zeros may have a scale that is out of range, and 0 * inf is NaN.
        limit: tl.constexpr = 65504.0 if v.mma == "float16" else 3.3895313892515355e38
        scale = tl.minimum(tl.maximum(scale, -limit), limit)
    return scale


@triton.jit
def times(x, y, v: tl.constexpr):
    return numbers.fma(x, y, _constant(0.0, x.dtype, v), v.machine)


@triton.jit
def _through_fp32(blocks, records, step, pre, v: tl.constexpr):
    w: tl.constexpr = v.weight
    values = elements(blocks, records, step, v, True)
    if w.scale is not None and not w.rounded:
        values *= spread(_normalized_scales(records, step, pre, v), v.kept_k)
    if w.offset_dtype is not None:
        offsets = numbers.widen(section(records, step, v, w.offsets_at, w.offset_dtype))
        values += spread(offsets * pre[:, None], v.kept_k)
    return numbers.narrow(values, numbers.half_type(v.mma), v.machine)


@triton.jit
def _in_pairs(blocks, records, step, pre, folded: tl.constexpr, v: tl.constexpr):
    w: tl.constexpr = v.weight
    dtype: tl.constexpr = numbers.half_type(v.mma)
    r0, r1, r2, r3 = load_registers(blocks, step, v)
    tile = _matrix(_place(r0, v), _place(r1, v), _place(r2, v), _place(r3, v), v, True).to(dtype, bitcast=True)
    if w.scale == "e4m3":  # `pre` is a constant that leaves room for the elements' gap in the scales
        scale = section(records, step, v, 0, "uint8").to(tl.int16) << (numbers.mantissa_bits(v.mma) - 3)
        scale = times(scale.to(dtype, bitcast=True), _constant(numbers.gap(v.scale_element, v.mma), dtype, v), v)
        scale = times(scale, _constant(numbers.gap(w.element, v.mma) * _NVFP4_FOLD, dtype, v), v)
        tile = times(tile, spread(scale, v.kept_k), v)
    elif folded:  # the same for moderate E8M0 scales, by adding exponents
        scale = (section(records, step, v, 0, "uint8").to(tl.int16) + (127 - w.element.bias + _BF16_FOLD_EXPONENT)) << 7
        tile = times(tile, spread(scale.to(dtype, bitcast=True), v.kept_k), v)
    else:
        if w.element.is_integer:
            magic: tl.constexpr = 1024.0 if v.mma == "float16" else 128.0
            if w.zeros_at is None:
                origin = _constant(-magic - 8, dtype, v)
            else:
                zeros = section(records, step, v, w.zeros_at, "uint8").to(tl.float32)
                origin = spread(numbers.narrow(-magic - zeros, dtype, v.machine), v.kept_k)
            tile = numbers.fma(tile, _constant(1.0, dtype, v), origin, v.machine)
        else:
            tile = times(tile, _constant(numbers.gap(w.element, v.mma), dtype, v), v)
        if w.scale is not None:
            scale = numbers.narrow(_normalized_scales(records, step, pre, v), dtype, v.machine)
            tile = times(tile, spread(scale, v.kept_k), v)
    return tile


@triton.jit
def halves(blocks, records, step, pre, folded: tl.constexpr, v: tl.constexpr):
    """A 16-bit tile of weights times their row's `pre`."""
    if v.weight.element.name == "int8" or v.weight.rounded or v.weight.offset_dtype is not None:
        tile = _through_fp32(blocks, records, step, pre, v)
    else:
        tile = _in_pairs(blocks, records, step, pre, folded, v)
    if v.weight.sparse:
        tile = sparse.expand(tile.to(tl.int16, bitcast=True), blocks, step, v).to(tile.dtype, bitcast=True)
    return tile
