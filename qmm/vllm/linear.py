"""The method of a linear layer that qmm has taken: vLLM loads its tensors, and qmm packs and multiplies."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable
from typing import Any

import torch

from qmm.api import matmul
from qmm.backends.base import Problem, Target
from qmm.checkpoints.layers import blaming
from qmm.errors import HALF_DTYPES, UnsupportedError
from qmm.formats import round_up
from qmm.layouts.packing import describe, pack
from qmm.startup import compiling, kernels, warming
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.vllm import internals
from qmm.vllm.storage import Shard, Storage, served_act

_ALIGNMENT = 256
_unannounced: list["LinearMethod"] = []  # those that were created since a model was last prepared
_warm: set[tuple[object, ...]] = set()


@internals.uses_parameter_loaders
class LinearMethod(internals.LinearMethodBase):  # type: ignore[misc, valid-type]
    """One for each layer.

    The packed weight lives in one allocation, whose address never changes, so captured graphs see a reloaded weight.
    The checkpoint's parameters become empty views of it. vLLM can widen those to load into them again, with no second
    copy of the model, and code that reads them directly fails instead of misreading.
    """

    def __init__(self, storage: Storage, layer: torch.nn.Module) -> None:
        """Raises `UnsupportedError` if the layer must be left to vLLM."""
        if reason := internals.engine_refusal():
            raise UnsupportedError(reason)
        self.storage = storage
        if internals.is_linear(layer):  # the head does not know its sizes yet
            self._take_shard(internals.shard_of(layer))
        self._key, self._memory = "", torch.empty(0)

    def _take_shard(self, shard: Shard) -> None:
        if shard.dtype not in HALF_DTYPES:
            raise UnsupportedError(f"qmm's kernels take bf16 or fp16 activations, got {shard.dtype}")
        self.storage.check(shard)
        self.shard, self.fields = shard, self.storage.fields(shard)

    def create_weights(self, layer: torch.nn.Module, *sizes: Any, **extras: Any) -> None:
        if not internals.is_linear(layer):
            self._take_shard(internals.shard_of(layer))
        internals.add_parameters(layer, self.fields, extras["weight_loader"])
        self._is_dummy = internals.loads_dummy_weights()
        _unannounced.append(self)

    def _spec(self, target: Target) -> Spec:
        """What the packed weight will be, before any value is known."""
        tensors = {field.name: torch.empty(field.shape, dtype=field.dtype, device="meta") for field in self.fields}
        spec = describe(self.storage.read(tensors, self.shard, served_act(self.storage.scheme.act, target)))
        is_scattered = spec.group_index and self.shard.k < self.shard.full_k
        return dataclasses.replace(spec, group_index="uneven") if is_scattered else spec

    def process_weights_after_loading(self, layer: torch.nn.Module) -> None:
        tensors = {field.name: getattr(layer, field.name).data for field in self.fields}
        if not any(tensor.numel() for tensor in tensors.values()):  # vLLM prepares a shared layer twice
            return
        device = next(iter(tensors.values())).device
        if _unannounced:
            _compile_and_announce(Target.of(device))
        with blaming(getattr(layer, "prefix", "lm_head")):
            if self._is_dummy:  # random bits make no valid weight
                tensors = {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
            else:
                self.storage.check_values(tensors)
            q = self.storage.read(tensors, self.shard, served_act(self.storage.scheme.act, Target.of(device)))
            self._keep(layer, *pack(q))
        dtype = self.shard.dtype
        use = warming.Use(*self._packed(layer), getattr(layer, "bias", None), dtype, dtype, kernels.MOST_TOKENS)
        if use.kind not in _warm:
            warming.warm([use])
            _warm.add(use.kind)

    def _keep(self, layer: torch.nn.Module, b_packed: Packed, scales: Scales) -> None:
        packed = b_packed._tensors() | scales._tensors()
        *starts, size = _starts(tensor.nbytes for tensor in packed.values())
        *stored_starts, stored_size = _starts(torch.Size(x.shape).numel() * x.dtype.itemsize for x in self.fields)
        if not self._key:
            self._key, self._names = b_packed._key, tuple(packed)
            self._memory = torch.empty(max(size, stored_size), dtype=torch.uint8, device=b_packed.device)
        elif b_packed._key != self._key:
            raise ValueError(
                f"a reloaded weight must be of its old kind, got {b_packed._spec.difference(Spec.parse(self._key))}"
            )
        for (name, tensor), start in zip(packed.items(), starts, strict=True):
            view = self._memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape).copy_(tensor)
            if not hasattr(layer, f"qmm{name}"):
                layer.register_parameter(f"qmm{name}", torch.nn.Parameter(view, requires_grad=False))
        for field, start in zip(self.fields, stored_starts, strict=True):
            getattr(layer, field.name).data = self._memory[start:start].view(field.dtype)

    def _packed(self, layer: torch.nn.Module) -> tuple[Packed, Scales]:
        tensors = {name: layer._parameters[f"qmm{name}"] for name in self._names}
        return Packed._build(_key=self._key, **tensors), Scales._build(_key=self._key, **tensors)

    def apply(self, layer: torch.nn.Module, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        return matmul(x, *self._packed(layer), bias=bias)


def _starts(sizes: Iterable[int]) -> list[int]:
    """Where each of several tensors starts in one allocation, and then its size."""
    return [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes)]


def _compile_and_announce(target: Target) -> None:
    """For all the model's layers at once, so that their kernels compile side by side."""
    methods, _unannounced[:] = list(_unannounced), []
    kinds = {(method.storage, method.shard): method for method in methods}
    specs = {kind: method._spec(target) for kind, method in kinds.items()}
    problems: list[Problem] = []
    for (_, shard), spec in specs.items():
        problems += kernels.problems(spec, None, shard.dtype, shard.dtype, target)
    needed = kernels.distinct(problems)
    compiling.compile_all(needed)

    def name(spec: Spec) -> str:
        return f"{spec.format} with {spec.act or '16-bit'} activations"

    layers = Counter(name(specs[method.storage, method.shard]) for method in methods)
    backends = Counter(plan.backend for _, plan in needed)
    internals.log(
        f"qmm multiplies {len(methods)} linear layers ({', '.join(f'{n} {what}' for what, n in layers.items())}), "
        f"with {' and '.join(f'{count} {backend}' for backend, count in backends.items())} kernels."
    )
    for backend, reason in {name: why for _, plan in needed for name, why in plan.passed_over.items()}.items():
        internals.log(f"qmm passes over its {backend} backend: {reason}.")
