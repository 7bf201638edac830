"""transformers' fused experts: which of them a `qmm.nn.Experts` can stand in for, and how."""

import copy
import inspect
import itertools
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import moe

from qmm.epilogue import ACTIVATIONS
from qmm.errors import UnsupportedError
from qmm.nn.adapters import AdaptableExperts
from qmm.nn.experts import Experts
from qmm.nn.gating import Gating
from qmm.nn.selection import expert_weights
from qmm.nn.stand_ins import PresortedExperts, keep_shell
from qmm.tensors.quantized import Quantized

PARTS = ("gate_up", "down")


def find(model: torch.nn.Module) -> dict[str, Any]:
    """The modules that follow transformers' interface for experts, which fixes what they compute, or Llama 4's."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(inspect.getattr_static(type(module), "forward"), "__globals__", None) is vars(moe)
        or _is_presorted(module)
    }


def _is_presorted(module: Any) -> bool:
    """Whether these are transformers' experts that take no routing, since their rows come sorted by expert."""
    stacks = [getattr(getattr(module, name, None), "ndim", 0) for name in ("gate_up_proj", "down_proj")]
    is_theirs = type(module).__module__.startswith("transformers.")
    return is_theirs and stacks == [3, 3] and len(inspect.signature(type(module).forward).parameters) == 2


def parameters(module: Any) -> dict[str, str]:
    """transformers' name for each part of an `Experts`."""
    return dict(zip(PARTS, expert_weights(module), strict=True))


def has_bias(module: Any) -> bool:
    return getattr(module, "has_bias", False)


def is_transposed(module: Any) -> bool:
    return _is_presorted(module) or module.is_transposed


def is_interleaved(module: Any) -> bool:
    return not getattr(module, "is_concatenated", True)


def objections(model: torch.nn.Module) -> dict[torch.nn.Module, str | None]:
    return {module: _objection(module) for module in find(model).values()}


def check_replaceable(path: Path, name: str, module: Any) -> None:
    if reason := _objection(module):
        raise UnsupportedError(f"{path}: {name} is quantized, but {reason}; qmm.load reads it")


def partly_quantized(path: Path, name: str, parameter: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: every weight of {name} must be quantized if one is, got {parameter} missing or in floats "
        "for at least one expert"
    )


def _objection(module: Any) -> str | None:
    """Why an `Experts` would not compute what these fused experts do."""
    known = {name + ending for name in expert_weights(module) for ending in ("", "_bias")}
    if extra := [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in known]:
        return f"its experts have a tensor, {extra[0]}, that qmm.nn.Experts has no place for"
    return None if gating_of(module) else "its experts' activation is not one that qmm.nn.Experts has"


def gating_of(module: Any) -> Gating | None:
    """Found by trying the module's own, since each model spells it differently."""
    sizes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
    values = torch.cat((sizes, -sizes))
    probe = torch.stack((values.repeat(len(values)), values.repeat_interleave(len(values))), dim=1).view(-1, 8)
    if not (gated := hasattr(module, "gate_up_proj")):
        theirs, choices = module.act_fn(probe.clone()), [(x, False, None) for x in ACTIVATIONS if x != "gpt_oss"]
    else:
        theirs = _presorted_gate(module, probe) if _is_presorted(module) else module._apply_gate(probe.clone())
        limits = [value for name, value in vars(module).items() if "limit" in name and type(value) in (int, float)]
        choices = list(itertools.product(ACTIVATIONS, (False, True), [None, *(x for x in limits if x > 0)]))
    for gating in (Gating(*options, gated) for options in choices):
        ours = gating.apply(probe)
        # Equal formulas differ by a rounding of the gate, which `up` then magnifies.
        slack = 1e-5 * ours.abs() + 1e-6 * probe.abs().amax(1, keepdim=True)
        if theirs.shape == ours.shape and ((theirs - ours).abs() <= slack).all():
            return gating
    return None


def _presorted_gate(module: Any, probe: torch.Tensor) -> torch.Tensor:
    """What the module's `forward` does between its products, seen through one expert whose weights are identities."""
    trial, width = copy.copy(module), probe.shape[1]
    identity = torch.eye(width, dtype=probe.dtype, device=probe.device)[None]
    vars(trial).update(gate_up_proj=identity, down_proj=identity[:, : width // 2], hidden_size=width)
    return trial.forward(probe.clone())[:, : width // 2]  # type: ignore[no-any-return]


def as_stack(module: Any, w: torch.Tensor) -> torch.Tensor:
    """One of the module's parameters, seen as [E, N, K]."""
    return w.mT if is_transposed(module) else w


def stack_shape(module: Any, part: str) -> torch.Size:
    return as_stack(module, torch.empty(getattr(module, parameters(module)[part]).shape, device="meta")).shape


def replacement(module: Any, stacks: dict[str, Quantized]) -> Experts:
    """Takes over the module's biases themselves, as `Linear._replacing` does."""
    options = {name: value for name, value in vars(gating_of(module)).items() if name != "gated"}
    kind = PresortedExperts if _is_presorted(module) else AdaptableExperts
    layer = kind(stacks["gate_up"], stacks["down"], **options)
    layer._parts = {name: part for part, name in parameters(module).items()}
    layer._stacks_are_transposed, layer.is_transposed = is_transposed(module), getattr(module, "is_transposed", False)
    for part, name in parameters(module).items():
        projection = getattr(layer, part)
        projection.bias, projection._dtype = getattr(module, f"{name}_bias", None), getattr(module, name).dtype
    keep_shell(layer, module, PARTS)
    return layer.train(module.training)
