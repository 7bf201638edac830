"""Time the first compile of each CuTe kernel that the planner picks, in a new process. Needs no GPU."""

import argparse
import dataclasses
import itertools
import multiprocessing
import os
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor

from bench import cases
from bench.report import markdown
from qmm import backends
from qmm.backends import cute
from qmm.backends.base import Config, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", nargs="+", choices=cases.CASES, default=["int4"])
    parser.add_argument("--shape", nargs="+", type=options.shape, default=cases.SHAPES, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=options.positive, default=cases.TOKENS)
    parser.add_argument("--arch", choices=cute.ARCHES, default="sm_90", help="default: %(default)s")


def kernels(case: str, arguments: argparse.Namespace) -> list[tuple[Problem, Plan]]:
    found = {}
    for m, (n, k) in itertools.product(arguments.m, arguments.shape):
        problem = dataclasses.replace(cases.problem(cases.Cell(case, n, k, m)), target=Target.named(arguments.arch))
        plan = backends.choose(problem, "cute", Config())
        found[cute.kernel_of(problem, plan)] = problem, plan
    return list(found.values())


def _seconds(problem: Problem, plan: Plan) -> float:
    """From importing the DSL to the finished entry."""
    with tempfile.TemporaryDirectory() as empty:
        os.environ["QMM_CACHE_DIR"] = empty
        start = time.perf_counter()
        cute.precompile(problem, plan)
        return time.perf_counter() - start


def run(arguments: argparse.Namespace) -> int:
    lines = []
    for case in arguments.case:
        for problem, plan in kernels(case, arguments):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                seconds = fresh.submit(_seconds, problem, plan).result()
            tiling = Tiling.of(plan.config)
            tile = f"{tiling.tile_m}x{tiling.tile_n}{', split' * (tiling.split_k > 1)}"
            lines.append([f"`{case}`", f"`{plan.kernel}`", tile, f"{seconds:.1f}"])
    print(markdown(("Case", "Kernel", "Tile", "Seconds"), lines))
    return 0
