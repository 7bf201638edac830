"""Time CuTe on both sides of every M at which one more token changes its plan, and list the largest steps."""

import argparse
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

import qmm
from bench import cases, contenders, jobs, report, timing
from bench.cases import CASES, Cell
from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, planning_tokens
from qmm.backends.cute.planning import grid, planner, tail
from qmm.cli import options
from qmm.formats import ceil_div
from qmm.startup import compiling, kernels

_SHOWN = 4


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", nargs="+", choices=CASES, default=["int4"])
    parser.add_argument("--shape", nargs="+", type=options.shape, default=cases.SHAPES[:4], metavar="NxK")
    parser.add_argument("--up-to", type=options.positive, default=2048, metavar="M", help="default: %(default)s")
    jobs.add_arguments(parser, compile_only=True)


@functools.lru_cache(maxsize=2)
def _work(cell: Cell) -> object:
    """What sets a launch's time."""
    problem = cases.problem(cell)
    tiling = planner.rank(problem, Config())[0]
    if cut := tail.cut(problem.with_m(planning_tokens(cell.m))):
        return _launch(problem.with_n(cut.start), cut.tiling), _launch(problem.with_n(cell.n - cut.start), cut.tail)
    return _launch(problem, tiling)


def _launch(problem: Problem, tiling: Tiling) -> object:
    kernel = planner.variant(problem, tiling)
    across = ceil_div(problem.weight.n, tiling.tile_n) * tiling.split_k
    blocks = grid.of(problem, kernel, tiling.split_k).token_tiles * across
    return tiling, grid.tile_width(problem, kernel, tiling.split_k), ceil_div(blocks, problem.target.processors)


def edges(case: str, n: int, k: int, most: int) -> list[Cell]:
    pairs = itertools.pairwise(Cell(case, n, k, m) for m in range(1, most + 2))
    return list(dict.fromkeys(cell for pair in pairs if _work(pair[0]) != _work(pair[1]) for cell in pair))


def _groups(arguments: argparse.Namespace) -> list[list[Cell]]:
    return [edges(case, n, k, arguments.up_to) for case in arguments.case for n, k in arguments.shape]


def compile_only(arguments: argparse.Namespace) -> int:
    problems = map(cases.problem, itertools.chain(*_groups(arguments)))
    compiling.compile_all(kernels.distinct(problems), arguments.jobs)
    return 0


def _product(a: contenders.Input, packed: Any) -> Any:
    return qmm.matmul(a, *packed, backend="cute")


def _time(group: list[Cell]) -> Iterator[dict[str, Any]]:
    packed = qmm.pack(cases.weight(group[0].case, group[0].n, group[0].k))
    weights = contenders.cold_copies(packed)
    for cell in group:
        least = timing.floor_us(cases.ideal_bytes(cell), cases.flops(cell), CASES[cell.case].act is not None)
        call = functools.partial(_product, cases.activations(cell))
        us, error = timing.measure(call, weights, cases.expected(cell), least, burst_ms=3)
        row = dataclasses.asdict(cell) | {"contender": "cute", "us": round(us, 2), "error": error}
        yield timing.checked(row, error <= timing.CONTRACT_ERROR)


def summary(rows: list[dict[str, Any]]) -> str:
    lines = []
    for (case, n, k), group in itertools.groupby(rows, lambda row: (row["case"], row["n"], row["k"])):
        us = {row["m"]: row["us"] for row in group if "failed" not in row}
        steps = sorted((m for m in us if m + 1 in us), key=lambda m: us[m] / us[m + 1])
        shown = [f"{us[m + 1] / us[m] - 1:+.0%} after {m} ({us[m]:.1f} to {us[m + 1]:.1f})" for m in steps[:_SHOWN]]
        lines.append([f"`{case}`", f"{n}x{k}", str(len(steps)), ", ".join(shown)])
    return report.markdown(("Case", "NxK", "Steps", "The largest, with M and microseconds"), lines)


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    if arguments.jobs > 1:
        compile_only(arguments)
    for group in filter(None, _groups(arguments)):
        yield from _time(group)
