"""`int8` and FP8 in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    x = tl.load(words).reshape(chunks, blocks, 4, 2, 4, 32)
    first, second = tl.split(x.permute(0, 1, 2, 5, 4, 3).reshape(chunks, blocks, 128, 4, 2))
    return first, second, first >> 8, second >> 8
