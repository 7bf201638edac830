"""Time qmm's backends beside the installed peers, cell by cell."""

import argparse
import contextlib
import dataclasses
import itertools
import time
import traceback
from collections.abc import Iterator
from typing import Any

import torch
from tqdm import tqdm

import qmm
from bench import cases, contenders, jobs, reader, timing
from bench.cases import CASES, Cell
from bench.contenders import CONTENDERS
from qmm.cli import options

_PEER_ERROR = 2.0**-4  # wrong rather than loose; each row records its own
_FAILURES = (RuntimeError, AssertionError, ValueError, KeyError)
_searched: dict[tuple[str, Cell], str | None] = {}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--case", nargs="+", choices=CASES, default=["int4"], help="weights, or weights*activations")
    parser.add_argument("--shape", nargs="+", type=options.shape, metavar="NxK", help="default: the grid's")
    parser.add_argument("--m", nargs="+", type=options.positive, help="default: the grid's")
    parser.add_argument("--off-grid", action="store_true", help="default to shapes and M that tuning did not see")
    jobs.add_arguments(parser)
    usual = [name for name, contender in CONTENDERS.items() if contender.by_default]
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=usual, help="contenders")
    parser.add_argument("--repeats", type=options.positive, default=1, help="turns, of which a cell gets the median")


def cells(arguments: argparse.Namespace) -> list[Cell]:
    shapes = arguments.shape or (cases.OFF_GRID_SHAPES if arguments.off_grid else cases.SHAPES)
    tokens = arguments.m or (cases.OFF_GRID_TOKENS if arguments.off_grid else cases.TOKENS)
    return [Cell(case, n, k, m) for case in arguments.case for n, k in shapes for m in tokens]


def _compile(name: str, group: list[Cell]) -> None:
    """Call once, to leave the kernels in their disk cache. A failure shows again when it is timed."""
    contender, case = CONTENDERS[name], CASES[group[0].case]
    with contextlib.suppress(*_FAILURES):
        weight = contender.load(case, cases.weight(group[0].case, group[0].n, group[0].k))
        for cell in group:
            contender.call(case, cases.activations(cell), weight)(weight)
        torch.cuda.synchronize()
    torch.cuda.empty_cache()


def compile_first(work: list[tuple[str, list[Cell]]], processes: int) -> None:
    jobs.compile_ahead(_compile, [(name, group) for name, group in work if CONTENDERS[name].compiles], processes)


def _time(names: list[str], group: list[Cell], repeats: int) -> Iterator[dict[str, Any]]:
    """The contenders take turns in each cell, so that a card which warms up or slows down treats them alike."""
    case, held = CASES[group[0].case], {}
    for name in names:
        try:
            weight = CONTENDERS[name].load(case, cases.weight(group[0].case, group[0].n, group[0].k))
            held[name] = contenders.cold_copies(weight)
        except _FAILURES as error:
            yield _failure(name, group[0], error)
    for cell, _, name in itertools.product(group, range(repeats), held):
        try:
            if cell.m <= CONTENDERS[name].most_tokens:
                yield _time_cell(name, cell, held[name])
        except _FAILURES as error:
            yield _failure(name, cell, error)


def _best_schedule(name: str, cell: Cell, copies: list[Any], least_us: float) -> str | None:
    """The fastest schedule that the peer offers, by a short trial on cold weights. None is its own choice."""
    contender, case = CONTENDERS[name], CASES[cell.case]
    if (name, cell) not in _searched and (schedules := contender.schedules(case)):
        a, trials = cases.activations(cell), {}
        for schedule in (None, *schedules):
            call = contender.call(case, a, copies[0], schedule)
            trials[schedule] = timing.measure(call, copies, cases.expected(cell), least_us, burst_ms=2)
        _searched[name, cell] = timing.fastest(trials, _PEER_ERROR)
        time.sleep(0.1)  # or the power that the trials drew would slow the peer
    return _searched.get((name, cell))


def _time_cell(name: str, cell: Cell, copies: list[Any]) -> dict[str, Any]:
    contender, case, a, weight = CONTENDERS[name], CASES[cell.case], cases.activations(cell), copies[0]
    least = timing.floor_us(contenders.nbytes(weight), cases.flops(cell), case.act is not None)
    expected = cases.expected(cell)
    if isinstance(a, qmm.Activations) and not contender.applies_scales:
        scales = cases.weight(cell.case, cell.n, cell.k).scales
        assert scales is not None
        expected = expected / a._token_scales[:, None] / scales.T
    schedule = _best_schedule(name, cell, copies, least)
    call = contender.call(case, a, weight, schedule)
    us, error = timing.measure(call, copies, expected, least)
    row = dataclasses.asdict(cell) | {"contender": name, "us": round(us, 2)}
    if cell.m <= cases.BANDS["decode"][-1]:
        apart = timing.measure(timing.apart(call), copies, expected, least)
        row["us_apart"], error = round(apart.us, 2), float(torch.tensor([error, apart.error]).max())  # It keeps a NaN.
    row |= {"error": float(f"{error:.2g}")} | ({"schedule": schedule} if schedule else {})
    if not error <= (_PEER_ERROR if contender.is_peer or not contender.is_exact else timing.CONTRACT_ERROR):
        row["failed"] = f"wrong result, with relative error {error:.3g}"
    if name in ("cute", "triton"):
        row |= {"plan": str(qmm.explain(a, *weight, backend=name)), "bytes": contenders.nbytes(weight)}
    return row


def _failure(name: str, cell: Cell, error: Exception) -> dict[str, Any]:
    traceback.print_exc()
    return dataclasses.asdict(cell) | {"contender": name, "failed": f"{type(error).__name__}: {error}"[:300]}


def _time_reader(cell: Cell) -> dict[str, Any]:
    count = cases.ideal_bytes(cell) // 4
    words = torch.randint(-(2**31), 2**31, (count,), dtype=torch.int32, device="cuda")
    copies = contenders.cold_copies(words)
    us, error = timing.measure(reader.read, copies, reader.expected(words), timing.floor_us(words.nbytes, 0, False))
    row = dataclasses.asdict(cell) | {"m": 0, "contender": "read-only", "us": round(us, 2), "error": error}
    return timing.checked(row, error == 0)


def run(arguments: argparse.Namespace) -> Iterator[dict[str, Any]]:
    groups = [list(group) for _, group in itertools.groupby(cells(arguments), lambda cell: (cell.case, cell.n, cell.k))]
    work = [
        ([name for name in arguments.only if CONTENDERS[name].available(CASES[group[0].case], group[0].k)], group)
        for group in groups
    ]
    compile_first([(name, group) for names, group in work for name in names], arguments.jobs)
    yield from (_time_reader(group[0]) for group in groups)
    for names, group in tqdm(work, "timing", disable=None):
        yield from _time(names, group, arguments.repeats)
        torch.cuda.empty_cache()
