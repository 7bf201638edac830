"""The method of a linear layer that qmm has taken: vLLM loads its tensors, and qmm packs and multiplies."""

import functools
from typing import Any

import torch

from qmm.api import matmul
from qmm.backends.base import Problem, Target
from qmm.epilogue import PLAIN
from qmm.formats import BLOCK
from qmm.startup import kernels, warming
from qmm.tensors.packed import Spec
from qmm.vllm import internals
from qmm.vllm.method import Method
from qmm.vllm.shapes import SWIGLU
from qmm.vllm.storage import Storage
from qmm.vllm.weight import Weight


@internals.uses_parameter_loaders
class LinearMethod(Method, internals.LinearMethodBase):  # type: ignore[misc, valid-type]
    noun = "linear layer{}"

    def __init__(self, storage: Storage, layer: torch.nn.Module) -> None:
        internals.check_engine()
        self.storage, self.epilogue = storage, PLAIN
        if internals.is_linear(layer):  # The head does not know its sizes yet.
            self.weights = [Weight(storage, internals.shard_of(layer))]
        _watch_mlps()

    def create_weights(self, layer: torch.nn.Module, *sizes: Any, **extras: Any) -> None:
        if not internals.is_linear(layer):
            self.weights = [Weight(self.storage, internals.shard_of(layer))]
        internals.add_parameters(layer, self.weights[0].fields, extras["weight_loader"])
        self._await_weights(getattr(layer, "prefix", "lm_head"))

    @property
    def _kind(self) -> tuple[object, ...]:
        return self.weights[0].kind, self.epilogue

    def _problems(self, specs: list[Spec], target: Target) -> list[Problem]:
        dtype = self.weights[0].shard.dtype
        return kernels.problems(specs[0], None, dtype, dtype, target, self.epilogue)

    def _use(self, layer: torch.nn.Module) -> warming.Use:
        bias, dtype = getattr(layer, "bias", None), self.weights[0].shard.dtype
        return warming.Use(*self.weights[0].packed(layer), bias, dtype, dtype, kernels.MOST_TOKENS, self.epilogue)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return matmul(x, *self.weights[0].packed(layer), bias=bias, epilogue=self.epilogue)


@functools.cache
def _watch_mlps() -> None:
    """vLLM shows a method its layer and nothing around it, but torch tells when an MLP is given its activation."""
    torch.nn.modules.module.register_module_module_registration_hook(_take_swiglu)  # type: ignore[arg-type]


def _take_swiglu(mlp: torch.nn.Module, name: str, child: torch.nn.Module) -> torch.nn.Module | None:
    """What replaces `child`, if it is a SwiGLU that the product before it can apply."""
    layer = internals.layer_before_swiglu(mlp, name, child)
    if layer is None or not isinstance(method := layer.quant_method, LinearMethod):
        return None
    refusals = {
        "an adapter's update must be added before it": internals.serves_adapters(),
        "the product has a bias": layer.bias is not None,
        "interleaving gate and up would cut up their blocks of scales": method.storage.scheme.group_size == BLOCK,
    }
    if reason := next((reason for reason, holds in refusals.items() if holds), None):
        internals.log(f"qmm leaves {type(mlp).__name__}'s SwiGLU to vLLM: {reason}.")
        return None
    internals.log(f"qmm applies {type(mlp).__name__}'s SwiGLU in its product.")
    method.epilogue, method.weights[0].interleave = SWIGLU, True
    return internals.without_activation(child)
