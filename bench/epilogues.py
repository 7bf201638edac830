"""Time an int4 product with a gate, and one with a residual, beside the same product with neither."""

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
from qmm import epilogue
from qmm.startup import compiling, kernels

_SWIGLU = qmm.Epilogue("silu", gated=True)
_USES = (("gated", 28672, 4096), ("residual", 4096, 14336), ("residual", 4096, 4096))  # Those of Llama-3-8B.
_TURNS = 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    jobs.add_arguments(parser, compile_only=True)


def compile_only(arguments: argparse.Namespace) -> int:
    problems = []
    for (use, n, k), m in itertools.product(_USES, cases.TOKENS):
        plain = cases.problem(cases.Cell("int4", n, k, m))
        fusion: dict[str, Any] = {"epilogue": _SWIGLU} if use == "gated" else {"residual_dtype": plain.dtype}
        problems += [plain, dataclasses.replace(plain, **fusion)]
    compiling.compile_all(kernels.distinct(problems), arguments.jobs)
    return 0


def _product(a: contenders.Input, options: dict[str, Any], weight: Any) -> torch.Tensor:
    return qmm.matmul(a, *weight, backend="cute", **options)


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    """The plain product and the fused one take turns, and each keeps its best time."""
    for use, n, k in _USES:
        packed = qmm.pack(cases.weight("int4", n, k))
        copies = contenders.cold_copies(packed)
        for m in cases.TOKENS:
            cell = cases.Cell("int4", n, k, m)
            a, sums, residual = cases.activations(cell), cases.expected(cell), cases.gaussian(m, n, torch.bfloat16)
            fused = ({"epilogue": _SWIGLU}, epilogue.apply(_SWIGLU, sums, None))
            trials = {"plain": ({}, sums), use: fused if use == "gated" else ({"residual": residual}, sums + residual)}
            least, timings = timing.floor_us(cases.ideal_bytes(cell), cases.flops(cell), False), defaultdict(list)
            for name, (options, expected) in [*trials.items()] * _TURNS:
                timings[name].append(timing.measure(functools.partial(_product, a, options), copies, expected, least))
            for name, own in timings.items():
                row = {"contender": "cute", "use": name, "n": n, "k": k, "m": m, "us": round(min(own).us, 2)}
                yield timing.checked(row, all(x.error <= timing.CONTRACT_ERROR for x in own))


def summary(rows: list[dict[str, Any]]) -> str:
    us = {(row["use"], row["n"], row["k"], row["m"]): row["us"] for row in rows if "failed" not in row}
    lines = []
    for use, n, k in _USES:
        pairs = [(us.get((use, n, k, m)), us.get(("plain", n, k, m))) for m in cases.TOKENS]
        ratios = [f"{fused / plain:.3f}" if fused and plain else "" for fused, plain in pairs]
        lines.append([f"{use}, {n}x{k}", *ratios])
    return report.markdown(("Time over the plain product's", *map(str, cases.TOKENS)), lines)
