"""Scattered FP4 in CuTe kernels."""

from qmm.elements import Element
from qmm.instructions import ptx
from qmm.instructions.ptx import BOTH, Words, word
from qmm.layouts.codecs.nibble import cute as nibble

load = nibble.load


def minifloats(dtype: str, element: Element, words: Words, step: int):
    x = words[step]
    leftover = ((ptx.shift_right(x, 10) & 0x001B * BOTH) * 0x1084) & word(0x81C0 * BOTH)
    if dtype == "bfloat16":
        return [x & word(0x81C0 * BOTH), (x << 3) & word(0x81C0 * BOTH), (x << 6) & word(0x81C0 * BOTH), leftover]
    # Times 9 is two copies, three bits apart: one has the sign in place, the other the magnitude.
    spread = [(x & word((0x81C0 >> shift) * BOTH)) * (9 << shift) for shift in (0, 3, 6)] + [leftover * 9]
    return [pair & word(0x8E00 * BOTH) for pair in spread]
