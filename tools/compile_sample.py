"""Compile the kernels that a JSON list on the input describes, each into its own folder.

`compare` runs this file against any commit's package, so it imports only names that every commit has. A product
that a commit cannot describe leaves its folder empty.
"""

import dataclasses
import json
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch

import qmm
from qmm import backends
from qmm.backends import base
from qmm.backends.base import Config, Problem, Target
from qmm.backends.triton import programs
from qmm.tensors.packed import Spec

_READERS: dict[str, Callable[[Any], Any]] = {
    "epilogue": lambda fields: qmm.Epilogue(**fields),
    "residual_dtype": lambda name: getattr(torch, name),
    "routing": lambda fields: base.Routing(**fields),
}


def _compile(kernel: dict[str, Any]) -> None:
    os.environ["QMM_CACHE_DIR"] = os.environ["TRITON_CACHE_DIR"] = kernel["folder"]
    # Or a Triton kernel that two plans share would reach only one folder. Release 0.1 keeps no such table.
    getattr(programs, "_compiled", {}).clear()
    dtype, out_dtype = (getattr(torch, name) for name in kernel["dtypes"])
    problem = Problem(Spec.parse(kernel["spec"]), 64, dtype, out_dtype, Target.named(kernel["arch"]), *kernel["act"])
    backend = backends.get(kernel["backend"])
    for fields in kernel["products"]:
        if all(hasattr(problem, name) for name in fields):
            own = dataclasses.replace(problem, **{name: _READERS.get(name, bool)(x) for name, x in fields.items()})
            backend.precompile(own, backend.plan(own, Config(**kernel["config"])))


if __name__ == "__main__":
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("fork")) as pool:
        list(pool.map(_compile, json.load(sys.stdin)))
