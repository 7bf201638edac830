"""Codes packed along the last axis as one stream of bits, from the least significant bit of the first byte up."""

import math

import torch
import torch.nn.functional as F

from qmm.formats import ceil_div


def packed_size(count: int, bits: int) -> int:
    """The bytes of `count` codes, padded to the shortest run that fills whole bytes."""
    run_bits = math.lcm(bits, 8)
    return ceil_div(count * bits, run_bits) * run_bits // 8


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return _regroup(codes, bits, 8)


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes of each row, one to a byte. Words wider than a byte are little-endian."""
    # Flattened, because a view as bytes wants a last stride of 1 even where that size is 1.
    stream = packed.contiguous().view(-1).view(torch.uint8).view(*packed.shape[:-1], -1)
    return _regroup(stream, 8, bits)[..., :count].contiguous()


def _regroup(fields: torch.Tensor, old: int, new: int) -> torch.Tensor:
    """Cut a stream of `old`-bit fields into `new`-bit ones."""
    if old == new:
        return fields
    run_bits = math.lcm(old, new)
    if spare := -fields.shape[-1] % (run_bits // old):
        fields = F.pad(fields, (0, spare))
    runs = fields.unflatten(-1, (-1, run_bits // old))
    result = runs.new_zeros((*runs.shape[:-1], run_bits // new))
    for source in range(run_bits // old):
        for target in range(run_bits // new):
            shift = source * old - target * new
            if -old < shift < new:
                result[..., target] |= runs[..., source] << shift if shift > 0 else runs[..., source] >> -shift
    return torch.flatten(result.bitwise_and_(2**new - 1), -2)
