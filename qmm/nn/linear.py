"""A linear layer that holds only the packed weight."""

import copy
import itertools
from collections.abc import Iterator
from typing import Any, Self

import torch

from qmm.api import matmul
from qmm.errors import FLOAT_DTYPES, check_tensor, check_type
from qmm.formats import GroupSize
from qmm.nn.packed_module import PackedModule, autocast_input
from qmm.nn.sealed import SealedWeight, caller
from qmm.ops.library import weight_arguments
from qmm.quantization.weights import quantize
from qmm.tensors.quantized import Quantized


def check_weight(q: Quantized, bias: torch.Tensor | None) -> None:
    check_type("q", q, Quantized, "a qmm.Quantized")
    if len(q.shape) != 2:
        raise ValueError(f"q must have shape [N, K], got a stack of experts of shape {list(q.shape)}")
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, shape=(q.shape[0],), device=q.device)


def is_plain_linear(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Linear.forward


class Linear(PackedModule, torch.nn.Linear):  # type: ignore[misc]
    """`x @ w.T + bias` for a frozen quantized weight. Its `state_dict` holds the portable form, as `qmm.save` does.

    It is a `torch.nn.Linear` so that adapter libraries accept it, but `weight` has only a shape, dtype and device.
    """

    def __init__(self, q: Quantized, bias: torch.Tensor | None = None, *, act: str | None = None) -> None:
        check_weight(q, bias)
        super().__init__(q, bias, act)
        self.out_features, self.in_features = q.shape

    @classmethod
    def from_quantized(cls, q: Quantized, bias: torch.Tensor | None = None, *, act: str | None = None) -> Self:
        """`act` overrides `q.act`. A `Parameter` is shared as the bias, and any other tensor is copied."""
        return cls(q, bias, act=act)

    @classmethod
    def from_float(
        cls,
        linear: torch.nn.Linear,
        format: str,
        *,
        group_size: GroupSize | None = None,
        symmetric: bool = True,
        method: str = "search",
        scale_dtype: torch.dtype | None = None,
        global_scale: torch.Tensor | float | None = None,
        sparse: bool = False,
        act: str | None = None,
    ) -> Self:
        """Quantize `linear`'s weight as `qmm.quantize` does, and copy its bias. `linear` stays as it is."""
        check_type("linear", linear, torch.nn.Linear, "a torch.nn.Linear")
        if isinstance(linear, Linear):
            raise TypeError("linear must have a float weight, got a qmm.nn.Linear")
        rule: dict[str, Any] = {"group_size": group_size, "symmetric": symmetric, "method": method, "sparse": sparse}
        q = quantize(linear.weight, format, scale_dtype=scale_dtype, global_scale=global_scale, act=act, **rule)
        layer = cls._replacing(linear, q)
        layer.bias = copy.deepcopy(linear.bias)
        return layer

    @classmethod
    def _replacing(cls, dense: torch.nn.Linear, q: Quantized) -> Self:
        """Takes over the bias itself, which an optimizer may hold, or a loader may be about to fill."""
        layer = cls(q)
        layer.bias, layer._dtype = dense.bias, dense.weight.dtype
        return layer.train(dense.training)

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.out_features, self.in_features

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        return matmul(autocast_input(input), *self._packed(), bias=self._parameters["bias"])

    @property
    def W_q(self) -> SealedWeight:
        """peft's DoRA needs the weight's values, and asks a layer that has this attribute to `dequantize` itself."""
        return self.weight

    def dequantize(self) -> torch.Tensor:
        """The weight in floats, in the layer's dtype."""
        return torch.ops.qmm.dequantize(self._dtype, *weight_arguments(*self._packed()))  # type: ignore[no-any-return]

    def named_parameters(self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True) -> Iterator[Any]:
        """peft's `target_parameters` cannot adapt the weight. Told of it, peft fails instead of skipping it."""
        sealed = [("weight", self.weight)] if not recurse and caller().endswith("._inject_parameters") else []
        return itertools.chain(super().named_parameters(prefix, recurse, remove_duplicate), sealed)

    def reset_parameters(self) -> None:
        raise TypeError("a qmm.nn.Linear cannot be initialised at random; quantize a torch.nn.Linear that has been")

    def extra_repr(self) -> str:
        return f"{torch.nn.Linear.extra_repr(self)}, {self._describe_weight()}"
