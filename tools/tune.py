"""Time every tiling that a backend's planner considers, and show what its choice gives away."""

import argparse
import dataclasses
import functools
import multiprocessing
import statistics
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from tqdm import tqdm

import qmm
from bench import cases, contenders, matmul, timing
from bench.cases import Cell
from qmm import backends
from qmm.backends.base import Config, Plan
from qmm.backends.candidates import Tiling
from qmm.backends.cute import planner as cute_planner
from qmm.backends.triton import planner as triton_planner
from qmm.cli import options
from qmm.cli.timing import copies_needed

_PLANNERS = {"cute": cute_planner, "triton": triton_planner}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    matmul.add_cell_arguments(parser)
    parser.add_argument("--backend", choices=_PLANNERS, default="cute")
    parser.add_argument("--kernel", help="consider this one alone")
    parser.add_argument("--top", type=options.positive, default=12, help="how many of the best-rated tilings to time")
    parser.add_argument("--compile-only", action="store_true", help="fill the kernel cache for an H100, with no GPU")


def _tilings(cell: Cell, arguments: argparse.Namespace) -> list[Tiling]:
    ranked: list[Tiling] = _PLANNERS[arguments.backend].rank(cases.problem(cell), Config(kernel=arguments.kernel))
    return ranked[: arguments.top]


def _compile(backend: str, cell: Cell, tiling: Tiling) -> None:
    backends.get(backend).precompile(cases.problem(cell), Plan(backend, tiling.kernel, tiling.config))


def compile_only(arguments: argparse.Namespace) -> int:
    work = {
        (cell.case, dataclasses.replace(tiling, split_k=min(tiling.split_k, 2))): (arguments.backend, cell, tiling)
        for cell in matmul.cells(arguments)
        for tiling in _tilings(cell, arguments)
    }
    with ProcessPoolExecutor(arguments.jobs, multiprocessing.get_context("spawn")) as pool:
        list(tqdm(pool.map(_compile, *zip(*work.values(), strict=True)), "compiling", len(work), disable=None))
    return 0


@functools.lru_cache(maxsize=1)
def _weights(case: str, n: int, k: int) -> list[Any]:
    packed = qmm.pack(cases.weight(case, n, k))
    return [contenders.clone(packed) for _ in range(copies_needed(contenders.nbytes(packed)))]


def _product(a: contenders.Input, backend: str, config: Config, packed: Any) -> Any:
    return qmm.matmul(a, *packed, backend=backend, config=config)


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if arguments.jobs > 1:
        compile_only(arguments)
    regrets = []
    for cell in matmul.cells(arguments):
        weights, a, times = _weights(cell.case, cell.n, cell.k), cases.activations(cell), []
        expected, least = (
            cases.expected(cell),
            timing.floor_us(cases.ideal_bytes(cell), cases.flops(cell), False),
        )
        for tiling in _tilings(cell, arguments):
            call = functools.partial(_product, a, arguments.backend, tiling.config)
            us, error = timing.measure(call, weights, expected, least, burst_ms=2)
            row = dataclasses.asdict(cell) | {
                "contender": arguments.backend,
                "tiling": dataclasses.asdict(tiling),
                "us": us,
            }
            yield row if error <= timing.CONTRACT_ERROR else row | {"failed": "wrong result"}
            times.append((us, tiling.config))
        best = min(times, key=lambda timed: timed[0])
        regrets.append(times[0][0] / best[0])
        if regrets[-1] > 1.03:
            print(f"{cell}: planned {times[0][0]:.1f} us, best {best[0]:.1f} us with {best[1]}")
    print(f"planned over best: {statistics.geometric_mean(regrets):.3f} on average, {max(regrets):.3f} at worst")
