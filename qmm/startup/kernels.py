"""Finding the kernels that some weights need."""

import dataclasses
from collections.abc import Iterable

import torch

from qmm import backends
from qmm.backends.base import Config, Plan, Problem, Target
from qmm.backends.candidates import token_ranges
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec

Kernel = tuple[Problem, Plan]
MOST_TOKENS = 1 << 20  # more than any one call of a model is expected to have


def problems(
    spec: Spec, tokens: Iterable[int] | None, dtype: torch.dtype, out_dtype: torch.dtype, target: Target
) -> list[Problem]:
    """A problem for each count of `tokens`, or without them, for each range of M."""
    act = resolve_act(spec, None, None)
    return [Problem(spec, m, dtype, out_dtype, target, *act) for m in tokens or token_ranges(MOST_TOKENS)]


def distinct(problems: Iterable[Problem]) -> list[Kernel]:
    """The first problem for each kernel that `matmul` or `grouped_matmul` would run, with its plan."""
    found: dict[object, Kernel] = {}
    for problem in problems:
        plan = backends.choose(problem, backends.requested(None), Config())
        found.setdefault(_identity(problem, plan), (problem, plan))
    return list(found.values())


def _identity(problem: Problem, plan: Plan) -> object:
    # How many ways a sum is split is a run-time value.
    tile = plan.config and dataclasses.replace(plan.config, split_k=min(2, plan.config.split_k or 1))
    weight = problem.spec if plan.backend == "triton" or problem.act else problem.encoding
    return plan.backend, tile, weight, problem.grouped, problem.dtype, problem.out_dtype, problem.target


def require_kernels(kernels: Iterable[Kernel]) -> None:
    for _, plan in kernels:
        if plan.config is None:
            raise ValueError(f"there is no kernel, since the plan is {plan}".replace("\n", "; "))
