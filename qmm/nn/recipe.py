"""How to quantize a whole model."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from qmm.errors import check_choice
from qmm.formats import GroupSize
from qmm.nn.linear import Linear
from qmm.quantization.weights import quantize
from qmm.tensors.quantized import Quantized


@dataclass(frozen=True)
class Recipe:
    """Checked when it is made, so that a bad option never leaves a model half converted."""

    format: str
    group_size: GroupSize | None
    symmetric: bool
    method: str
    act: str | None
    skip: Sequence[str]
    quantize_head: bool
    sparse: bool

    def __post_init__(self) -> None:
        if not isinstance(self.skip, list | tuple) or not all(isinstance(pattern, str) for pattern in self.skip):
            raise TypeError(f"skip must be a list of module names or patterns, got {self.skip!r}")
        check_choice("quantize_head", self.quantize_head, (False, True))
        with torch.device("cpu"):
            self.quantize(torch.ones(1, 1))

    def quantize_layer(self, dense: torch.nn.Linear) -> Linear:
        return Linear._replacing(dense, self.quantize(dense.weight))

    def quantize(self, w: torch.Tensor) -> Quantized:
        return quantize(
            w,
            self.format,
            group_size=self.group_size,
            symmetric=self.symmetric,
            method=self.method,
            sparse=self.sparse,
            act=self.act,
        )
