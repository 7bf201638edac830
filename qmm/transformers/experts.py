"""transformers' fused experts: which of them a `qmm.nn.Experts` can stand in for, and how."""

import inspect
import itertools
from pathlib import Path
from typing import Any

import torch
from transformers.integrations import moe

from qmm.errors import UnsupportedError
from qmm.nn.experts import Experts
from qmm.nn.gating import ACTIVATIONS, Gating
from qmm.nn.recipe import Recipe
from qmm.nn.selection import EXPERT_WEIGHTS
from qmm.tensors.quantized import Quantized

# transformers' name for each part of an `Experts`.
PARAMETERS = dict(zip(("gate_up", "down"), EXPERT_WEIGHTS, strict=True))


def find(model: torch.nn.Module) -> dict[str, Any]:
    """The modules whose forward transformers may swap for any of its own kernels, which fixes what they compute."""
    return {
        name: module
        for name, module in model.named_modules()
        if getattr(inspect.getattr_static(type(module), "forward"), "__globals__", None) is vars(moe)
    }


def objections(model: torch.nn.Module) -> dict[torch.nn.Module, str | None]:
    return {module: _objection(module) for module in find(model).values()}


def check_replaceable(path: Path, name: str, module: Any) -> None:
    if reason := _objection(module):
        raise UnsupportedError(f"{path}: {name} is quantized, but {reason}; qmm.load reads it")


def partly_quantized(path: Path, name: str, part: str) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: every weight of {name} must be quantized if one is, got {PARAMETERS[part]} missing or in floats "
        "for at least one expert"
    )


def _objection(module: Any) -> str | None:
    """Why an `Experts` would not compute what these fused experts do."""
    if not module.has_gate:
        return "its experts have no gate"
    known = {name + ending for name in PARAMETERS.values() for ending in ("", "_bias")}
    if extra := [name for name, _ in (*module.named_parameters(), *module.named_buffers()) if name not in known]:
        return f"its experts have a tensor, {extra[0]}, that qmm.nn.Experts has no place for"
    return None if _gating(module) else "its experts' activation is not one that qmm.nn.Experts has"


def _gating(module: Any) -> Gating | None:
    """Found by trying the module's own, since each model spells it differently."""
    sizes = torch.logspace(-2, 4, 32, dtype=torch.float32, device="cpu")
    values = torch.cat((sizes, -sizes))
    probe = torch.stack((values.repeat(len(values)), values.repeat_interleave(len(values))), dim=1).view(-1, 8)
    theirs = module._apply_gate(probe.clone())
    limits = [value for name, value in vars(module).items() if "limit" in name and type(value) in (int, float)]
    for options in itertools.product(ACTIVATIONS, (False, True), [None, *(limit for limit in limits if limit > 0)]):
        ours = Gating(*options).apply(probe)
        # Equal formulas differ by a rounding of the gate, which `up` then magnifies.
        slack = 1e-5 * ours.abs() + 1e-6 * probe.abs().amax(1, keepdim=True)
        if theirs.shape == ours.shape and ((theirs - ours).abs() <= slack).all():
            return Gating(*options)
    return None


def as_stack(module: Any, w: torch.Tensor) -> torch.Tensor:
    """One of the module's parameters, seen as [E, N, K]."""
    return w.mT if module.is_transposed else w


def stack_shape(module: Any, part: str) -> torch.Size:
    return as_stack(module, torch.empty(getattr(module, PARAMETERS[part]).shape, device="meta")).shape


def quantized(module: Any, recipe: Recipe) -> Experts:
    stacks = {part: recipe.quantize(as_stack(module, getattr(module, name))) for part, name in PARAMETERS.items()}
    return replacement(module, stacks)


def replacement(module: Any, stacks: dict[str, Quantized]) -> Experts:
    """Takes over the module's biases themselves, as `Linear._replacing` does."""
    layer = Experts(stacks["gate_up"], stacks["down"], **vars(_gating(module)))
    for part, name in PARAMETERS.items():
        projection = getattr(layer, part)
        projection.bias, projection._dtype = getattr(module, f"{name}_bias", None), getattr(module, name).dtype
    return layer.train(module.training)
