"""A 4-bit weight as files hold it, two codes to a byte, which `pack` takes without widening it."""

import torch

from qmm.tensors.quantized import Quantized


def join_nibbles(codes: torch.Tensor) -> torch.Tensor:
    """Two codes to a byte along the last axis, the even one in the low nibble."""
    return codes[..., ::2] | codes[..., 1::2] << 4


def split_nibbles(pairs: torch.Tensor) -> torch.Tensor:
    return torch.stack((pairs & 15, pairs >> 4), dim=-1).flatten(-2)


def transpose_nibbles(pairs: torch.Tensor, dim: int) -> torch.Tensor:
    """Exchange the two nibbles of each byte with the two entries of `dim`, as one transposes a 2x2 matrix."""
    first, second = pairs.unbind(dim)
    return torch.stack(((first & 15) | second << 4, first >> 4 | (second & 0xF0)), dim)


class Nibbles(Quantized):
    """A dense `Quantized` whose `codes` are [N, K / 2]. It travels from a reader to `pack`, and no user sees one."""

    _codes_per_byte = 2

    def _widened(self) -> Quantized:
        return Quantized._build(**vars(self) | {"codes": split_nibbles(self.codes)})
