"""FP6 in Triton kernels."""

import triton
import triton.language as tl


@triton.jit
def registers(words: tl.tensor, chunks: tl.constexpr, blocks: tl.constexpr):
    one, two, three = tl.load(words), tl.load(words + 64), tl.load(words + 128)
    dealt = (one & 0x03030303) | ((two & 0x03030303) << 2) | ((three & 0x03030303) << 4)
    first = tl.join(one >> 2, three >> 2).reshape(chunks, blocks, 128, 4)
    second = tl.join(two >> 2, dealt).reshape(chunks, blocks, 128, 4)
    return first, second, first >> 8, second >> 8
