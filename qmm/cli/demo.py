"""Quantize, pack and multiply a layer, and show its size, error and time beside the unquantized one."""

import argparse
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open

import qmm
from qmm.backends import self_check
from qmm.cli import info, options, timing
from qmm.errors import FLOAT_DTYPES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights", type=Path, metavar="FILE.safetensors", help="use each of this file's float matrices"
    )
    options.add_weight_arguments(parser, "int4")
    options.add_dtype_argument(parser)
    parser.add_argument("--m", type=options.positive, default=1, help="tokens (default: 1)")


def _layers(path: Path | None) -> Iterator[tuple[str, torch.Tensor]]:
    if path is None:
        size = 4096 if torch.cuda.is_available() else 1024
        yield "built-in", torch.randn(size, size, generator=torch.Generator().manual_seed(0)).mul_(0.02).bfloat16()
        return
    if not path.is_file():
        raise ValueError(
            f"--weights must be a safetensors file, got {path}, which is {'a folder' if path.is_dir() else 'missing'}"
        )
    try:
        with safe_open(path, "pt") as file:
            for name in sorted(file.keys()):
                shape = file.get_slice(name).get_shape()
                if len(shape) == 2 and all(shape) and (w := file.get_tensor(name)).dtype in FLOAT_DTYPES:
                    yield name, w
    except SafetensorError as error:
        raise ValueError(f"{path} is not a whole safetensors file ({error})") from error


def _microseconds(call: Callable[[Any], torch.Tensor], weight: Any, device: torch.device) -> float:
    if device.type != "cuda":
        return 1e6 * statistics.median(timeit.repeat(lambda: call(weight), number=1, repeat=3))
    copies = timing.cold_copies(weight)
    graph, _ = timing.capture(lambda: [call(copy) for copy in copies], lambda: call(weight))
    return timing.replay_us(graph, burst_ms=20) / len(copies)


def _row_error(y: torch.Tensor, exact: torch.Tensor) -> float:
    return float(((y - exact).norm(dim=-1) / exact.norm(dim=-1).clamp_min(1e-300)).max())


def _try_layer(w: torch.Tensor, arguments: argparse.Namespace) -> tuple[list[str], qmm.Plan, bool]:
    dtype, (n, k) = options.DTYPES[arguments.dtype], w.shape
    q = qmm.quantize(
        w, arguments.format, group_size=arguments.group_size, symmetric=not arguments.zeros, act=arguments.act
    )
    packed, dense = qmm.pack(q), w.to(dtype)
    a = torch.randn(arguments.m, k, generator=torch.Generator().manual_seed(1)).to(w.device, dtype)
    plan, y = qmm.explain(a, *packed), qmm.matmul(a, *packed)
    kernel_error = _row_error(y, qmm.reference.matmul(a, q, act=plan.act, out_dtype=torch.float64))
    allowed = self_check.bound(bool(plan.gives_up), dtype == torch.float16 and q.act in (None, "none"))
    size = sum(half.nbytes for half in packed)
    cells = [
        f"{n}x{k}",
        plan.backend,
        plan.kernel + " (emulated)" * plan.emulated,
        f"{size / 1e6:.2f} MB ({size / dense.nbytes:.0%})",
        f"{_row_error(y, a.double() @ w.double().T):.1e}",
        f"{kernel_error:.1e}",
        f"{_microseconds(lambda weight: qmm.matmul(a, *weight), packed, w.device):.1f} us",
        f"{_microseconds(lambda weight: a @ weight.T, dense, w.device):.1f} us",
    ]
    return cells, plan, kernel_error <= allowed or n < 64  # the bound is for rows of 64 or more


def run(arguments: argparse.Namespace) -> int:
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    rows = [["layer", "NxK", "backend", "kernel", "size", "total error", "kernel error", "time", arguments.dtype]]
    notes: dict[str, str] = {}
    outside: list[str] = []
    for name, w in _layers(arguments.weights):
        try:
            cells, plan, within = _try_layer(w.to(device), arguments)
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from error
        rows.append([name, *cells])
        notes |= plan.passed_over
        outside += [] if within else [name]
    if len(rows) == 1:
        raise ValueError(f"{arguments.weights} holds no bf16, fp16 or fp32 matrix")
    where = torch.cuda.get_device_name(device) if device.type == "cuda" else "the CPU"
    print(f"{arguments.format} weights, M={arguments.m}, on {where}\n\n{options.table(rows)}\n")
    print("Total error is against the unquantized product, kernel error against the quantized one in float64.")
    if fault := info.gpu_fault():
        print(fault)
    for backend, reason in notes.items():
        print(f"Not {backend}: {reason}.")
    if outside:
        print(f"qmm demo: the kernel error is outside the contract for {', '.join(outside)}", file=sys.stderr)
    return 1 if outside else 0
