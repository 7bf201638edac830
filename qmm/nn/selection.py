"""Which layers of a model can be quantized, and why the others cannot."""

import fnmatch
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from qmm.nn import stand_ins
from qmm.nn.bytecode import weights_read_by
from qmm.nn.experts import Experts
from qmm.nn.packed_module import PackedModule

_ROUTERS = ("gate", "router", "shared_expert_gate")  # beside a module called "experts"
_ROUTES = "it routes tokens to experts"
_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def expert_weights(module: torch.nn.Module) -> tuple[str, str]:
    """The parameters of transformers' fused experts."""
    return "gate_up_proj" if hasattr(module, "gate_up_proj") else "up_proj", "down_proj"


def select(
    model: torch.nn.Module, skip: Sequence[str], quantize_head: bool, fused: Mapping[torch.nn.Module, str | None]
) -> dict[str, str | None]:
    """For every name of every weight matrix: None if it can be quantized, else the reason. No value is looked at.

    `fused` holds transformers' fused experts, each of which counts as one weight, with any objection to it.
    """
    modules = dict(model.named_modules(remove_duplicate=False))
    names, owners = defaultdict(list), defaultdict(list)
    for name, module in modules.items():
        names[module].append(name)
        for parameter in module.parameters(recurse=False):
            owners[parameter].append(name)
    labels = {module: list(names[module]) for module in names}
    for module in fused:  # "down_proj" means the same whether or not the experts are fused
        labels[module] += [f"{name}.{field}" for name in names[module] for field in expert_weights(module)]
    for pattern in skip:
        if not any(matches(label, pattern) for module in labels for label in labels[module]):
            raise ValueError(
                f"skip must hold names or patterns of the model's modules, got {pattern!r}, which fits none"
            )
    head = set() if quantize_head else _head(model)
    tied = getattr(model, "all_tied_weights_keys", {})  # transformers ties weights only once they are loaded
    tied = tied | {source: target for target, source in tied.items()}
    readers = {
        modules.get(f"{name}.{path}".lstrip(".")): type(parent).__name__
        for name, parent in modules.items()
        for path in weights_read_by(type(parent))  # type: ignore[arg-type]
    }

    routers = {
        part
        for parent in modules.values()
        if "experts" in parent._modules
        for name, child in parent.named_children()
        if name in _ROUTERS
        for part in child.modules()
    }

    def objection(layer: torch.nn.Module) -> str | None:
        if isinstance(layer, PackedModule | Experts):
            return "it is quantized already"
        if any(matches(label, pattern) for label in labels[layer] for pattern in skip):
            return "it matches skip"
        if layer in routers:
            return _ROUTES
        if layer in readers:
            return f"{readers[layer]} reads its weight directly"
        if reason := fused.get(layer):
            return reason
        is_known = type(layer) is torch.nn.Linear or type(layer).__module__.startswith("transformers.")
        if layer not in fused and not (is_known and stand_ins.blocks(layer)):
            return f"its class, {type(layer).__name__}, may compute something other than torch.nn.Linear does"
        if "forward" in vars(layer) or any(getattr(layer, hooks) for hooks in _HOOKS):
            return "it has hooks, which would be lost"
        fields = expert_weights(layer) if layer in fused else ("weight",)
        keys = [f"{name}.{field}" for name in names[layer] for field in fields]
        partners = [name for field in fields for name in owners[getattr(layer, field)] if modules[name] is not layer]
        partners += [tied[key].removesuffix(".weight") for key in keys if key in tied]
        if partners:
            return f"its weight is tied to {partners[0] or 'the model'}"
        return "it is the output head" if layer in head else None

    verdicts: dict[str, str | None] = {}
    for name, module in modules.items():
        is_linear = isinstance(module, torch.nn.Linear | stand_ins.BlockDiagonal) or stand_ins.is_conv1d(module)
        if is_linear or isinstance(module, Experts) or module in fused:
            verdicts[name] = objection(module)
            continue
        if isinstance(module, PackedModule):  # a part of an `Experts`
            continue
        for field, parameter in module.named_parameters(recurse=False):
            if parameter.ndim >= 2:
                is_stack = parameter.ndim == 3 and "expert" in f"{name} {type(module).__name__}".lower()
                kind = "a stack of experts" if is_stack else f"a parameter of {type(module).__name__}"
                key = name if name and field == "weight" else f"{name}.{field}".lstrip(".")
                verdicts[key] = _ROUTES if module in routers else f"it is {kind}, not a torch.nn.Linear"
    return verdicts


def _head(model: Any) -> set[torch.nn.Module]:
    """A transformers model's output layer or, for a task such as classification, all that it adds to its base model."""
    if not hasattr(model, "get_output_embeddings"):
        return set()
    if (head := model.get_output_embeddings()) is not None:
        return {head}
    is_task = hasattr(model, "can_generate") and not model.can_generate()
    return set(model.modules()).difference(model.base_model.modules()) if is_task else set()


def matches(name: str, pattern: str) -> bool:
    """Whole dotted parts must match, so that "layers.1" covers its children but not "layers.10"."""
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")
