"""Codes packed along the last axis as one stream of bits, from the least significant bit of the first byte up."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from qmm.formats import FORMATS, ceil_div
from qmm.tensors.nibbles import Nibbles
from qmm.tensors.quantized import Quantized


def packed_size(count: int, bits: int) -> int:
    """The bytes of `count` codes, padded to the shortest run that fills whole bytes."""
    run_bits = math.lcm(bits, 8)
    return ceil_div(count * bits, run_bits) * run_bits // 8


def pack_bits(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return _regroup(codes, bits, 8)


def as_bytes(packed: torch.Tensor) -> torch.Tensor:
    """Words wider than a byte are little-endian."""
    # Flattened, because a view as bytes wants a last stride of 1 even where that size is 1.
    return packed.contiguous().view(-1).view(torch.uint8).view(*packed.shape[:-1], -1)


def unpack_bits(packed: torch.Tensor, bits: int, count: int) -> torch.Tensor:
    """The first `count` codes of each row, one to a byte."""
    return _regroup(as_bytes(packed), 8, bits)[..., :count].contiguous()


def weight_from_bits(format: str, packed: torch.Tensor, k: int, **fields: Any) -> Quantized:
    """The dense weight whose rows of `k` codes are in `packed`. 4-bit codes stay two to a byte, as `Nibbles`."""
    bits = FORMATS[format].element.bits
    if bits == 4 and k % 2 == 0:
        return Nibbles(format, as_bytes(packed)[..., : k // 2], **fields)
    return Quantized(format, unpack_bits(packed, bits, k), **fields)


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
