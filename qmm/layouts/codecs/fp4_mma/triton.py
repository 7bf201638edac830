"""Dense block-scaled FP4 in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    x = tl.load(words).reshape(chunks, blocks, 32, 2, 2, 2, 2)
    x = tl.join(x, x >> 4).permute(0, 1, 2, 4, 7, 5, 3, 6)  # from step0, t1, step1, row, t0
    first, second = tl.split(x.reshape(chunks, blocks, 128, 4, 2))
    return first, second, first >> 8, second >> 8
