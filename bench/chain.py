"""Time Llama-3-8B's projections as a dependent chain, with norms and an activation between them."""

import argparse
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from bench import cases, contenders, jobs, matmul, timing
from bench.cases import CASES
from bench.contenders import CONTENDERS
from qmm.cli import options
from qmm.cli.timing import capture, replay_us

_CONTENDERS = ("cute", "triton", "humming", "humming_pdl", "cublas")
_HIDDEN = 4096
_PROJECTIONS = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))  # qkv, o, gate and up, down
_LAYERS = 4  # 450 MB at four bits
_ALLOWED_ERROR = 2.0**-4  # of sixteen products in a row


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", choices=[name for name, case in CASES.items() if case.act is None], default="int4")
    parser.add_argument("--m", nargs="+", type=options.positive, default=[1, 16])
    jobs.add_arguments(parser)


def _forward(x: torch.Tensor, calls: Sequence[contenders.Call], layers: Sequence[Sequence[Any]]) -> torch.Tensor:
    norm = functools.partial(F.rms_norm, normalized_shape=[_HIDDEN], eps=1e-5)
    for layer in layers:
        qkv, o, gate_up, down = (functools.partial(call, weight=w) for call, w in zip(calls, layer, strict=True))
        attended = o(norm(qkv(norm(x))[:, :_HIDDEN]))  # the norm of q stands in for attention
        gate, up = gate_up(norm(attended)).chunk(2, dim=1)
        x = down(F.silu(gate) * up)
    return x


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    case = CASES[arguments.case]
    quantized = [cases.weight(arguments.case, *shape) for shape in _PROJECTIONS]
    dense = [[cases.dense_weight(arguments.case, *shape) for shape in _PROJECTIONS]] * _LAYERS
    names = [name for name in _CONTENDERS if CONTENDERS[name].available(case, _HIDDEN)]
    cells = [cases.Cell(arguments.case, *shape, m) for shape in _PROJECTIONS for m in arguments.m]
    matmul.compile_first([(name, [cell]) for name in names for cell in cells], arguments.jobs)
    for name in names:
        contender = CONTENDERS[name]
        first = [contender.load(case, q) for q in quantized]
        layers = [[contenders.clone(weight) for weight in first] for _ in range(_LAYERS)]
        for m in arguments.m:
            x = cases.gaussian(m, _HIDDEN, case.dtype)
            calls = [contender.bind(case, m, weight) for weight in first]
            forward: Callable[[], torch.Tensor] = functools.partial(_forward, x, calls, layers)
            graph, y = capture(forward, warm_up=forward)
            y.fill_(torch.nan)
            us = replay_us(graph, burst_ms=20) / _LAYERS
            error = timing.relative_error([y], _forward(x.float(), [F.linear] * 4, dense))
            row = {"contender": name, "m": m, "us_per_block": round(us, 1), "error": error}
            print(row, flush=True)
            yield timing.checked(row, error <= _ALLOWED_ERROR)
