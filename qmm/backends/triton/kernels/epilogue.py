"""The epilogue of every Triton product. It takes complete sums, so under split-K it runs after the reduction."""

import triton
import triton.language as tl

from qmm.instructions import numbers


@triton.jit
def apply(sums, bias, feature, v: tl.constexpr):
    """The fp32 outputs of `sums`, which are [features] or [features, tokens]. No `feature` may lie past N."""
    if v.bias:
        values = numbers.widen(tl.load(bias + feature))
        sums += values[:, None] if len(sums.shape) == 2 else values
    return sums
