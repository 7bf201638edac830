"""The activation between an expert's two projections."""

import math
from dataclasses import dataclass

import torch

from qmm import epilogue
from qmm.epilogue import ACTIVATIONS, Epilogue
from qmm.errors import check_choice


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

    @property
    def epilogue(self) -> Epilogue:
        return Epilogue(self.activation, gated=self.gated, limit=None if self.limit == math.inf else self.limit)

    def apply(self, both: torch.Tensor) -> torch.Tensor:
        """[rows, 2I] to [rows, I], or with no gate [rows, I]."""
        if self.gated and not self.interleaved:
            return epilogue.gate(self.epilogue, *both.chunk(2, dim=1))
        return epilogue.apply(self.epilogue, both, None)
