"""The activation between an expert's two projections."""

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
    "relu2": lambda gate: F.relu(gate).square(),
    "gpt_oss": lambda gate: gate * torch.sigmoid(1.702 * gate),  # a literal, which torch.compile takes as constant
}


@dataclass(frozen=True)
class Gating:
    activation: str
    interleaved: bool
    limit: float | None
    gated: bool = True

    def __post_init__(self) -> None:
        check_choice("activation", self.activation, ACTIVATIONS)
        check_choice("interleaved", self.interleaved, (False, True))
        if self.limit is not None and not (type(self.limit) in (int, float) and self.limit > 0):
            raise ValueError(f"limit must be a positive number or None, got {self.limit!r}")
        if not self.gated and (self.interleaved or self.limit is not None or self.activation == "gpt_oss"):
            raise ValueError("interleaved, limit and 'gpt_oss' need a gate, got a gate_up of shape [E, I, H]")

    def apply(self, both: torch.Tensor) -> torch.Tensor:
        """[rows, 2I] to [rows, I], or with no gate [rows, I]."""
        if not self.gated:
            return ACTIVATIONS[self.activation](both)
        gate, up = (both[:, 0::2], both[:, 1::2]) if self.interleaved else both.chunk(2, dim=1)
        if self.limit is not None:
            gate, up = gate.clamp(max=self.limit), up.clamp(-self.limit, self.limit)
        gate = ACTIVATIONS[self.activation](gate)
        return gate.addcmul(gate, up) if self.activation == "gpt_oss" else gate * up
