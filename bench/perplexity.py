"""A language model's perplexity through qmm.nn.Linear, format by format, beside bf16. Runs on a CPU too."""

import argparse
import copy
import hashlib
import math
import platform
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import torch

import qmm
from qmm.cli import options
from qmm.cli.calibration import read_windows
from qmm.formats import ACTIVATION_FORMATS, FORMATS, SPARSE_FORMATS

_PAIRS = (
    "int4:fp8",
    "int4_fp8:fp8",
    "int8:int8",
    "fp8:fp8",
    "nvfp4:nvfp4",
    "mxfp4:mxfp4",
    "mxfp4:mxfp8",
    "mxfp8:mxfp8",
)


def _case(text: str) -> str:
    format, _, act = text.partition(":")
    if format not in FORMATS or act not in ("", *ACTIVATION_FORMATS):
        raise argparse.ArgumentTypeError(f"must be FORMAT or FORMAT:ACT, such as int4 or fp8:fp8, got {text!r}")
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    parser.add_argument("--text", type=Path, metavar="FILE", help="default: Python's help on special method names")
    parser.add_argument("--case", nargs="+", type=_case, metavar="FORMAT[:ACT]")
    parser.add_argument("--method", choices=("search", "absmax"), default="search", help="default: search")
    parser.add_argument("--sparse", action="store_true", help="prune to 2:4 by magnitude too")
    parser.add_argument("--zeros", action="store_true", help="with zero points")
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="on 16 windows of 512 tokens of this text")
    parser.add_argument("--window", type=options.positive, default=2048, help="tokens of context (default: 2048)")
    parser.add_argument("--windows", type=options.positive, default=2, help="from the text's start (default: 2)")


@torch.no_grad()
def perplexity(model: Any, windows: torch.Tensor) -> float:
    """The perplexity over every token but each window's first."""
    losses = [model(window[None], labels=window[None], use_cache=False).loss for window in windows]
    return math.exp(torch.stack(losses).mean())


def run(arguments: argparse.Namespace) -> int:
    from transformers import AutoModelForCausalLM, AutoTokenizer

    text = topics["specialnames"] if arguments.text is None else arguments.text.read_text(encoding="utf-8")
    source = arguments.text or f"help('SPECIALMETHODS') of Python {platform.python_version()}"
    tokens = AutoTokenizer.from_pretrained(arguments.model)(text, verbose=False).input_ids
    count = arguments.windows * arguments.window
    if len(tokens) < count or arguments.window < 2:
        raise SystemExit(f"--windows of --window (2 or more) must fit the text's {len(tokens)} tokens, got {count}")
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    windows = torch.tensor(tokens[:count], device=device).view(arguments.windows, -1)
    dense: Any = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16)
    baseline = perplexity(dense.to(device), windows)
    print(f"{arguments.model} on {device}: {arguments.windows} windows of {arguments.window} tokens of {source}")
    print(f"(SHA-256 {hashlib.sha256(text.encode()).hexdigest()[:12]})\n")
    print("| Weights | `act` | Perplexity | Against bf16 |\n|---|---|---|---|")
    print(f"| bf16 | | {baseline:.2f} | |", flush=True)
    calibration = arguments.calibration and read_windows(arguments.calibration, arguments.model, 512, 16)
    rule = {"method": arguments.method, "sparse": arguments.sparse, "symmetric": not arguments.zeros}
    formats = ("int4", "int8") if arguments.zeros else SPARSE_FORMATS if arguments.sparse else FORMATS
    for case in arguments.case or [case for case in (*FORMATS, *_PAIRS) if case.partition(":")[0] in formats]:
        format, _, act = case.partition(":")
        model = copy.deepcopy(dense)
        qmm.nn.quantize_model(model, format, act=act or None, calibration=calibration, **rule)
        value = perplexity(model, windows)
        weights = "sparse " * arguments.sparse + f"`{format}`" + " with zero points" * arguments.zeros
        print(f"| {weights} | {f'`{act}` ' * bool(act)}| {value:.2f} | {value / baseline - 1:+.1%} |", flush=True)
    return 0
