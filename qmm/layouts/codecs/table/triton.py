"""`int4_fp8` in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    x = tl.load(words).reshape(chunks, blocks, 128, 4)
    low = (x & 0xFF) | ((x << 8) & 0xFF0000)
    high = ((x >> 16) & 0xFF) | ((x >> 8) & 0xFF0000)
    return low, high, low >> 4, high >> 4
