"""`int4` in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    x = tl.load(words).reshape(chunks, blocks, 128, 4)
    return x, x >> 4, x >> 8, x >> 12
