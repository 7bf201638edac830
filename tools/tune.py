"""Time the tilings that the CuTe planner rates best, for `fit`. With no options this retakes all of timings.csv."""

import argparse
import functools
import itertools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import qmm
from bench import cases, contenders, experts, jobs, timing
from qmm.backends import cute
from qmm.backends.base import Config, Plan
from qmm.backends.candidates import Tiling
from qmm.backends.cute.planning import planner
from qmm.cli import options
from qmm.startup.compiling import compile_all
from tools import timings
from tools.timings import Cell

_SHAPES = (*cases.SHAPES, *timings.HELD_OUT_SHAPES)
_TOKENS = (1, 16, 32, 64, 128, 256, 512, 1024, 4096)
_CASES = ("int4", "fp8*fp8", "fp8-blocks*fp8", "int4_fp8*fp8", "nvfp4", "int4-sparse")
_FAST_CASES = tuple(f"{format}*fp8{timings.FAST}" for format in ("int4", "mxfp4", "fp8"))
_FAST_ERROR = 2.0**-4  # It rounds weights to FP8.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    choices, usual = (*cases.CASES, *_FAST_CASES), (*_CASES, *_FAST_CASES)
    parser.add_argument("--case", nargs="+", choices=choices, default=usual, help="weights, or weights*activations")
    parser.add_argument("--shape", nargs="+", type=options.shape, default=_SHAPES, metavar="NxK")
    parser.add_argument("--m", nargs="+", type=options.positive, default=_TOKENS)
    parser.add_argument("--top", type=options.positive, default=5, help="how many of the best-rated tilings to time")
    parser.add_argument("--out", type=Path, default=timings.FILE, help="cells that it already has are replaced")
    jobs.add_arguments(parser, compile_only=True)


def _cells(arguments: argparse.Namespace) -> Iterator[Cell]:
    """`int4` also stands for the experts, and for the kernel that Hopper runs only when asked."""
    for name, layer in experts.LAYERS.items() if "int4" in arguments.case else ():
        yield from (Cell("int4", name, "", layer.n, layer.k, tokens * layer.top) for tokens in arguments.m)
    for case, (n, k) in itertools.product(arguments.case, arguments.shape):
        yield from (Cell(case, "", "", n, k, m) for m in arguments.m)
        if case == "int4":
            yield from (Cell(case, "", "multistage", n, k, m) for m in arguments.m if m in (32, 128, 1024))


def _tilings(cell: Cell, top: int) -> list[Tiling]:
    """The best, and the best that have a trait, which a high price would otherwise keep from ever being timed."""
    ranked = planner.rank(cell.problem, Config(kernel=cell.only or None))

    def without_traits(tiling: Tiling) -> float:
        model, table, work, _ = planner.describe(cell.problem, tiling)
        return float(model.microseconds(work, planner.PRICES[table]))

    return list(dict.fromkeys(ranked[:top] + sorted(ranked, key=without_traits)[:3]))


def _compile(work: dict[Cell, list[Tiling]], processes: int) -> None:
    planned = [(cell.problem, Plan("cute", x.kernel, x.config)) for cell, tilings in work.items() for x in tilings]
    compile_all(list({cute.kernel_of(*both): both for both in planned}.values()), processes)


@functools.lru_cache(maxsize=1)
def _weights(case: str, layer: str, n: int, k: int) -> tuple[list[Any], torch.Tensor]:
    """Enough packed copies to be cold, and the weight's values."""
    q = experts.weight(case, experts.LAYERS[layer]) if layer else cases.weight(case, n, k)
    return contenders.cold_copies(qmm.pack(q)), qmm.dequantize(q)


def _timer(cell: Cell) -> Callable[[Config], timing.Timing]:
    plain = cases.Cell(cell.case.removesuffix(timings.FAST), cell.n, cell.k, cell.m)
    (weights, dense), a = _weights(plain.case, cell.layer, cell.n, cell.k), cases.activations(plain)
    if not cell.layer:
        expected = (qmm.dequantize(a) if isinstance(a, qmm.Activations) else a.float()) @ dense.T
        least = timing.floor_us(cases.ideal_bytes(plain), cases.flops(plain), False)
        product = functools.partial(qmm.matmul, a, precision="fast" if cell.problem.fast else "exact")
        return lambda config: timing.measure(lambda b: product(*b, config=config), weights, expected, least, 2)
    assert isinstance(a, torch.Tensor)
    routings = experts.routings(experts.LAYERS[cell.layer], cell.m // experts.LAYERS[cell.layer].top)
    results = [experts.expected_output(a, dense, offsets) for offsets in routings]
    calls = [
        functools.partial(qmm.grouped_matmul, a, b_packed, scales, offsets[1:].cuda())
        for (b_packed, scales), offsets in zip(itertools.cycle(weights), routings)
    ]
    return lambda config: timing.measure_each([functools.partial(x, config=config) for x in calls], results, burst_ms=2)


def run(arguments: argparse.Namespace) -> int:
    work = {cell: _tilings(cell, arguments.top) for cell in _cells(arguments)}
    _compile(work, arguments.jobs)
    if arguments.compile_only:
        return 0
    found = timings.read(arguments.out) if arguments.out.exists() else {}
    for _, cells in itertools.groupby(tqdm(work, "timing", disable=None), lambda cell: (cell.case, cell.n, cell.k)):
        for cell in cells:
            timer, found[cell] = _timer(cell), {}
            for tiling in work[cell]:
                found[cell][tiling], error = timer(tiling.config)
                if not error <= (_FAST_ERROR if cell.problem.fast else timing.CONTRACT_ERROR):
                    raise SystemExit(f"{tiling.config} is off by {error:.2g} for {cell}")
        timings.write(found, arguments.out)  # An interrupted run then keeps the weights that it has timed.
    return 0
