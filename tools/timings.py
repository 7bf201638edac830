"""The timings that the CuTe planner's prices are fitted to, and the regret of its picks among them."""

import csv
import dataclasses
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

from bench import cases
from bench.experts import LAYERS
from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling
from qmm.backends.cute.planning import planner

FILE = Path(__file__).with_name("timings.csv")
FAST = ":fast"
HELD_OUT_SHAPES = ((4608, 3584), (17920, 5120), (3072, 8192))  # No fit sees these, so they show how one generalises.


class Cell(NamedTuple):
    case: str  # One of `bench.cases`, perhaps followed by ":fast".
    layer: str  # A mixture of experts of `bench.experts`, or nothing.
    only: str  # The one kernel that was considered, or nothing.
    n: int
    k: int
    m: int

    @property
    def problem(self) -> Problem:
        experts = LAYERS[self.layer].experts if self.layer else None
        problem = cases.problem_of(cases.CASES[self.case.removesuffix(FAST)], self.n, self.k, self.m, experts)
        return dataclasses.replace(problem, fast=True, quantized_already=True) if self.case.endswith(FAST) else problem

    @property
    def is_held_out(self) -> bool:
        return (self.n, self.k) in HELD_OUT_SHAPES


Timings = dict[Cell, dict[Tiling, float]]  # In microseconds.


def read(path: Path = FILE) -> Timings:
    timings: Timings = defaultdict(dict)
    with path.open(newline="", encoding="utf-8") as file:
        for case, layer, only, n, k, m, kernel, *sizes, us in list(csv.reader(file))[1:]:
            timings[Cell(case, layer, only, int(n), int(k), int(m))][Tiling(kernel, *map(int, sizes))] = float(us)
    return timings


def write(timings: Timings, path: Path) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        rows = csv.writer(file, lineterminator="\n")
        rows.writerow([*Cell._fields, *(field.name for field in dataclasses.fields(Tiling)), "us"])
        for cell, times in timings.items():
            rows.writerows([*cell, *dataclasses.astuple(tiling), f"{us:.4g}"] for tiling, us in times.items())


def regret(cell: Cell, times: dict[Tiling, float]) -> float:
    """The time of the timed tiling that the planner rates best, over that of the fastest."""
    return times[min(times, key=lambda tiling: planner.microseconds(cell.problem, tiling))] / min(times.values())
