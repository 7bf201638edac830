"""A kernel that only reads a weight: what memory alone allows."""

import torch
import triton
import triton.language as tl

_WORDS = 8192  # a program


@triton.jit
def _sum_blocks(words, sums, count, width: tl.constexpr):
    index = tl.program_id(0).to(tl.int64) * width + tl.arange(0, width)
    tl.store(sums + tl.program_id(0), tl.xor_sum(tl.load(words + index, index < count, other=0), axis=0))


def read(words: torch.Tensor) -> torch.Tensor:
    sums = words.new_empty(triton.cdiv(words.numel(), _WORDS))
    _sum_blocks[(len(sums),)](words, sums, words.numel(), _WORDS, num_warps=8)
    return sums


def expected(words: torch.Tensor) -> torch.Tensor:
    blocks = torch.nn.functional.pad(words, (0, -words.numel() % _WORDS)).view(-1, _WORDS)
    while blocks.shape[1] > 1:
        blocks = torch.bitwise_xor(*blocks.chunk(2, dim=1))
    return blocks[:, 0].float()
