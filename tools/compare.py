"""Compare each sampled kernel's SASS between two commits. If none differs, a change needs no GPU to prove it."""

import argparse
import dataclasses
import difflib
import hashlib
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import triton

from qmm.backends import disk
from qmm.backends.base import Problem
from qmm.backends.cute.runtime import toolchain
from qmm.epilogue import PLAIN
from qmm.layouts.packing import describe
from qmm.tensors.packed import dtype_name
from tests.stress.kernels import KERNELS
from tools import sass, trees


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("old", help="a commit")
    parser.add_argument("new", nargs="?", help="another (default: the working tree)")
    parser.add_argument("--kernels", default="", metavar="REGEX", help="only those whose names match")
    parser.add_argument("--diff", action="store_true", help="print the instructions that differ")


def _later_fields(problem: Problem) -> dict[str, Any]:
    """The fields of a problem that release 0.1 lacks, where they are set."""
    fields = {
        "epilogue": problem.epilogue != PLAIN and dataclasses.asdict(problem.epilogue),
        "residual_dtype": problem.residual_dtype and dtype_name(problem.residual_dtype),
        "routing": problem.routing and dataclasses.asdict(problem.routing),
        "fast": problem.fast,
        "quantized_already": problem.quantized_already,
    }
    return {name: value for name, value in fields.items() if value}


def _sample(pattern: str) -> dict[str, dict[str, Any]]:
    """The stress run's kernels, and its `mma.sync` ones once more for Ampere, in the form of `compile_sample`."""
    ampere = [x for x in KERNELS if x.config.kernel in ("mma", "multistage") and x.arch == "sm_90"][::3]
    described = {}
    for kernel in (*KERNELS, *(dataclasses.replace(x, arch="sm_80") for x in ampere)):
        spec = describe(kernel.kind.random(8, 4096, device="cpu"))
        problems = kernel.problems(dataclasses.replace(spec, experts=2 if kernel.grouped else None), 1)
        described[str(kernel)] = {
            "backend": kernel.backend,
            "arch": kernel.arch,
            "spec": problems[0].spec.key,
            "dtypes": [dtype_name(kernel.dtype), dtype_name(kernel.out_dtype)],
            "act": [problems[0].act, problems[0].act_group],
            "products": [_later_fields(problem) for problem in problems],
            "config": dataclasses.asdict(kernel.config),
        }
    return {name: kernel for name, kernel in described.items() if re.search(pattern, name)}


def _listing(folder: Path) -> str:
    """The SASS of all that one plan compiled to."""
    binaries = (path.read_bytes() for pattern in ("*.so", "*/*.cubin") for path in folder.glob(pattern))
    return "\n".join(sorted(("\n".join(map(str, sass.disassemble(binary))) for binary in binaries), key=len))


def _listings(commit: str | None, sample: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Each kernel's SASS. It is kept in the kernel cache, under a digest of the package and the compilers."""
    with tempfile.TemporaryDirectory() as temporary:
        tree = trees.copy(Path(temporary, "tree"), commit)
        sources = hashlib.sha256(b"".join(path.read_bytes() for path in sorted(tree.glob("qmm/**/*.py")))).hexdigest()
        version = f"{sources} {toolchain.dsl_version()} {toolchain.dsl_build()} {triton.__version__}"
        keys = {name: hashlib.sha256(f"{version} {kernel}".encode()).hexdigest() for name, kernel in sample.items()}
        (kept := disk.directory() / "sass").mkdir(parents=True, exist_ok=True)
        missing = {key: sample[name] for name, key in keys.items() if not (kept / key).exists()}
        print(f"Compiling {len(missing)} kernels of {commit or 'the working tree'}.", file=sys.stderr)
        subprocess.run(
            [sys.executable, "-P", Path(__file__).with_name("compile_sample.py")],
            input=json.dumps([kernel | {"folder": f"{temporary}/{key}"} for key, kernel in missing.items()]).encode(),
            env=os.environ | {"PYTHONPATH": str(tree), "TRITON_INTERPRET": "0"},
            check=True,
        )
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(lambda key: (kept / key).write_text(_listing(Path(temporary, key))), missing))
    return {name: (kept / key).read_text() for name, key in keys.items()}


def run(arguments: argparse.Namespace) -> int:
    if not (sample := _sample(arguments.kernels)):
        raise SystemExit(f"--kernels must match a kernel of `python -m tests.stress --list`, got {arguments.kernels!r}")
    old, new = (_listings(commit, sample) for commit in (arguments.old, arguments.new))
    changed = [name for name in sample if old[name] != new[name]]
    for name in changed:
        before, after = old[name].splitlines(), new[name].splitlines()
        print(f"{len(before):>6} to {len(after):>6} instructions: {name}")
        if arguments.diff:
            print("\n".join(difflib.unified_diff(before, after, n=1, lineterm="")))
    print(f"{len(sample) - len(changed)} of {len(sample)} kernels have the same SASS.")
    return int(bool(changed))
