"""FP6 in CuTe kernels."""

from cutlass import Int32

from qmm.instructions import ptx
from qmm.instructions.ptx import BYTES, Words
from qmm.layouts.codecs.byte import cute as byte

minifloats = byte.minifloats


def load(address: Int32, lane: Int32):
    """The lane's codes, each at the top of a byte."""
    words = []
    for kept in zip(*(ptx.load("shared", address + 256 * plane + 8 * lane, 8) for plane in range(3)), strict=True):
        upper = ptx.select_bits(0xC0 * BYTES, kept[2] << 6, kept[1] << 4)
        words += [*kept, ptx.select_bits(0xF0 * BYTES, upper, kept[0] << 2)]
    return words


def load_step(address: Int32, lane: Int32, step: int):
    return [ptx.load("shared", address + 8 * lane + (256 * plane + 4 * step), 4)[0] for plane in range(3)]


def step_fragment(words: Words):
    """The MMA's registers from `load_step`'s words. In a byte of the MMA, a code ends at bit 5."""
    dealt = ptx.select_bits(0x0F * BYTES, ptx.select_bits(0x03 * BYTES, words[0], words[1] << 2), words[2] << 4)
    return [x & 0x3F * BYTES for x in (*(ptx.shift_right(x, 2) for x in words[:3]), dealt)]
