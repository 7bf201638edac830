"""Fit the CuTe planner's prices to the timings of `tune`, and show what its picks give away before and after."""

import argparse
import json
import statistics
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import torch

from qmm.backends.cute.planning import planner
from tools import timings
from tools.timings import Timings

_STEPS = 1500
_HESITATION = 0.02  # Estimates this close count as a coin toss.
_INERTIA = 0.05  # A price stays put unless the timings speak against it. With less, the fit learns their few shapes.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("timings", type=Path, nargs="?", default=timings.FILE, help="a file that `tune` wrote")
    parser.add_argument("--write", action="store_true", help=f"replace {planner.PRICES_FILE.name}")


def _fit(table: str, cells: Timings) -> dict[str, float]:
    """Minimise the error of the estimates plus the regret of the picks. Tensors are [cells, tilings]."""
    width = max(map(len, cells.values()))
    rows = [[planner.describe(cell.problem, x) for x in (list(times) * width)[:width]] for cell, times in cells.items()]
    model, _, first, _ = rows[0][0]
    table_of_counts = torch.tensor([[list(vars(work).values()) for _, _, work, _ in row] for row in rows]).double()
    work = SimpleNamespace(**dict(zip(vars(first), table_of_counts.unbind(-1), strict=True)))
    traits = sorted({trait for row in rows for *_, own in row for trait in own})
    has = {name: torch.tensor([[name in own for *_, own in row] for row in rows]) for name in traits}
    measured = torch.tensor([(list(times.values()) * width)[:width] for times in cells.values()]).double().log()
    timed = torch.arange(width) < torch.tensor([len(times) for times in cells.values()])[:, None]
    behind = measured - measured.amin(1, keepdim=True)
    weights = torch.exp(-behind / 0.25) * timed  # Slow tilings only have to look slow.

    prices = planner.PRICES[table] | {name: 1.0 for name in traits if name not in planner.PRICES[table]}
    start = torch.tensor(list(prices.values()), dtype=torch.float64).log()
    logs = start.clone().requires_grad_()
    optimizer = torch.optim.Adam([logs], lr=0.01)
    for _ in range(_STEPS):
        trial = dict(zip(prices, logs.exp(), strict=True))
        estimated = model.microseconds(work, trial).log() + sum(has[name] * trial[name].log() for name in traits)
        error = ((estimated - measured).square() * weights).sum() / weights.sum()
        chances = (-estimated / _HESITATION).masked_fill(~timed, -torch.inf).softmax(1)
        optimizer.zero_grad()
        (error + (chances * behind).sum(1).mean() + _INERTIA * (logs - start).square().sum()).backward()
        optimizer.step()
    return {name: float(f"{price:.3g}") for name, price in zip(prices, logs.exp().tolist(), strict=True)}


def _regrets(cells: Timings) -> str:
    regrets = [timings.regret(cell, times) - 1 for cell, times in cells.items()] or [0]
    return f"{statistics.mean(regrets):.1%} (at worst {max(regrets):.1%})"


def run(arguments: argparse.Namespace) -> int:
    tables: dict[str, tuple[Timings, Timings]] = defaultdict(lambda: ({}, {}))
    for cell, times in timings.read(arguments.timings).items():
        tables[planner.describe(cell.problem, next(iter(times)))[1]][cell.is_held_out][cell] = times
    for table, (fitted, held_out) in tables.items():
        before = _regrets(fitted), _regrets(held_out)
        planner.PRICES[table] = _fit(table, fitted)
        print(f"{table}: regret {before[0]} to {_regrets(fitted)}; held out, {before[1]} to {_regrets(held_out)}")
    if arguments.write:
        lines = [f'  "{table}": {json.dumps(prices)}' for table, prices in planner.PRICES.items()]
        planner.PRICES_FILE.write_text("{\n" + ",\n".join(lines) + "\n}\n", encoding="utf-8")
    return 0
