"""`int4` in CuTe kernels."""

import functools

from cutlass import Int32

from qmm.instructions import ptx
from qmm.instructions.ptx import BOTH, BYTES, Words, word

MAGIC = {"bfloat16": 0x4300, "float16": 0x6400}  # 128 and 1024, whose last place is 1.
FRAGMENT_UNIT = 2.0**-9  # Up to 15, the bits of an E4M3 count multiples of this.
SYMMETRIC_INT8_UNIT = 16.0  # A code at the top of a byte has its sign in place.
SUBNORMAL_SHIFTS = (0, 4)  # The second row's nibble stays where it is.


def load(address: Int32, lane: Int32):
    return ptx.load("shared", address + 16 * lane, 16)


def less_zeros(dtype: str, sources: Words, zeros: Int32 | None):
    """Low nibbles less their zero points: a code in a magic number's mantissa, less that number and the zero point."""
    pairs = [ptx.mask_xor(x, 0x0F * BOTH, MAGIC[dtype] * BOTH) for x in sources]
    bases = (8 * BOTH if zeros is None else zeros) + MAGIC[dtype] * BOTH
    return [ptx.pair_sub(dtype, pair, ptx.splat(bases, i % 2)) for i, pair in enumerate(pairs)]


def integers(dtype: str, words: Words, step: int, zeros: Int32 | None):
    if dtype == "bfloat16":
        return less_zeros(dtype, [ptx.shift_right(words[step], 4 * i) for i in range(4)], zeros)
    # fp16 has room for the second row's nibble where it is, under a magic number of 64.
    halves, magic = [words[step], ptx.shift_right(words[step], 8)], (MAGIC[dtype], 0x5400)
    pairs = [ptx.mask_xor(halves[i // 2], (0x0F, 0xF0)[i % 2] * BOTH, magic[i % 2] * BOTH) for i in range(4)]
    zeros = 8 * BOTH if zeros is None else zeros
    bases = word((zeros & 0xFFFF) + ((zeros >> 16) << 20)) + (magic[1] << 16 | magic[0])
    return [ptx.pair_sub(dtype, pair, ptx.splat(bases, i % 2)) for i, pair in enumerate(pairs)]


def rounded_to_e4m3(codes: Int32, scales: Int32):
    """Each row's four symmetric codes of a word, times its fp16 scale, in the order of their bytes.

    The integer pipe limits this, so the second row's nibbles come from a subtraction rather than a mask.
    """
    dtype, constant = "float16", functools.partial(ptx.constant, "float16")
    both = [ptx.permute(codes, MAGIC[dtype] * BOTH, selector) for selector in (0x5150, 0x5352)]
    low = [x & word(0xFF0F * BOTH) for x in both]
    # Only a group of zeros can have a larger scale, whose product with the zero point would overflow.
    scales = ptx.pair_mul(dtype, ptx.clamp(dtype, scales, constant(1024.0)), constant(1.0, 1 / 16))
    first, second, origin = *(ptx.splat(scales, i) for i in range(2)), ptx.pair_mul(dtype, scales, constant(-128.0))
    rows = (
        [ptx.pair_mul(dtype, ptx.pair_sub(dtype, x, constant(1032.0)), first) for x in low],
        [
            ptx.pair_fma(dtype, ptx.pair_sub(dtype, *x), second, ptx.splat(origin, 1))
            for x in zip(both, low, strict=True)
        ],
    )
    return [ptx.to_e4m3(*pairs) for pairs in rows]


def subnormals(words: Words, step: int):
    halves = [words[step], ptx.shift_right(words[step], 8)]
    return [halves[i // 2] & (0x0F << SUBNORMAL_SHIFTS[i % 2]) * BOTH for i in range(4)]


def int8_fragment(words: Words, step: int, record: dict):
    """Codes less zero points. With 128 added, no byte borrows from its neighbour."""
    places, signs = [(x, row) for x in words[2 * step : 2 * step + 2] for row in range(2)], word(0x80 * BYTES)
    if "zeros" not in record:
        return [ptx.mask_xor(x if row else x << 4, 0xF0 * BYTES, signs) for x, row in places]
    zeros = [ptx.permute(record["zeros"][0], 0, 0x1111 * row) for row in range(2)]
    return [(ptx.mask_xor(ptx.shift_right(x, 4 * row), 0x0F * BYTES, signs) - zeros[row]) ^ signs for x, row in places]


def byte_fragment(words: Words, step: int, record: dict):
    """Codes less zero points as sign and magnitude: subtract both ways round, and keep the one that did not borrow."""
    registers = []
    for x, row in ((x, row) for x in words[2 * step : 2 * step + 2] for row in range(2)):
        zeros = ptx.permute(record["zeros"][0], 0, 0x1111 * row) if "zeros" in record else word(8 * BYTES)
        codes = ptx.shift_right(x, 4 * row) & 0x0F * BYTES
        negative = (zeros | word(0x80 * BYTES)) - codes
        positive = word(0x01010100) - negative  # This is each byte's two's complement.
        from_negative = ptx.permute(negative, 0, 0xBA98) | word(0x80 * BYTES)
        registers.append(ptx.select_bits(from_negative, negative, positive))
    return registers
