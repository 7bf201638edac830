"""A small kernel for the tests of the cache and the toolchains."""

from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.layouts.groups import Encoding

VARIANT = Mma(Encoding("int4", 128, None, None, False), "bfloat16", "bfloat16", 2, 16, 128, 1, 2)
ARCH = "sm_90a"
