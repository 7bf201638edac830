"""Fill the kernel cache for an architecture; no GPU is needed."""

import argparse
import dataclasses
from typing import Any

import torch

from qmm.backends.base import Problem, Target
from qmm.cli import kernels, options
from qmm.formats import FORMATS
from qmm.tensors.packed import Spec, dtype_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--arch", required=True, help="such as sm_90a, sm_80 or gfx942")
    options.add_weight_arguments(parser, None)
    options.add_dtype_argument(parser)
    options.add_kernel_arguments(parser)
    many: dict[str, Any] = {"nargs": "+", "action": "extend"}
    parser.add_argument("--shape", type=options.shape, required=True, metavar="NxK", help="of each weight", **many)
    parser.add_argument("--m", type=options.positive, help="token counts (default: all up to 32768)", **many)
    parser.add_argument("--scale-dtype", choices=options.DTYPES, help="of float scales (default: as quantize chooses)")
    parser.add_argument("--out-dtype", choices=options.DTYPES, help="of the result (default: --dtype)")
    parser.add_argument(
        "--sms", type=options.positive, help="the card's SM count (default: this machine's or the usual card's)"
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
    if arguments.zeros and not kind.has_zeros:
        raise ValueError(f"--zeros is for int4 and int8 only, got it with {kind.name}")
    if arguments.scale_dtype and kind.scale != "float":
        raise ValueError(f"--scale-dtype is for formats with float scales only, got it with {kind.name}")
    out_dtype, problems = options.DTYPES.get(arguments.out_dtype, dtype), []
    for n, k in arguments.shape:
        spec = Spec.usual(
            kind.name, n, k, arguments.group_size, dtype, arguments.act, arguments.sparse, arguments.experts
        )
        scale_dtype = dtype_name(options.DTYPES[arguments.scale_dtype]) if arguments.scale_dtype else spec.scale_dtype
        spec = dataclasses.replace(spec, scale_dtype=scale_dtype, zeros=arguments.zeros)
        problems += kernels.problems(spec, arguments.m, dtype, out_dtype, target)
    return problems


def run(arguments: argparse.Namespace) -> int:
    work = kernels.distinct(_problems(arguments))
    for backend, reason in {name: why for _, plan in work for name, why in plan.passed_over.items()}.items():
        print(f"Not {backend}: {reason}.")
    kernels.compile_all(work, arguments.jobs)
    used = " and ".join(sorted({plan.backend for _, plan in work}))
    print(f"{len(work)} {used} kernel{'s' * (len(work) > 1)} ready for {arguments.arch}.")
    return 0
