"""Checking a product's tensors against its weight, and describing the product to the backends."""

import dataclasses
import math
from typing import Any

import torch

from qmm import epilogue
from qmm.backends import numerics
from qmm.backends.base import GemmArgs, Input, Problem, Target
from qmm.errors import FLOAT_DTYPES, UnsupportedError, check_tensor
from qmm.formats import FORMATS, activation_group, check_act
from qmm.tensors.activations import Activations
from qmm.tensors.packed import Spec
from qmm.tensors.routing import check_rows


def check_operands(
    a: Input,
    spec: Spec,
    device: torch.device,
    bias: torch.Tensor | None,
    ends: torch.Tensor | None,
    routed: bool = False,
) -> None:
    if not isinstance(a, Activations):
        check_tensor("a", a, FLOAT_DTYPES)
    if a.device != device:
        raise ValueError(f"a must be on {device} like the weight, got {a.device}")
    if len(a.shape) == 0 or a.shape[-1] != spec.k:
        raise ValueError(
            f"a must have shape [..., {spec.k}] to match a weight of {list(spec.shape)}, got {list(a.shape)}"
        )
    if not routed:
        check_rows(a.shape, spec.shape, ends, device)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, shape=spec.shape[:-1], device=device)


def check_fusion(args: GemmArgs, n: int) -> int:
    """Check the epilogue and the residual against a weight of `n` rows, and give the result's width."""
    width = epilogue.width(args.epilogue or epilogue.PLAIN, n)
    if args.residual is not None:
        check_out(args.residual, args.a, width, "residual")
    return width


def check_out(out: torch.Tensor, a: Input, n: int, name: str = "out") -> None:
    check_tensor(name, out, FLOAT_DTYPES, shape=(*a.shape[:-1], n), device=a.device)


def check_given_act(act: str | None, format: str) -> None:
    if act not in (None, format):
        raise ValueError(f"act must be None or {format!r}, the format that a is in already, got {act!r}")


def resolve_act(spec: Spec, act: str | None, given: tuple[str, int | None] | None) -> tuple[str | None, int | None]:
    """The format and group size that activations reach the kernel in; `given` is theirs if they come quantized."""
    check_act(act)
    if given is not None:
        check_given_act(act, given[0])
    act = act or spec.act
    if given is None and (act is None or act == "none"):
        return None, None
    name, group = given or (str(act), activation_group(str(act), spec.group_size, spec.format if spec.sparse else None))
    if FORMATS[name].scale != "float" and not spec.sparse:  # a doubled group is split, which is exact
        group = FORMATS[name].resolve_activation_group(None)
    if group is not None and spec.group_index is not None:
        raise UnsupportedError(
            f"a weight with group_index takes activations with one scale a token, got {name} in groups of {group}"
        )
    return name, group


def describe(args: GemmArgs, target: Target) -> Problem:
    a, spec, residual = args.a, args.b_packed._spec, args.residual
    act = resolve_act(spec, args.act, (a.format, a.group_size) if isinstance(a, Activations) else None)
    fusion = (
        args.epilogue or epilogue.PLAIN,
        None if residual is None else residual.dtype,
        args.slots and args.slots.routing,
    )
    fields: Any = (spec, max(math.prod(a.shape[:-1]), 1), a.dtype, args.out_dtype, target, *act, *fusion)
    problem = dataclasses.replace(Problem(*fields), quantized_already=isinstance(a, Activations))
    return numerics.applied(problem, args.precision, args.batch_invariant)
