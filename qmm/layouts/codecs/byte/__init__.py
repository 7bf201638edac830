"""`int8` and FP8: a word for each k-step and row, which is also an 8-bit MMA's register. Integers are two's complement.

Words are stored as [row, k-step, lane], which an MMA can read from shared memory as it is.
"""

import torch

from qmm.layouts.codecs.codec import BY_ROW, IN_RUNS, Codec


def _pack(lanes: torch.Tensor) -> torch.Tensor:
    return lanes.reshape(-1, 32, 4, 2, 4).transpose(1, 3)


def _unpack(stored: torch.Tensor) -> torch.Tensor:
    return stored.view(-1, 2, 4, 32, 4).transpose(1, 3)


DENSE, SPARSE_FLOATS = (Codec("byte", order, 8, 16, _pack, _unpack) for order in (BY_ROW, IN_RUNS))
