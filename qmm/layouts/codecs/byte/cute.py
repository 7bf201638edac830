"""`int8` and FP8 in CuTe kernels."""

from cutlass import Int32

from qmm.elements import Element
from qmm.instructions import ptx
from qmm.instructions.ptx import BOTH, Words, word
from qmm.layouts.codecs.nibble.cute import MAGIC

SUBNORMAL_SHIFTS = (0, 0)


def load_step(address: Int32, lane: Int32, step: int):
    return ptx.load_matrices(address + (16 * (lane & 7) + 64 * (lane & 8) + 8 * (lane & 16)) + 256 * step)


def load(address: Int32, lane: Int32):
    return load_step(address, lane, 0) + load_step(address, lane, 1)


def load_from_runs(address: Int32, lane: Int32):
    """`load` of sparse floats for a 16-bit MMA. They lie in runs of four, so a lane takes halves of two others'."""
    first, selector = address + 4 * (lane & -4) + 2 * (lane & 2), 0x5140 + 0x2222 * (lane & 1)
    places = [first + (128 * step + 512 * row) for step in range(4) for row in range(2)]
    return [ptx.permute(*(ptx.load("shared", place + i, 4)[0] for i in (0, 8)), selector) for place in places]


def minifloats(dtype: str, element: Element, words: Words, step: int):
    """This serves any code at the top of a byte."""
    mantissa = ptx.MANTISSA_BITS[dtype]
    magnitude = (element.high_bit - 1) << (mantissa - element.mantissa_bits)
    pairs = [ptx.permute(words[2 * step + i % 2], 0, 0xB391 if i // 2 else 0xA280) for i in range(4)]  # sign-extended
    return [(pair << (mantissa + element.exponent_bits - 7)) & word((0x8000 | magnitude) * BOTH) for pair in pairs]


def _sources(words: Words, step: int):
    return [ptx.shift_right(words[2 * step + i % 2], 8 * (i // 2)) for i in range(4)]


def _to_bf16(sources: Words):
    """bf16 has 7 mantissa bits, so the sign bit goes into what is subtracted: 128 or 256."""
    low, sign = ([ptx.mask_xor(x, mask * BOTH, MAGIC["bfloat16"] * BOTH) for x in sources] for mask in (0x7F, 0x80))
    return [ptx.pair_sub("bfloat16", *both) for both in zip(low, sign, strict=True)]


def integers(dtype: str, words: Words, step: int, zeros: Int32 | None):
    if dtype == "float16":
        pairs = [ptx.mask_xor(x, 0xFF * BOTH, (MAGIC[dtype] | 0x80) * BOTH) for x in _sources(words, step)]
        bases = (0x80 * BOTH if zeros is None else zeros) + MAGIC[dtype] * BOTH
    else:
        pairs = _to_bf16(_sources(words, step))
        if zeros is None:
            return pairs
        bases = _to_bf16([zeros ^ 0x80 * BOTH])[0]
    return [ptx.pair_sub(dtype, pair, ptx.splat(bases, i % 2)) for i, pair in enumerate(pairs)]


def subnormals(words: Words, step: int):
    return [ptx.mask_xor(x, 0xFF * BOTH, 0x80 * BOTH) for x in _sources(words, step)]


def byte_fragment(words: Words, step: int, record: dict):
    return words[4 * step : 4 * step + 4]


def step_fragment(words: Words):
    return words[:4]
