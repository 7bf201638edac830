"""Run the kernels that this GPU would use against the reference, and print a report to paste into a bug."""

import argparse
import itertools

import torch
from tqdm import tqdm

from qmm import backends
from qmm.backends import self_check
from qmm.backends.base import Problem, Target
from qmm.cli import options
from qmm.formats import BLOCK, FORMATS, SPARSE_FORMATS, GroupSize
from qmm.startup import compiling, kernels
from qmm.tensors.packed import Spec

_SHAPES = ((1024, 8192), (4096, 4096), (28672, 4096), (4096, 14336))
_TOKENS = (1, 8, 16, 32, 64, 128, 256, 512, 1024, 4096)
_WEIGHTS: tuple[tuple[str, GroupSize | None, str | None], ...] = (
    *((format, None, None) for format in FORMATS),
    *((format, None, format) for format in ("int8", "fp8", "nvfp4", "mxfp4", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp8")),
    *((format, None, "mxfp8") for format in ("mxfp4", "mxfp6_e2m3", "mxfp6_e3m2")),
    ("fp8", BLOCK, "fp8"),
    ("int4", None, "fp8"),
    ("int4", None, "int8"),
    ("int4_fp8", None, "fp8"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--format", nargs="+", choices=FORMATS, help="of weights (default: all)")
    parser.add_argument(
        "--shape", nargs="+", type=options.shape, default=_SHAPES, metavar="NxK", help="to plan for (default: typical)"
    )
    parser.add_argument("--m", nargs="+", type=options.positive, default=_TOKENS, help="the same, for token counts")
    options.add_kernel_arguments(parser)
    options.add_dtype_argument(parser)


def _problems(arguments: argparse.Namespace, target: Target) -> list[Problem]:
    dtype = options.DTYPES[arguments.dtype]
    formats = arguments.format or (SPARSE_FORMATS if arguments.sparse else FORMATS)
    specs = (
        Spec.usual(format, n, k, group_size, dtype, act, arguments.sparse, arguments.experts)
        for (format, group_size, act), (n, k) in itertools.product(_WEIGHTS, arguments.shape)
        if format in formats
    )
    return [problem for spec in specs for problem in kernels.problems(spec, arguments.m, dtype, dtype, target)]


def run(arguments: argparse.Namespace) -> int:
    device = options.current_gpu()
    target, name_of = Target.of(device), options.weight_name
    print(f"{options.machine(device)}; {arguments.dtype}\n", flush=True)
    found = kernels.distinct(_problems(arguments, target))
    work = list({(name_of(problem), plan): (problem, plan) for problem, plan in found}.values())
    kernels.require_kernels(work)
    compiling.compile_all(work, arguments.jobs)

    failures, width = 0, max(len(name_of(problem)) for problem, _ in work)
    for name, group in itertools.groupby(tqdm(work, unit="trial", leave=False), lambda kernel: name_of(kernel[0])):
        errors, used = [], set()
        for problem, plan in group:
            try:
                error = self_check.error(backends.get(plan.backend), problem, plan, device)
            except RuntimeError as fault:  # after a fault the GPU's context is lost, so nothing more can be tried
                print(f"FAILED {name}, {plan.backend} {plan.config}: {fault}")
                return 1
            errors.append(error)
            used.add(f"{plan.backend} {plan.kernel}")
            if not error <= self_check.allowed_error(problem):
                failures += 1
                tqdm.write(f"FAILED {name}, {plan.backend} {plan.config}: off by {error:.2g}")
        worst = torch.tensor(errors).max()
        tqdm.write(f"{name:<{width}} {len(errors):>3} kernels, worst error {worst:.1e} ({', '.join(sorted(used))})")
    print(f"\n{len(work) - failures} of {len(work)} kernels are within the contract.")
    return int(failures > 0)
