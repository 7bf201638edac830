"""Each benchmark writes NAME.json, with versions and card, and its report beside it."""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

import torch

from bench import (
    chain,
    decode,
    epilogues,
    experts,
    layer,
    matmul,
    overheads,
    perplexity,
    report,
    results,
    serve,
    steps,
    training,
    whole_calls,
)
from qmm.cli.info import versions

_PACKAGES = ("torch", "triton", "apache-tvm-ffi", "humming-kernels", "gemlite", "vllm")
_VARIABLES = ("QMM_BACKEND", "QMM_PRECISION", "QMM_BATCH_INVARIANT")  # These change what is timed.
_ON_GPU = {
    "matmul": matmul,
    "steps": steps,
    "experts": experts,
    "layer": layer,
    "epilogues": epilogues,
    "whole-calls": whole_calls,
    "training": training,
    "chain": chain,
    "decode": decode,
    "serve": serve,
    "overheads": overheads,
}
_ANYWHERE = {"perplexity": perplexity, "report": results}


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m bench", description=__doc__)
    commands = parser.add_subparsers(dest="command", required=True)
    for name, module in (_ON_GPU | _ANYWHERE).items():
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        if name in _ON_GPU:
            command.add_argument("--out", type=Path, default=Path("bench-results", name), help="default: %(default)s")
        if name in ("matmul", "report"):
            command.add_argument("--recorded", type=Path, metavar="CSV", help="peer,format,M,N,K,us of absent peers")
    arguments = parser.parse_args()
    if arguments.command in _ANYWHERE:
        return int(_ANYWHERE[arguments.command].run(arguments))
    if getattr(arguments, "compile_only", False):
        return int(_ON_GPU[arguments.command].compile_only(arguments))
    if not torch.cuda.is_available():
        parser.error("this benchmark needs a GPU")

    path = arguments.out.with_suffix(".json")
    path.parent.mkdir(parents=True, exist_ok=True)
    header = {
        "command": shlex.join(sys.argv[1:]),
        "environment": {name: os.environ[name] for name in _VARIABLES if name in os.environ},
        "card": torch.cuda.get_device_name(),
        "versions": versions(_PACKAGES),
    }
    rows = []
    try:
        for row in _ON_GPU[arguments.command].run(arguments):
            rows.append(row)
    finally:  # an interrupted run keeps what it has measured
        lines = ",\n".join(json.dumps(row, separators=(",", ":")) for row in rows)
        path.write_text(f'{json.dumps(header)[:-1]}, "rows": [\n{lines}\n]}}\n')
    results.write(path, getattr(arguments, "recorded", None))
    failed = [row["contender"] for row in rows if "failed" in row]
    # Among single products, a peer may refuse a cell.
    return int(any(arguments.command != "matmul" or name in report.OURS for name in failed))


if __name__ == "__main__":
    sys.exit(main())
