"""Conversions and arithmetic that give the same bits on NVIDIA, on AMD and in the interpreter.

The interpreter has no bf16 arithmetic and rounds casts its own way, so there, 16-bit values are held in fp32.
"""

import triton
import triton.language as tl

from qmm.elements import Element


@triton.constexpr_function
def half_type(name: str):
    return tl.float16 if name == "float16" else tl.bfloat16


@triton.constexpr_function
def mantissa_bits(name: str):
    return 10 if name == "float16" else 7


@triton.constexpr_function
def gap(element: Element, name: str):
    """A minifloat's bits, moved into a wider float, fall short of its value by this factor."""
    return 2.0 ** ((15 if name == "float16" else 127) - element.bias)


@triton.constexpr_function
def byte_type(element: Element):
    return tl.int8 if element.is_integer else tl.float8e4nv if element.name == "e4m3" else tl.float8e5


@triton.jit
def bits_of(x):
    return x.to(tl.int32, bitcast=True)


@triton.jit
def float_of(bits):
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def widen(x):
    if x.dtype == tl.bfloat16:
        return float_of(x.to(tl.int16, bitcast=True).to(tl.int32) << 16)
    else:
        return x.to(tl.float32)


@triton.jit
def narrow(x, dtype: tl.constexpr, machine: tl.constexpr):
    """fp32 to `dtype`, to nearest even."""
    if machine.interpreted and dtype == tl.bfloat16:
        bits = bits_of(x)
        rounded = tl.where(x != x, 0x7FC0, (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16)
        return rounded.to(tl.int16).to(tl.bfloat16, bitcast=True)
    else:
        return x.to(dtype)


@triton.jit
def fma(x, y, z, machine: tl.constexpr):
    """`x * y + z` on 16-bit floats, rounded once; two at a time on NVIDIA."""
    if machine.capability > 0:
        text: tl.constexpr = (
            "fma.rn.f16x2 $0, $1, $2, $3;" if x.dtype == tl.float16 else "fma.rn.bf16x2 $0, $1, $2, $3;"
        )
        return tl.inline_asm_elementwise(text, "=r,r,r,r", [x, y, z], dtype=x.dtype, is_pure=True, pack=2)
    else:
        return narrow(widen(x) * widen(y) + widen(z), x.dtype, machine)


@triton.jit
def mask_or(x, mask: tl.constexpr, bits: tl.constexpr, machine: tl.constexpr):
    """`x & mask | bits` in one instruction; left to itself, ptxas spends one on each constant."""
    if machine.capability > 0:
        operands = [x, tl.full((), mask, tl.int32), tl.full((), bits, tl.int32)]
        return tl.inline_asm_elementwise("lop3.b32 $0, $1, $2, $3, 0xEA;", "=r,r,r,r", operands, tl.int32, True, 1)
    else:
        return x & mask | bits


@triton.jit
def dot(x, y, sums, machine: tl.constexpr):
    if machine.interpreted:
        return tl.dot(widen(x), widen(y), sums, input_precision="ieee")
    elif machine.capability == 90:
        # Using the result makes Triton wait for it. Otherwise Triton 3.6 leaves the `wgmma` running into the next
        # step, while ptxas reuses the registers that it reads `x` from, and results are wrong under load.
        return tl.inline_asm_elementwise("mov.b32 $0, $1;", "=f,f", [tl.dot(x, y, sums)], tl.float32, True, 1)
    else:
        return tl.dot(x, y, sums)


@triton.jit
def decode_float(codes, element: tl.constexpr):
    """int32 codes of a minifloat to fp32."""
    magnitude = (codes & (element.high_bit - 1)) << (23 - element.mantissa_bits)
    return float_of(magnitude | ((codes & element.high_bit) << (32 - element.bits))) * gap(element, "float32")


@triton.jit
def encode_float(x, element: tl.constexpr):
    """fp32 to int32 codes of a minifloat: to nearest even, saturating."""
    magnitude = tl.minimum(tl.abs(x), element.largest)
    if element.bits == 4:  # codes lie on the lowest of three lines, and adding 2^23 rounds each into the low bits
        lines = tl.minimum(bits_of(2 * magnitude + 2.0**23), bits_of(magnitude + (2.0**23 + 2)))
        codes = tl.minimum(lines, bits_of(0.5 * magnitude + (2.0**23 + 4))) & 7
    else:
        binade = tl.maximum(bits_of(magnitude) & 0x7F800000, (128 - element.bias) << 23)
        rounder = binade + ((23 - element.mantissa_bits) << 23)  # its last place is the step between codes
        steps = bits_of(magnitude + float_of(rounder)) - rounder
        codes = steps + (binade >> (23 - element.mantissa_bits)) - ((128 - element.bias) << element.mantissa_bits)
    return codes | ((bits_of(x) >> 31) & element.high_bit)


@triton.jit
def decode_scales(stored, scale: tl.constexpr):
    if scale == "e8m0":
        return float_of(tl.maximum(stored.to(tl.int32) << 23, 0x00400000))
    elif scale == "e4m3":
        return float_of(stored.to(tl.int32) << 20) * 2.0**120
    else:
        return widen(stored)
