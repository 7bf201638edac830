"""Finding the kernels that some weights need."""

import dataclasses
from collections.abc import Iterable

import torch

from qmm import backends
from qmm.backends import numerics
from qmm.backends.base import Config, Plan, Problem, Routing, Target
from qmm.backends.candidates import planning_tokens, token_ranges
from qmm.epilogue import PLAIN, Epilogue
from qmm.ops import layer
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec

Kernel = tuple[Problem, Plan]
MOST_TOKENS = 1 << 20  # more than any one call of a model is expected to have


def problems(
    spec: Spec,
    tokens: Iterable[int] | None,
    dtype: torch.dtype,
    out_dtype: torch.dtype,
    target: Target,
    epilogue: Epilogue = PLAIN,
) -> list[Problem]:
    """A problem for each count of `tokens`, or without them, for each range of M."""
    act = resolve_act(spec, None, None)
    problem = numerics.applied(Problem(spec, 1, dtype, out_dtype, target, *act, epilogue))
    return [problem.with_m(m) for m in tokens or token_ranges(MOST_TOKENS)]


def layer_problems(
    first: Spec,
    second: Spec,
    epilogue: Epilogue,
    top_k: int | None,
    dtype: torch.dtype,
    target: Target,
    most_tokens: int = MOST_TOKENS,
) -> list[Problem]:
    """Those of an expert layer's two products, for any `top_k` if it is None."""
    experts, ranges = first.shape[0], dict[tuple[tuple[Routing, Routing], int], None]()
    for choices in [top_k] if top_k else range(1, min(experts, layer.MOST_UNSORTED_CHOICES) + 1):
        for tokens in range(1, most_tokens + 1):
            if layer.is_worth_sorting(first, tokens, choices):
                break
            ranges[layer.routings(False, choices), planning_tokens(tokens * choices)] = None
    fewest = 1 if first.sparse or (top_k or experts) > layer.MOST_UNSORTED_CHOICES else experts // 4 + 1
    # A pass holds whole tokens, so it can have a few slots more.
    most = min(most_tokens * (top_k or experts), layer.most_slots(second, dtype) + (top_k or experts))
    ranges |= {(layer.routings(True, 0), m): None for m in token_ranges(most) if m >= fewest}
    return [
        numerics.applied(Problem(spec, m, dtype, dtype, target, *resolve_act(spec, None, None), own, None, routing))
        for routings, m in ranges
        for spec, own, routing in zip((first, second), (epilogue, PLAIN), routings, strict=True)
    ]


def distinct(problems: Iterable[Problem]) -> list[Kernel]:
    """The first problem for each kernel that `matmul` or `grouped_matmul` would run, with its plan."""
    found: dict[object, Kernel] = {}
    for problem in problems:
        plan = backends.choose(problem, backends.requested(None), Config())
        planned = numerics.as_planned(problem, plan)
        for config in (plan.config, plan._tail[1]) if plan._tail else (plan.config,):
            found.setdefault(_identity(planned, plan, config), (planned, plan))
    return list(dict.fromkeys(found.values()))


def _identity(problem: Problem, plan: Plan, config: Config | None) -> object:
    # How many ways a sum is split is a run-time value.
    tile = config and dataclasses.replace(config, split_k=min(2, config.split_k or 1))
    weight = problem.spec if plan.backend == "triton" or problem.act else problem.encoding
    fusion = (problem.epilogue, problem.residual_dtype, problem.routing and (problem.routing.gathers, problem.by_slot))
    return (
        plan.backend,
        tile,
        weight,
        problem.grouped,
        problem.dtype,
        problem.out_dtype,
        problem.target,
        problem.act,
        problem.invariant,
        fusion,
    )


def require_kernels(kernels: Iterable[Kernel]) -> None:
    for _, plan in kernels:
        if plan.config is None:
            raise ValueError(f"there is no kernel, since the plan is {plan}".replace("\n", "; "))
