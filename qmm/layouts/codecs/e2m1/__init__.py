"""FP4 for a 16-bit MMA: as `nibble`, with the bits of each half scattered so that a shift and a mask make a bf16."""

import functools

import torch

from qmm.layouts.codecs.codec import Codec

# Where each register's (mantissa, exponent low, exponent high, sign) lie in a half. The last register takes the bits
# that are left, and one multiplication gathers them.
_BITS = (6, 7, 8, 15, 3, 4, 5, 12, 0, 1, 2, 9, 14, 10, 11, 13)


def _move_bits(sources: range | tuple[int, ...], targets: range | tuple[int, ...], pairs: torch.Tensor) -> torch.Tensor:
    """Move bits within each 16. Those that go the same distance move together."""
    masks, halves = dict[int, int](), pairs.flatten().view(torch.int16)
    for source, target in zip(sources, targets, strict=True):
        masks[target - source] = masks.get(target - source, 0) | 1 << target
    moved = torch.zeros_like(halves)
    for distance, mask in masks.items():
        moved |= (halves << distance if distance > 0 else halves >> -distance) & (mask - 2 * (mask & 0x8000))
    return moved.view(torch.uint8)


_pack, _unpack = functools.partial(_move_bits, range(16), _BITS), functools.partial(_move_bits, _BITS, range(16))
CODEC = Codec("e2m1", "g t1 t0 step1 step0 odd upper row", 4, 13, _pack, _unpack)
