"""The method of a layer of experts that qmm has taken: vLLM routes and reduces, and qmm does all in between."""

from collections.abc import Callable
from typing import Any

import torch

from qmm.backends.base import Problem, Target
from qmm.ops.layer import Projection, expert_layer
from qmm.startup import kernels, warming
from qmm.tensors.packed import Spec
from qmm.vllm import internals
from qmm.vllm.method import Method
from qmm.vllm.storage import Field, Storage
from qmm.vllm.weight import Weight


class ExpertsMethod(Method, internals.ExpertsMethodBase):
    noun = "layer{} of experts"

    def __init__(self, storage: Storage, layer: torch.nn.Module) -> None:
        internals.check_engine()
        self.mixture = internals.mixture_of(layer, storage)
        super().__init__(layer, self.mixture)
        first, second = self.mixture.shards()
        self.weights = [Weight(storage, first, "w13_", self.mixture.has_halves), Weight(storage, second, "w2_")]

    def create_weights(self, layer: torch.nn.Module, **extras: Any) -> None:
        count, is_gpt_oss = len(self.mixture.experts), self.mixture.is_gpt_oss
        for weight in self.weights:
            fields = [field.of_stack(count) for field in weight.fields]
            fields += [Field("bias", weight.shard.dtype, (count, weight.shard.n // count))] * is_gpt_oss
            for field in fields:  # gpt-oss's model cuts out a rank's part of whole stacks itself.
                loader = extras["weight_loader"] if is_gpt_oss else self._loader(field)
                internals.add_stack_parameter(layer, weight.prefix, field, loader)
        self._await_weights(str(layer.layer_name))

    def _loader(self, field: Field) -> Callable[..., bool]:
        """vLLM's loader tells tensors apart by the class names of its own methods, so it cannot serve this one."""
        mixture = self.mixture

        def load(
            param: torch.Tensor,
            loaded_weight: torch.Tensor,
            weight_name: str,
            shard_id: str,
            expert_id: int,
            return_success: bool = False,
        ) -> bool:
            if expert_id not in mixture.experts:
                return False
            place = param.data[mixture.experts.index(expert_id)]
            if shard_id != "w2":
                place = place.chunk(1 + mixture.has_halves, field.output_dim or 0)[shard_id == "w3"]
            split_dim = field.input_dim if shard_id == "w2" else field.output_dim
            _fill(place, loaded_weight, split_dim, mixture.rank, mixture.ranks, weight_name)
            return True

        return load

    def _projections(self, layer: torch.nn.Module) -> list[Projection]:
        return [Projection(*x.packed(layer), layer._parameters.get(f"{x.prefix}bias")) for x in self.weights]

    @property
    def _kind(self) -> tuple[object, ...]:
        return self.weights[0].storage, self.mixture

    def _problems(self, specs: list[Spec], target: Target) -> list[Problem]:
        x, (first, second) = self.mixture, specs
        return kernels.layer_problems(first, second, x.epilogue, x.top_k, x.dtype, target, kernels.MOST_TOKENS)

    def _use(self, layer: torch.nn.Module) -> warming.LayerUse:
        mixture, (first, second) = self.mixture, self._projections(layer)
        return warming.LayerUse(first, second, mixture.epilogue, mixture.dtype, mixture.top_k, kernels.MOST_TOKENS)

    def apply(
        self, layer: torch.nn.Module, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: torch.Tensor, **shared: Any
    ) -> torch.Tensor:
        """This rank's part of the sum. vLLM runs the shared experts itself."""
        if start := self.mixture.experts.start:  # Other ranks' experts then lie outside 0..E-1.
            topk_ids = topk_ids - start
        first, second = self._projections(layer)
        return expert_layer(x, topk_ids, topk_weights, first, second, self.mixture.epilogue)


def _fill(place: torch.Tensor, whole: torch.Tensor, split_dim: int | None, rank: int, ranks: int, name: str) -> None:
    """Copy a rank's part of one projection's tensor, whose shape is right give or take sizes of 1."""
    shape = [size * ranks if dim == split_dim else size for dim, size in enumerate(place.shape)]
    if [size for size in whole.shape if size != 1] != [size for size in shape if size != 1]:
        raise ValueError(f"each expert's part of {name} must have shape {shape}, got {list(whole.shape)}")
    if torch.uint8 in (whole.dtype, place.dtype) and whole.dtype.itemsize == place.dtype.itemsize:
        whole = whole.view(place.dtype)  # Bytes stand for a float's bits.
    whole = whole.reshape(shape)
    place.copy_(whole if split_dim is None else whole.chunk(ranks, split_dim)[rank])
