"""The gated activation between an expert's two projections."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from qmm.errors import check_choice

ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": functools.partial(F.gelu, approximate="tanh"),
    "relu": F.relu,
    "gpt_oss": lambda gate: gate * torch.sigmoid(1.702 * gate),  # a literal, which torch.compile takes as constant
}


@dataclass(frozen=True)
class Gating:
    activation: str
    interleaved: bool
    limit: float | None

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("interleaved", self.interleaved, (False, True))
        if self.limit is not None and not (type(self.limit) in (int, float) and self.limit > 0):
            raise ValueError(f"limit must be a positive number or None, got {self.limit!r}")

    def apply(self, both: torch.Tensor) -> torch.Tensor:
        """[rows, 2I] to [rows, I]."""
        gate, up = (both[:, 0::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        gate = ACTIVATIONS[self.activation](gate)
        return gate.addcmul(gate, up) if self.activation == "gpt_oss" else gate * up
