"""What becomes of each of a checkpoint's entries in a model, worked out from the headers."""

import re
from dataclasses import dataclass, field
from typing import Any

import torch
from transformers.core_model_loading import Transpose

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.joining import is_transposable
from qmm.nn import stand_ins
from qmm.nn.bytecode import layers_only_read_by
from qmm.transformers import experts, names
from qmm.transformers.sources import Source, find_sources

# What calibrating attention, the KV cache or activations leaves behind.
_LEFTOVER = re.compile(
    r"(^|[._])(([qkv]|kv|prob|input|output|activation)_(global_)?(scale(_2|_ub)?|zero_point)|[kv]_proj\.[kv]_bias)$"
)


@dataclass
class Plan:
    linears: dict[str, Source] = field(default_factory=dict)  # by the module's name
    experts: dict[str, dict[str, Source]] = field(default_factory=dict)  # by the module's name, and then the part's
    floats: dict[str, Source] = field(default_factory=dict)  # those that transformers would not find, by parameter
    dequantized: dict[str, str] = field(default_factory=dict)  # the module that each of these keys belongs to
    leftovers: list[str] = field(default_factory=list)
    blank_biases: list[str] = field(default_factory=list)


def make_plan(model: Any, checkpoint: Checkpoint) -> Plan:
    plan, fused, (found, places) = Plan(), experts.find(model), find_sources(model, checkpoint)
    read = {
        f"{name}.{x}".lstrip(".") for name, parent in model.named_modules() for x in layers_only_read_by(type(parent))
    }
    for sources in found:
        owners = {parameter.rpartition(".")[0]: source for parameter, source in sources.items()}
        keys = next(iter(sources.values())).keys
        quantized = [key for key in keys if key in checkpoint.quantized]
        is_whole = quantized == keys and all(source.is_traced for source in sources.values())
        if not quantized:
            plan.floats |= sources
        elif owners.keys() <= fused.keys():
            for parameter, source in sources.items():
                name, _, own = parameter.rpartition(".")
                experts.check_replaceable(checkpoint.path, name, fused[name])
                part = {theirs: ours for ours, theirs in experts.parameters(fused[name]).items()}.get(own)
                if part is None or not is_whole:
                    raise experts.partly_quantized(checkpoint.path, name, own)
                plan.experts.setdefault(name, {})[part] = source
        elif is_whole and all(f"{x}.weight" in sources and x not in read and _multiplies(model, x) for x in owners):
            plan.linears |= owners
        elif any(model.get_parameter(parameter).ndim > 2 for parameter in sources):
            raise names.not_replaceable(checkpoint.path, quantized)
        else:
            plan.dequantized |= dict.fromkeys(quantized, next(iter(owners)))
    for name, parts in plan.experts.items():
        _fit(checkpoint, name, fused[name], parts, places)

    used = {key for sources in found for source in sources.values() for key in source.keys}
    for key in (key for key in checkpoint.plain if key not in places and key not in used):
        if _LEFTOVER.search(key):
            plan.leftovers.append(key)
        # GPTQ's first writers gave every layer a bias, of zeros if the model has none.
        elif key.removesuffix("bias") + "weight" in checkpoint.quantized and not checkpoint.plain[key].read().any():
            plan.blank_biases.append(key)
    return plan


def _multiplies(model: torch.nn.Module, name: str) -> bool:
    return stand_ins.blocks(model.get_submodule(name)) > 0


def _fit(checkpoint: Checkpoint, name: str, module: Any, parts: dict[str, Source], places: dict[str, Any]) -> None:
    """Checks the stacks' shapes, and marks those that are stored as [E, K, N]."""
    for part in experts.parameters(module).keys() - parts.keys():
        raise experts.partly_quantized(checkpoint.path, name, experts.parameters(module)[part])
    wanted = {part: tuple(experts.stack_shape(module, part)) for part in parts}
    layers = {part: checkpoint.quantized[x.keys[0]] for part, x in parts.items() if not x.matrices}
    either = [part for part, x in layers.items() if len(x.shape) == 3 and is_transposable(x.format, x.group_size)]
    # A square stack is stored like its sibling, or else as the float model's is.
    turned = [layers[part].shape != wanted[part] for part in either if wanted[part][1] != wanted[part][2]]
    for part in either if checkpoint.method != "qmm" else ():
        steps = getattr(places[parts[part].keys[0]].converter, "operations", ())
        usual = experts.is_transposed(module) or any(isinstance(step, Transpose) for step in steps)
        parts[part].transposed = any(turned) if turned else usual
    for part, source in parts.items():
        if (shape := source.shape(checkpoint)) != wanted[part]:
            raise ValueError(
                f"{checkpoint.path}: the experts of {source.keys[0]} must have shape {list(wanted[part])}, "
                f"got {list(shape)}"
            )
