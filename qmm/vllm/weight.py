"""One weight of a rank's layer: the checkpoint's tensors while vLLM loads them, and then their packing."""

import dataclasses
import itertools
from collections.abc import Iterable

import torch

from qmm.backends.base import Target
from qmm.errors import HALF_DTYPES, UnsupportedError
from qmm.formats import round_up
from qmm.layouts.packing import describe, pack
from qmm.tensors import halves
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.quantized import Quantized
from qmm.vllm.storage import Field, Shard, Storage, Tensors, served_act

_ALIGNMENT = 256


class Weight:
    """The packed weight lives in one allocation, whose address never changes, so captured graphs see a reloaded weight.

    The checkpoint's parameters become empty views of it. vLLM can widen those to load into them again, with no second
    copy of the model, and code that reads them directly fails instead of misreading.
    """

    def __init__(self, storage: Storage, shard: Shard, prefix: str = "", interleave: bool = False) -> None:
        """`prefix` starts its parameters' names. With `interleave`, a gate above `up` is packed beside it."""
        if shard.dtype not in HALF_DTYPES:
            raise UnsupportedError(f"qmm's kernels take bf16 or fp16 activations, got {shard.dtype}")
        storage.check(shard)
        self.storage, self.shard, self.prefix, self.interleave = storage, shard, prefix, interleave
        self.fields = storage.fields(shard)
        self._key, self._memory = "", torch.empty(0)

    @property
    def kind(self) -> tuple[object, ...]:
        """Weights of one kind have the same `spec`."""
        return self.storage, self.shard, self.interleave

    def spec(self, target: Target) -> Spec:
        """What the packed weight will be, before any value is known."""
        tensors = {field.name: torch.empty(field.shape, dtype=field.dtype, device="meta") for field in self.fields}
        spec = describe(self._read(tensors, target))
        is_scattered = spec.group_index and self.shard.k < self.shard.full_k
        return dataclasses.replace(spec, group_index="uneven") if is_scattered else spec

    def parameters(self, layer: torch.nn.Module) -> list[torch.nn.Parameter]:
        """One for each field. They are empty while the weight is packed."""
        return [getattr(layer, self.prefix + field.name) for field in self.fields]

    def pack(self, layer: torch.nn.Module, is_dummy: bool) -> None:
        loaded = self.parameters(layer)
        tensors = {field.name: self._as_matrix(field, x.data) for field, x in zip(self.fields, loaded, strict=True)}
        if is_dummy:  # Random bits make no valid weight.
            tensors = {name: torch.ones_like(tensor) for name, tensor in tensors.items()}
        else:
            self.storage.check_values(tensors)
        self._keep(layer, *pack(self._read(tensors, Target.of(loaded[0].device))))

    def packed(self, layer: torch.nn.Module) -> tuple[Packed, Scales]:
        tensors = {name: layer._parameters[f"{self.prefix}qmm{name}"] for name in self._names}
        return Packed._build(_key=self._key, **tensors), Scales._build(_key=self._key, **tensors)

    def _as_matrix(self, field: Field, tensor: torch.Tensor) -> torch.Tensor:
        """Experts are loaded with a leading E, and read as one tall weight, which takes few launches."""
        dim = field.output_dim or 0
        return tensor if self.shard.experts is None else tensor.movedim(0, dim).flatten(dim, dim + 1)

    def _read(self, tensors: Tensors, target: Target) -> Quantized:
        q = self.storage.read(tensors, self.shard, served_act(self.storage.scheme.act, target))
        if (count := self.shard.experts) is not None:
            by_expert = {name: x.unflatten(0, (count, -1)) for name, x in q._tensors().items() if x.ndim}
            q = q._replace(_shape=(count, self.shard.n // count, self.shard.k), **by_expert)
        return halves.interleaved(q) if self.interleave else q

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
            if not hasattr(layer, f"{self.prefix}qmm{name}"):
                layer.register_parameter(f"{self.prefix}qmm{name}", torch.nn.Parameter(view, requires_grad=False))
        for parameter, start in zip(self.parameters(layer), stored_starts, strict=True):
            parameter.data = self._memory[start:start].view(parameter.dtype)


def _starts(sizes: Iterable[int]) -> list[int]:
    """Where each of several tensors starts in one allocation, and then its size."""
    return [0, *itertools.accumulate(round_up(size, _ALIGNMENT) for size in sizes)]
