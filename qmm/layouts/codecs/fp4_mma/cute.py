"""Block-scaled FP4 in CuTe kernels."""

from cutlass import Int32

from qmm.instructions import ptx
from qmm.instructions.ptx import BYTES, Words
from qmm.layouts.codecs.byte import cute as byte

minifloats, step_fragment = byte.minifloats, byte.step_fragment


def load(address: Int32, lane: Int32):
    """The lane's codes for an MMA of 8 or 16 bits, each at the top of a byte."""
    owners = [ptx.load("shared", address + 16 * ((lane & -4) + (lane >> 1 & 1)) + 32 * i, 16) for i in range(2)]
    return [owners[step & 1][(step & 2) + row] << (4 - 4 * (lane & 1)) for step in range(4) for row in range(2)]


def load_step(address: Int32, lane: Int32, step: int):
    """The registers of a 4-bit MMA, whose one k-step is the whole chunk."""
    return ptx.load("shared", address + 16 * lane, 16)


def byte_fragment(words: Words, step: int, record: dict):
    """In a byte of the MMA, a code ends at bit 5."""
    return [ptx.shift_right(x, 2) & 0x3C * BYTES for x in words[4 * step : 4 * step + 4]]
