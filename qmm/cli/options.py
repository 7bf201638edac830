"""Arguments and output that the commands share."""

import argparse
import importlib
import platform
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from qmm.backends import verified
from qmm.backends.base import Problem, Target
from qmm.cli import info
from qmm.formats import ACTIVATION_FORMATS, BLOCK, FORMATS, GroupSize

DTYPES = {
    "bf16": torch.bfloat16,
    "bfloat16": torch.bfloat16,
    "fp16": torch.float16,
    "float16": torch.float16,
    "fp32": torch.float32,
    "float32": torch.float32,
}
_HALF_NAMES = [name for name, dtype in DTYPES.items() if dtype != torch.float32]


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"must be a positive integer, got {text!r}")
    return int(text)


def shape(text: str) -> tuple[int, int]:
    sizes = text.lower().split("x")
    if len(sizes) != 2 or not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"must be NxK with positive sizes, such as 4096x14336, got {text!r}")
    return int(sizes[0]), int(sizes[1])


def group_size(text: str) -> GroupSize:
    return int(text) if text.isdecimal() else shape(text) if text[:1].isdecimal() else text


def override(text: str) -> tuple[str, dict[str, Any]]:
    pattern, _, change = text.partition("=")
    format, _, group = change.partition(":")
    if not pattern or format not in FORMATS:
        raise argparse.ArgumentTypeError(
            f"must be PATTERN=FORMAT[:GROUP_SIZE], such as down_proj=int8 or layers.0=int4:32, got {text!r}"
        )
    return pattern, {"format": format} | ({"group_size": group_size(group)} if group else {})


def require_transformers() -> None:
    try:
        importlib.import_module("qmm.transformers")
    except ModuleNotFoundError as error:
        raise ValueError(error) from error


def add_output_argument(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")


def add_weight_arguments(parser: argparse.ArgumentParser, default_format: str | None, required: bool = False) -> None:
    parser.add_argument("--format", choices=FORMATS, default=default_format, required=required, help="of the weight")
    parser.add_argument(
        "--group-size", type=group_size, help="a multiple of 16, channel, tensor or 128x128 (default: the format's)"
    )
    parser.add_argument("--zeros", action="store_true", help="weights with zero points")
    parser.add_argument("--act", choices=("none", *ACTIVATION_FORMATS), help="quantize activations to this format")


def add_dtype_argument(parser: argparse.ArgumentParser, default: str | None = "bf16", meaning: str = "bf16") -> None:
    parser.add_argument(
        "--dtype", choices=_HALF_NAMES, default=default, help=f"of the activations (default: {meaning})"
    )


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sparse", action="store_true", help="the kernels for 2:4 sparse weights")
    parser.add_argument(
        "--experts", type=positive, metavar="E", help="the kernels for stacks of E experts; --m then counts routed rows"
    )
    parser.add_argument("--jobs", type=positive, help="compilers at once (default: one a core)")


def current_gpu() -> torch.device:
    if not torch.cuda.is_available():
        raise ValueError(info.gpu_fault() or "it needs a GPU, and torch sees none")
    return torch.device("cuda", torch.cuda.current_device())


def machine(device: torch.device) -> str:
    """The head of a report to paste into an issue."""
    packages, target = ", ".join(f"{name} {version}" for name, version in info.versions().items()), Target.of(device)
    system = f"Python {platform.python_version()} on {platform.platform()}"
    return f"{packages}\n{system}\n{verified.machine(device)}; {target.arch}, {target.processors} SMs"


def weight_name(problem: Problem) -> str:
    spec = problem.spec
    weight = "sparse " * spec.sparse + spec.format + " blocks" * (spec.group_size == BLOCK)
    return weight + " experts" * problem.grouped + f" x {problem.act}" * bool(problem.act)


def table(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(len(cell) for cell in column) for column in zip(*rows, strict=True)]
    return "\n".join(
        "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip() for row in rows
    )
