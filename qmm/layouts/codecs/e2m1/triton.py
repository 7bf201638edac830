"""Scattered FP4 in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    """Codes come in the positions of a bf16, not in the low bits."""
    x = tl.load(words).reshape(chunks, blocks, 128, 4)
    return x, x << 3, x << 6, ((x >> 10) & 0x001B001B) * 0x1084
