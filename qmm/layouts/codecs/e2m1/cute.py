"""Scattered FP4 in CuTe kernels."""

from qmm.elements import Element
from qmm.instructions import ptx
from qmm.instructions.ptx import BOTH, Words, word
from qmm.layouts.codecs.nibble import cute as nibble

load = nibble.load


def minifloats(dtype: str, element: Element, words: Words, step: int):
    x = words[step]
    if dtype == "bfloat16":
        leftover = ((ptx.shift_right(x, 10) & 0x001B * BOTH) * 0x1084) & word(0x81C0 * BOTH)
        return [x & word(0x81C0 * BOTH), (x << 3) & word(0x81C0 * BOTH), (x << 6) & word(0x81C0 * BOTH), leftover]
    # In fp16 a magnitude lies three bits nearer to its sign. The last register's exponent is in place already.
    magnitudes = [x << 3, x << 6, x << 9, ptx.select_bits(0x0200 * BOTH, ptx.shift_right(x, 5), x)]
    both = zip((x, x << 3, x << 6, x << 2), magnitudes, strict=True)
    return [ptx.select_bits(0x8000 * BOTH, sign, magnitude) & word(0x8E00 * BOTH) for sign, magnitude in both]
