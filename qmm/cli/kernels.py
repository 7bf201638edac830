"""Finding the kernels that some weights need, and compiling them in parallel."""

import dataclasses
import multiprocessing
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed

import torch
from tqdm import tqdm

from qmm import backends
from qmm.backends.base import Config, Plan, Problem, Target
from qmm.backends.candidates import planning_tokens
from qmm.dispatch import resolve_act
from qmm.tensors.packed import Spec

Kernel = tuple[Problem, Plan]
_MOST_TOKENS = 32768


def problems(
    spec: Spec, tokens: Sequence[int] | None, dtype: torch.dtype, out_dtype: torch.dtype, target: Target
) -> list[Problem]:
    """With no `tokens`, one for every M at which the plan can change."""
    tokens = tokens or sorted(set(map(planning_tokens, range(1, _MOST_TOKENS + 1))))
    return [Problem(spec, m, dtype, out_dtype, target, *resolve_act(spec, None, None)) for m in tokens]


def distinct(problems: Iterable[Problem]) -> list[Kernel]:
    """A problem for each kernel that `matmul` or `grouped_matmul` would run."""
    found: dict[object, Kernel] = {}
    for problem in problems:
        plan = backends.choose(problem, backends.requested(None), Config())
        if plan.config is None:
            raise ValueError(f"there is no kernel, since the plan is {plan}".replace("\n", "; "))
        # How many ways a sum is split is a run-time value.
        tile = dataclasses.replace(plan.config, split_k=min(2, plan.config.split_k or 1))
        weight = problem.spec if plan.backend == "triton" or problem.act else problem.encoding
        found.setdefault((plan.backend, tile, weight, problem.grouped, problem.dtype), (problem, plan))
    return list(found.values())


def _compile(problem: Problem, plan: Plan) -> None:
    backends.get(plan.backend).precompile(problem, plan)
    if problem.act is not None:
        from qmm.backends.triton import activations

        activations.precompile(problem)


def compile_all(kernels: Sequence[Kernel], jobs: int) -> None:
    with ProcessPoolExecutor(min(jobs, len(kernels)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, *kernel) for kernel in kernels]
        for future in tqdm(as_completed(futures), total=len(futures), unit="kernel"):
            future.result()
