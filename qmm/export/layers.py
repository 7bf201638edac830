"""A checkpoint's entries as other engines want them: a layer for each expert, and one global scale for fused layers."""

from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from transformers.core_model_loading import revert_weight_conversion

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.joining import take_rows
from qmm.errors import UnsupportedError
from qmm.export.schemes import global_scale, rebase
from qmm.nn.recipe import FUSED_SIBLINGS
from qmm.nn.stand_ins import is_conv1d
from qmm.tensors.quantized import Quantized
from qmm.transformers import experts, names

Entry = tuple[str, Quantized | torch.Tensor]


def fused_sets(keys: list[str]) -> list[list[str]]:
    """`keys`, with the weights of layers that engines multiply as one in one list."""
    sets = defaultdict(list)
    for key in keys:
        parent, _, layer = key.removesuffix(".weight").rpartition(".")
        sets[parent, next((each for each in FUSED_SIBLINGS if layer in each), layer)].append(key)
    return list(sets.values())


def entries(checkpoint: Checkpoint, model: Any, warnings: dict[str, list[str]]) -> Iterator[Entry]:
    """`warnings` gathers, for each thing that the user should know, the layers that it concerns."""
    spellings = {
        f"{name}.{stored}.{field}": (name, part, field)
        for name, module in experts.find(model).items()
        for part, parameter in experts.parameters(module).items()
        for stored in (part, parameter)
        for field in ("weight", "bias")
    }
    places = names.places(model, checkpoint, spellings)
    for keys in fused_sets(list(checkpoint)):
        values = {key: checkpoint[key] for key in keys}
        weights = {key: q for key, q in values.items() if isinstance(q, Quantized)}
        if len(weights) > 1 and all(q.format == "nvfp4" for q in weights.values()):
            values |= _sharing(weights, warnings)
        for key, value in values.items():
            if key in places and places[key].parameter in spellings:
                yield from _split(model, *spellings[places[key].parameter], value)
            elif key in weights and len(value.shape) == 3:
                raise UnsupportedError(f"{key} is a stack, but not of any experts that {type(model).__name__} has")
            elif key in weights and key in places and is_conv1d(model.get_submodule(places[key].module or "")):
                raise UnsupportedError(f"{key} belongs to a Conv1D, which compressed-tensors cannot quantize")
            else:
                yield key, value


def _sharing(weights: dict[str, Quantized], warnings: dict[str, list[str]]) -> dict[str, Quantized]:
    """vLLM takes one of the layers' global scales for all."""
    scales = torch.stack([global_scale(q) for q in weights.values()])
    if len(torch.frexp(scales).mantissa.unique()) > 1:
        warnings[
            "vLLM will compute these wrongly, since it needs one global scale for layers that it fuses; "
            "quantize them again with the default method"
        ].extend(weights)
        return weights
    shared = {}
    for key, q in weights.items():
        shared[key], changed = rebase(q, scales.max())
        if changed:
            warnings["Values under 1/28,000 of the fused layer's range were rounded, to share its global scale"].append(
                key
            )
    return shared


def _split(model: Any, name: str, part: str, field: str, stack: Quantized | torch.Tensor) -> Iterator[Entry]:
    for layer, expert, rows in _pieces(model, name, part):
        value = stack[expert]
        yield f"{layer}.{field}", value[rows] if isinstance(value, torch.Tensor) else take_rows(value, rows)


def _pieces(model: Any, name: str, part: str) -> Iterator[tuple[str, int, torch.Tensor]]:
    """The name, the expert and the rows of each layer in a stack.

    Row numbers go through transformers' own saving rules. Where those keep the stack, the names are llm-compressor's.
    """
    module = model.get_submodule(name)
    parameter = experts.parameters(module)[part]
    count, n, _ = experts.stack_shape(module, part)
    numbers = torch.arange(count * n).view(count, n, 1)
    saved = revert_weight_conversion(model, {f"{name}.{parameter}": experts.as_stack(module, numbers)})
    if len(saved) < count:
        (key,) = saved
        parent = key.removesuffix(f".{parameter}") if key.endswith(parameter) else name
        layers = ("gate_proj", "up_proj") if parameter == "gate_up_proj" else (parameter,)
        step = len(layers)
        pieces = (
            [numbers[:, i::step] for i in range(step)] if experts.is_interleaved(module) else numbers.chunk(step, 1)
        )
        saved = {f"{parent}.{e}.{layer}": x[e] for layer, x in zip(layers, pieces, strict=True) for e in range(count)}
    for key, piece in saved.items():
        yield key.removesuffix(".weight"), int(piece.min()) // n, piece.flatten() % n
