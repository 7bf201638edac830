"""Fit the CuTe planner's prices to the timings of `tune`, and print them."""

import argparse
import json
from collections import defaultdict
from pathlib import Path

import torch

from bench import cases
from bench.cases import Cell
from qmm.backends.candidates import Tiling
from qmm.backends.cute import costs, tilings

_STEPS = 1500
_HESITATION = 0.02  # estimates this close count as a coin toss
Timings = dict[Cell, list[tuple[float, ...]]]  # each tiling's workload, then its time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("timings", type=Path, nargs="+", help="JSON files that `tune` wrote")


def _load(paths: list[Path]) -> dict[int, Timings]:
    """By the column of prices that they are planned with."""
    timings: dict[int, Timings] = defaultdict(lambda: defaultdict(list))
    for row in (row for path in paths for row in json.loads(path.read_text())["rows"] if "failed" not in row):
        cell, tiling = Cell(row["case"], row["n"], row["k"], row["m"]), Tiling(**row["tiling"])
        problem = cases.problem(cell)
        work = costs.workload(problem, tilings.variant(problem, tiling), tiling.split_k)
        timings[costs.price_column(problem)][cell].append((*work, row["us"]))
    return timings


def _tables(cells: Timings) -> tuple[costs.Workload, torch.Tensor]:
    """Workloads and log times as [cells, tilings], padded with infinite times."""
    width = max(map(len, cells.values()))
    table = torch.tensor([rows + [(*rows[0][:-1], torch.inf)] * (width - len(rows)) for rows in cells.values()])
    *columns, us = table.double().unbind(-1)
    return costs.Workload(*columns), us.log()  # type: ignore[arg-type]


def _fit(column: int, cells: Timings) -> list[float]:
    work, measured = _tables(cells)
    timed, behind = measured.isfinite(), (measured - measured.amin(1, keepdim=True)).nan_to_num(posinf=9)
    weights = torch.exp(-behind / 0.25) * timed  # slow tilings only have to look slow
    logs = torch.tensor(list(costs.prices_of(column).values()), dtype=torch.float64).log().requires_grad_()
    optimizer = torch.optim.Adam([logs], lr=0.02)
    for _ in range(_STEPS):
        estimated = costs.microseconds(work, dict(zip(costs.PRICES, logs.exp(), strict=True))).log()
        error = ((estimated - measured.nan_to_num(posinf=0)).square() * weights).sum() / weights.sum()
        chances = (-estimated / _HESITATION).masked_fill(~timed, -torch.inf).softmax(1)
        optimizer.zero_grad()
        (error + (chances * behind).sum(1).mean()).backward()
        optimizer.step()
    regret = behind.gather(1, chances.argmax(1, keepdim=True))
    print(f"# column {column}: off by {error.sqrt():.1%}; picks lose {regret.mean():.1%}, at worst {regret.max():.1%}")
    return logs.exp().tolist()


def run(arguments: argparse.Namespace) -> int:
    columns = list(zip(*costs.PRICES.values(), strict=True))
    for column, cells in _load(arguments.timings).items():
        columns[column] = tuple(_fit(column, cells))
    for name, *row in zip(costs.PRICES, *columns, strict=True):
        print(f'    "{name}": ({", ".join(f"{price:.3g}" for price in row)}),')
    return 0
