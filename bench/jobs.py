"""Compiling side by side before anything is timed, and the options that govern it."""

import argparse
import multiprocessing
import os
from collections.abc import Callable, Collection
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tqdm import tqdm

from qmm.cli import options


def add_arguments(parser: argparse.ArgumentParser, compile_only: bool = False) -> None:
    parser.add_argument("--jobs", type=options.positive, default=os.cpu_count(), help="processes that compile first")
    if compile_only:
        parser.add_argument("--compile-only", action="store_true", help="fill the CuTe cache for an H100, with no GPU")


def compile_ahead(call: Callable[..., None], work: Collection[tuple[Any, ...]], jobs: int) -> None:
    """Run `call(*arguments)` for all of `work` in new processes. With one job, kernels compile at first use instead."""
    if jobs > 1 and work:
        with ProcessPoolExecutor(min(jobs, len(work)), multiprocessing.get_context("spawn")) as pool:
            list(tqdm(pool.map(call, *zip(*work, strict=True)), "compiling", len(work), disable=None))
