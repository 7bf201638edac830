"""Time whole calls with an `act`, quantizing included, beside the same weight with act="none"."""

import argparse
import dataclasses
import functools
import itertools
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch

import qmm
from bench import cases, contenders, jobs, report, timing
from qmm.backends import numerics
from qmm.backends.base import Target
from qmm.startup import compiling, kernels
from qmm.tensors.packed import Spec

_PAIRS = ("fp8:fp8", "int4:fp8", "nvfp4:nvfp4", "mxfp4:mxfp8")
_SHAPES = ((4096, 4096), (28672, 4096), (4096, 14336))  # Those of Llama-3-8B.
_TOKENS = (1, 16, 256, 4096)
_TURNS = 2
_FAST_ERROR = 2.0**-3  # "fast" may skip the rounding of activations that the expected result has.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_arguments(parser, compile_only=True)
    parser.add_argument("--pairs", nargs="+", default=_PAIRS, metavar="FORMAT:ACT", help="default: %(default)s")
    parser.add_argument("--m", nargs="+", type=int, default=_TOKENS, help="default: %(default)s")


def compile_only(arguments: argparse.Namespace) -> int:
    problems, dtype = [], torch.bfloat16
    for pair, (n, k) in itertools.product(arguments.pairs, _SHAPES):
        format, act = pair.split(":")
        spec = Spec.usual(format, n, k, None, dtype, act)
        own = kernels.problems(spec, arguments.m, dtype, dtype, Target.named("sm_90"))
        problems += own + [dataclasses.replace(problem, act=None, act_group=None, fast=False) for problem in own]
    compiling.compile_all(kernels.distinct(problems), arguments.jobs)
    return 0


def _product(a: torch.Tensor, act: str, weight: Any) -> torch.Tensor:
    return qmm.matmul(a, *weight, act=act, backend="cute")


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The calls with and without `act` take turns, and each keeps its best time."""
    for pair, (n, k) in itertools.product(arguments.pairs, _SHAPES):
        format, act = pair.split(":")
        q = qmm.quantize(cases.gaussian(n, k, torch.bfloat16) * 0.02, format, method="absmax", act=act)
        packed, dense = qmm.pack(q), qmm.dequantize(q)
        copies = contenders.cold_copies(packed)
        for m in arguments.m:
            a = cases.gaussian(m, k, torch.bfloat16, seed=1)
            inputs = {"none": a.float(), act: qmm.dequantize(qmm.reference.quantize_activations(a, act))}
            trials = [(name, x @ dense.T) for name, x in inputs.items()]
            least, timings = timing.floor_us(contenders.nbytes(packed), 2 * m * n * k, False), defaultdict(list)
            for name, expected in trials * _TURNS:
                timings[name].append(timing.measure(functools.partial(_product, a, name), copies, expected, least))
            for name, own in timings.items():
                allowed = _FAST_ERROR if name == act and numerics.is_fast(None) else timing.CONTRACT_ERROR
                row = {"contender": "cute", "format": format, "act": name, "n": n, "k": k, "m": m}
                yield timing.checked(row | {"us": round(min(own).us, 2)}, all(x.error <= allowed for x in own))


def summary(rows: list[dict[str, Any]]) -> str:
    """Each row with an `act` follows the one without."""
    table = defaultdict(list)
    for plain, row in zip(rows[::2], rows[1::2], strict=True):
        shown = ("wrong" if "failed" in x else f"{x['us']:.1f}" for x in (row, plain))
        table[f"{row['format']} x {row['act']}, {row['n']}x{row['k']}"].append(" / ".join(shown))
    tokens = dict.fromkeys(str(row["m"]) for row in rows)
    return report.markdown(("µs with the act / without", *tokens), [[x, *table[x]] for x in table])
