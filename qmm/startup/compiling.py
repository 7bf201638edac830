"""Compiling kernels on every core.

The compilers are forked from a new interpreter. The caller may be a daemon process, as a server's workers are, or a
script with no `__main__` guard, and `multiprocessing` can start children from neither.
"""

import importlib
import multiprocessing
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from multiprocessing.connection import Connection

from tqdm import tqdm

from qmm import backends
from qmm.backends.base import Plan, Problem
from qmm.backends.cute.runtime import cache
from qmm.errors import UnsupportedError
from qmm.startup.kernels import Kernel

_COMPILERS = {"cute": "qmm.backends.cute.common.entry", "triton": "triton"}


def compile_all(kernels: Sequence[Kernel], jobs: int | None = None) -> None:
    """Fill the disk caches with those of `kernels` that they lack, `jobs` at a time, by default one for each core."""
    if missing := _missing(kernels):
        # A model's ranks need the same kernels. The first to arrive compiles them, and the others then find them.
        with cache.lock():
            if missing := _missing(missing):
                _compile_elsewhere(missing, jobs or len(os.sched_getaffinity(0)))


def _missing(kernels: Sequence[Kernel]) -> list[Kernel]:
    return [kernel for kernel in kernels if not _is_compiled(*kernel)]


def _compile_elsewhere(kernels: list[Kernel], jobs: int) -> None:
    ours, theirs = multiprocessing.Pipe()
    command = [sys.executable, "-P", "-c", f"import {__name__}; {__name__}._serve({theirs.fileno()})"]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""}
    with subprocess.Popen(command, env=environment, pass_fds=[theirs.fileno()]) as process, ours:
        theirs.close()
        refusals = []
        try:
            ours.send((kernels, jobs))
            for _ in tqdm(kernels, "qmm: compiling", unit="kernel"):
                if isinstance(error := ours.recv(), UnsupportedError):  # The other kernels may still be of use.
                    refusals.append(error)
                elif error is not None:
                    raise error
        except (EOFError, ConnectionError) as error:
            raise OSError(f"the process that compiles qmm's kernels ended with status {process.wait()}") from error
    if refusals:
        raise refusals[0]


def _serve(descriptor: int) -> None:
    """The new interpreter's part. It answers None for each kernel, or the error that stops it."""
    with Connection(descriptor) as caller:
        kernels, jobs = caller.recv()
        for backend in {plan.backend for problem, plan in kernels if not _is_compiled(problem, plan)}:
            importlib.import_module(_COMPILERS[backend])  # which takes seconds, and the forks share
        # Large tiles take longest, so they go first.
        kernels.sort(key=lambda kernel: -kernel[1].config.tile_m * kernel[1].config.tile_n)
        pool = ProcessPoolExecutor(min(jobs, len(kernels)), multiprocessing.get_context("fork"))
        try:
            for future in as_completed([pool.submit(_compile, *kernel) for kernel in kernels]):
                caller.send(error := future.exception())
                if error is not None and not isinstance(error, UnsupportedError):
                    break
        finally:
            pool.shutdown(cancel_futures=True)


def _is_compiled(problem: Problem, plan: Plan) -> bool:
    return backends.get(plan.backend).is_compiled(problem, plan)


def _compile(problem: Problem, plan: Plan) -> None:
    backends.get(plan.backend).precompile(problem, plan)
