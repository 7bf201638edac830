"""Where a checkpoint keeps each layer's quantized experts, and reading them as stacks."""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import Concatenate, MergeModulelist

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.formats import FORMATS
from qmm.tensors.concat import concat, stack
from qmm.tensors.quantized import Quantized
from qmm.transformers import experts, names

_JOINS = ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])  # the conversions that move whole rows


@dataclass
class StoredStack:
    """One projection of a layer's experts."""

    shape: torch.Size  # that the model wants
    whole: str | None = None  # its key, if it is stored as a stack
    pieces: dict[int, dict[int, str]] = field(default_factory=dict)  # else each expert's keys, by their order along N
    pieces_each: int = 1
    bias: str | None = None

    @property
    def keys(self) -> list[str]:
        return [self.whole] if self.whole else [key for keys in self.pieces.values() for key in keys.values()]

    @property
    def is_complete(self) -> bool:
        counts = {expert: len(keys) for expert, keys in self.pieces.items()}
        return self.whole is not None or counts == dict.fromkeys(range(self.shape[0]), self.pieces_each)

    def read(self, checkpoint: Checkpoint) -> Quantized:
        weights: Any = checkpoint
        if self.whole:
            q: Quantized = weights[self.whole]
        else:
            rows = [[weights[key] for _, key in sorted(keys.items())] for _, keys in sorted(self.pieces.items())]
            if not all(q.sparse for parts in rows for q in parts):  # a tool may leave some experts unpruned
                rows = [[_as_dense(q) for q in parts] for parts in rows]
            with blaming(f"{checkpoint.path}: {self.keys[0]} and the other experts cannot be joined"):
                q = stack([concat(parts) if len(parts) > 1 else parts[0] for parts in rows])
        if q.shape != self.shape:
            raise ValueError(
                f"{checkpoint.path}: the experts of {self.keys[0]} must have shape {list(self.shape)}, "
                f"got {list(q.shape)}"
            )
        return q


def _as_dense(q: Quantized) -> Quantized:
    """The same values. No dense weight has the doubled groups of sparse NVFP4 or MX, so those stay as they are."""
    return q._replace(sparse=False) if FORMATS[q.format].scale == "float" else q


def find_stacks(model: Any, checkpoint: Checkpoint) -> dict[str, dict[str, StoredStack]]:
    """By the name of the module and then of the part, for the fused experts whose weights are quantized."""
    layers: dict[str, dict[str, StoredStack]] = defaultdict(dict)
    spellings: dict[str, StoredStack] = {}
    for name, module in experts.find(model).items():
        for part, parameter in experts.PARAMETERS.items():
            if hasattr(module, parameter):
                stored = layers[name][part] = StoredStack(experts.stack_shape(module, part))
                # As the model, qmm and gpt-oss name it.
                endings = (parameter, f"{part}.weight", f"{part}.bias", f"{parameter}.weight", f"{parameter}.bias")
                spellings |= {f"{name}.{ending}": stored for ending in endings}

    for key, place in names.places(model, checkpoint, spellings).items():
        if (found := spellings.get(place.parameter)) is None:
            continue
        if key in checkpoint.plain:
            found.bias = key if place.parameter.endswith(".bias") else found.bias
        elif place.parameter.endswith(".weight"):
            found.whole = key
        elif (expert := _expert_number(key, place)) is not None:
            sources = place.converter.source_patterns
            found.pieces.setdefault(expert, {})[sources.index(place.pattern)] = key
            found.pieces_each = len(sources)

    quantized = {name: parts for name, parts in layers.items() if any(stored.keys for stored in parts.values())}
    for name, parts in quantized.items():
        experts.check_replaceable(checkpoint.path, name, model.get_submodule(name))
        for part, stored in parts.items():
            if not stored.is_complete:
                raise experts.partly_quantized(checkpoint.path, name, part)
    return quantized


def _expert_number(key: str, place: names.Place) -> int | None:
    """If `key` is a run of one expert's rows."""
    steps = [(type(step), getattr(step, "dim", None)) for step in place.converter.operations] if place.converter else []
    numbers = [int(word) for word in key.split(".") if word.isdecimal()]
    return numbers[-1] if steps in _JOINS and numbers else None
