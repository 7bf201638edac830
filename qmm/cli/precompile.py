"""Fill the kernel cache for an architecture; no GPU is needed."""

import argparse
import dataclasses
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor, as_completed
from typing import Any

import torch
from tqdm import tqdm

from qmm import backends
from qmm.backends.base import Config, Plan, Problem, Target
from qmm.backends.candidates import planning_tokens
from qmm.cli import options
from qmm.dispatch import resolve_act
from qmm.formats import FORMATS
from qmm.tensors.packed import Spec, dtype_name

_MOST_TOKENS = 32768


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, help="such as sm_90a, sm_80 or gfx942")
    options.add_weight_arguments(parser, None)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--shape", type=options.shape, required=True, metavar="NxK", help="of each weight", **many)
    parser.add_argument("--m", type=options.positive, help="token counts (default: all up to 32768)", **many)
    parser.add_argument("--scale-dtype", choices=options.DTYPES, help="of float scales (default: as quantize chooses)")
    parser.add_argument("--out-dtype", choices=options.DTYPES, help="of the result (default: --dtype)")
    parser.add_argument(
        "--sms", type=options.positive, help="the card's SM count (default: this machine's or the usual card's)"
    )
    parser.add_argument(
        "--jobs", type=options.positive, default=os.cpu_count(), help="compilers at once (default: one a core)"
    )


def _target(arguments: argparse.Namespace) -> Target:
    target = Target.named(arguments.arch)
    if not target.is_gpu:
        raise ValueError(f"--arch must be a GPU's, got {arguments.arch!r}")
    if torch.cuda.is_available() and (here := Target.of(torch.device("cuda", 0))).arch == target.arch:
        target = here
    return dataclasses.replace(target, processors=arguments.sms or target.processors)


def _problems(arguments: argparse.Namespace) -> list[Problem]:
    kind, dtype, target = FORMATS[arguments.format], options.DTYPES[arguments.dtype], _target(arguments)
    group = kind.resolve_group_size(arguments.group_size)
    if arguments.zeros and not (kind.element.is_integer and kind.scale == "float"):
        raise ValueError(f"--zeros is for int4 and int8 only, got it with {kind.name}")
    if arguments.scale_dtype and kind.scale != "float":
        raise ValueError(f"--scale-dtype is for formats with float scales only, got it with {kind.name}")
    usual = torch.uint8 if kind.scale != "float" else dtype if isinstance(group, int) else torch.float32
    scale_dtype, out_dtype = (
        options.DTYPES.get(arguments.scale_dtype, usual),
        options.DTYPES.get(arguments.out_dtype, dtype),
    )
    tokens = sorted(set(map(planning_tokens, range(1, _MOST_TOKENS + 1))))
    specs = [Spec(kind.name, n, k, group, dtype_name(scale_dtype), arguments.zeros) for n, k in arguments.shape]
    return [
        Problem(spec, m, dtype, out_dtype, target, *resolve_act(spec, arguments.act, None))
        for spec in specs
        for m in arguments.m or tokens
    ]


def _compile(problem: Problem, plan: Plan) -> None:
    backends.get(plan.backend).precompile(problem, plan)
    if problem.act is not None:
        from qmm.backends.triton import activations

        activations.precompile(problem)


def run(arguments: argparse.Namespace) -> int:
    work: dict[object, tuple[Problem, Plan]] = {}
    for problem in _problems(arguments):
        plan = backends.choose(problem, backends.requested(None), Config())
        if plan.config is None:
            raise ValueError(f"there is nothing to compile, since the plan is {plan}".replace("\n", "; "))
        # How many ways K is split is a run-time value.
        kernel = dataclasses.replace(plan.config, split_k=min(2, plan.config.split_k or 1))
        work.setdefault(
            (plan.backend, kernel, problem.spec if plan.backend == "triton" or problem.act else None), (problem, plan)
        )
    for backend, reason in {name: why for _, plan in work.values() for name, why in plan.passed_over.items()}.items():
        print(f"Not {backend}: {reason}.")
    with ProcessPoolExecutor(min(arguments.jobs, len(work)), multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile, *job) for job in work.values()]
        for future in tqdm(as_completed(futures), total=len(futures), unit="kernel"):
            future.result()
    used = " and ".join(sorted({plan.backend for _, plan in work.values()}))
    print(f"{len(work)} {used} kernel{'s' * (len(work) > 1)} ready for {arguments.arch}.")
    return 0
