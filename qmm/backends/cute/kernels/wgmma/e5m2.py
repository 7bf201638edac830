"""MXFP4 weights for an FP8 MMA. A scaled weight has one bit of mantissa, so the high byte of its fp16 is an exact E5M2.

That holds while a row's scales span few enough binades, which `pack` notes in the weight's flag. See `layouts.rows`.
"""

from cutlass import Int32, cute

from qmm.backends.cute.common import dequant
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.instructions import ptx
from qmm.instructions.ptx import Floats, Words
from qmm.layouts.rows import NARROW

GAP = 14  # In fp16, a code is its value over two to this power.
SHIFT = 13  # Weights shrink by this many binades, so that a row's largest factor fits fp16 with the gap in it.
_FP16_BIAS, _FP16_TOP_EXPONENT = 15, 30


def load_narrow(p: KernelArgs, v: Wgmma):
    """Whether E5M2 holds every weight, or None for a kernel that need not ask."""
    if not (v.to_e5m2 and v.promotes):
        return None
    return cute.arch.make_warp_uniform(ptx.load("global", p.foldable, 4)[0]) == NARROW


def exponent_offsets(prescales: Floats):
    """What turns two rows' E8M0 scales into the exponents of their `factors`."""
    low, high = (ptx.shift_right(ptx.as_word(x), 23) + (GAP - SHIFT + _FP16_BIAS - 2 * 127) for x in prescales)
    return ptx.permute(low, high, 0x5410)


def factors(record: dict, group: int):
    """The two rows' factors in fp16. They are clamped, since a group of zeros may have any scale."""
    scales = dequant.byte_pair(record["scales"], group)
    return ptx.add_and_clamp(scales, record["exponent_offsets"][0], _FP16_TOP_EXPONENT) << ptx.MANTISSA_BITS["float16"]


def fragment(v: Wgmma, words: Words, step: int, pair_of_factors: Int32):
    """The four registers of one of a chunk's two k-steps. A row's columns go as `tensors.activations`."""
    codec, element = dequant.codec(v.encoding), v.encoding.kind.element
    halves = [codec.minifloats("float16", element, words, 2 * step + i) for i in range(2)]
    halves = [dequant.scaled("float16", pairs, pair_of_factors) for pairs in halves]
    return [ptx.permute(half[row], half[row + 2], 0x7351) for half in halves for row in range(2)]
