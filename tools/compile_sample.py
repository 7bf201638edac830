"""Compile the kernels that a JSON list on the input describes, each into its own folder.

`compare` runs this file against any commit's package, so it uses only names that every commit has.
"""

import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

from qmm import backends
from qmm.backends.base import Config, Problem, Target
from qmm.backends.triton import programs
from qmm.tensors.packed import Spec


def _compile(kernel: dict[str, Any]) -> None:
    os.environ["QMM_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = kernel["folder"]
    programs._compiled.clear()  # Or a Triton kernel that two plans share would reach only one folder.
    dtype, out_dtype = (getattr(torch, name) for name in kernel["dtypes"])
    problem = Problem(Spec.parse(kernel["spec"]), 64, dtype, out_dtype, Target.named(kernel["arch"]), *kernel["act"])
    backend = backends.get(kernel["backend"])
    backend.precompile(problem, backend.plan(problem, Config(**kernel["config"])))


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, json.load(sys.stdin)))
