"""Time the candidate kernels for a model or for some shapes on this GPU, and record the fastest for the planner."""

import argparse
import contextlib
import dataclasses
import statistics
import sys
from collections import defaultdict

import torch
from tqdm import tqdm

from qmm import backends
from qmm.backends import disk, numerics, tuned
from qmm.backends.base import Config, Problem, Target, parse_config
from qmm.backends.candidates import Tiling, planning_tokens, token_ranges
from qmm.cli import options, precompile
from qmm.cli.search import Search
from qmm.cli.workload import Workload
from qmm.errors import UnsupportedError
from qmm.startup import compiling, kernels

_MOST_TOKENS = 8192
_REPORTED_TOKENS = (2, 16, 64, 256, 1024, 4096)


@dataclasses.dataclass
class _Weight:
    """One kind and shape of weight on one backend, with a problem for each range of M, from the lowest."""

    backend: str
    problems: list[Problem]
    records: dict[int, tuned.Record]

    def __str__(self) -> str:
        return f"{options.weight_name(self.problems[0])} {'x'.join(map(str, self.problems[0].spec.shape))}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    precompile.add_arguments(parser, for_this_gpu=True)
    parser.add_argument(
        "--max-m", type=options.positive, metavar="M", help=f"every range of M up to this (default: {_MOST_TOKENS})"
    )
    parser.add_argument("--again", action="store_true", help="also time what is recorded already")


def _weights(arguments: argparse.Namespace, target: Target) -> list[_Weight]:
    if arguments.m and arguments.max_m:
        raise ValueError("--m and --max-m must not both be given")
    if arguments.arch is not None and arguments.arch not in (target.arch, f"{target.arch}a"):
        raise ValueError(f"--arch must be this GPU's, {target.arch}, got {arguments.arch!r}")
    if arguments.sms not in (None, target.processors):
        raise ValueError(f"--sms must be this GPU's, {target.processors}, got {arguments.sms}")
    ends = sorted(set(map(planning_tokens, arguments.m or token_ranges(arguments.max_m or _MOST_TOKENS))))
    found = defaultdict[tuple[str, str], dict[int, Problem]](dict)
    for problem in precompile.problems(arguments, target, ends):
        plan = backends.choose(problem, backends.requested(None), Config())
        kernels.require_kernels([(problem, plan)])
        planned = numerics.as_planned(problem, plan)
        found[plan.backend, tuned.key(planned)][problem.m] = planned
    grouped = ((backend, [by_m[m] for m in sorted(by_m)]) for (backend, _), by_m in found.items())
    return [_Weight(backend, problems, tuned.read(backend, problems[0])) for backend, problems in grouped]


def _compile(name: str, work: dict[Problem, list[Config]], jobs: int | None) -> None:
    """The search meets any refusal again, and reports it."""
    pairs = [(problem, config) for problem, configs in work.items() for config in configs]
    each = {
        problem if config == Config() else Tiling.of(config).compiled: (problem, config) for problem, config in pairs
    }
    planned = []
    for problem, config in each.values():
        with contextlib.suppress(UnsupportedError):
            planned.append((problem, backends.get(name).plan(problem, config)))
    with contextlib.suppress(UnsupportedError):
        compiling.compile_all(planned, jobs)


def _tune(weight: _Weight, problems: list[Problem], device: torch.device, jobs: int | None) -> Search:
    work = {problem: backends.get(weight.backend).worth_timing(problem) for problem in problems}
    _compile(weight.backend, work, jobs)
    search = Search(Workload(problems[-1], device), weight.backend)
    for problem in tqdm(problems, f"qmm: timing {weight}", unit="range"):
        if record := search.run(problem.m, work[problem]):
            weight.records[problem.m] = record
        else:
            weight.records.pop(problem.m, None)
        tuned.write(weight.backend, problem, weight.records)  # An interrupted run then keeps what it has timed.
    return search


def _row(weight: _Weight, m: int) -> list[str]:
    record = weight.records[m]
    tile = [weight.backend, "two launches", "-"]
    if record.config:
        x = Tiling.of(parse_config(record.config))
        tile = [f"{tile[0]} {x.kernel}", f"{x.tile_m}x{x.tile_n}x{x.tile_k}", f"{x.warps}/{x.stages}/{x.split_k}"]
    times = ["-" if time is None else f"{time:.1f}" for time in (record.untuned_time, record.time, record.dense_time)]
    return [str(weight), str(m), *tile, *times, f"{record.dense_time / record.time:.2f}" if record.dense_time else "-"]


def _report(weights: list[_Weight], every_range: bool) -> None:
    dense = {torch.bfloat16: "bf16", torch.float16: "fp16"}[weights[0].problems[0].dtype]
    rows = [["weight", "M up to", "kernel", "tile", "warps/stages/split", "untuned", "tuned", dense, f"{dense}/tuned"]]
    gains = []
    for weight in weights:
        ends = [problem.m for problem in weight.problems if problem.m in weight.records]
        rows += [_row(weight, m) for m in ends if every_range or m in _REPORTED_TOKENS or m == ends[-1]]
        gains += [x.untuned_time / x.time for x in map(weight.records.__getitem__, ends) if x.untuned_time]
    print(f"{options.table(rows)}\n\nTimes are microseconds for a whole call, in a CUDA graph over cold weights.")
    if gains:
        mean, most, changed = statistics.geometric_mean(gains), max(gains), sum(gain > 1 for gain in gains)
        print(f"Tuning changed {changed} of {len(gains)} plans: {mean:.2f}x as fast on average, and up to {most:.2f}x.")


def run(arguments: argparse.Namespace) -> int:
    device = options.current_gpu()
    weights, failures, refusals = _weights(arguments, Target.of(device)), [], dict[str, str]()
    with disk.writing():  # An unwritable cache should not wait for minutes of compiling to show.
        tuned.folder().mkdir(exist_ok=True)
    for weight in weights:
        if not (problems := [x for x in weight.problems if arguments.again or x.m not in weight.records]):
            continue
        try:
            search = _tune(weight, problems, device, arguments.jobs)
        except KeyboardInterrupt:
            print("\nqmm tune: interrupted; what was timed is recorded, and a rerun does the rest", file=sys.stderr)
            return 130
        except torch.OutOfMemoryError as error:
            raise ValueError(f"the GPU lacks the memory to time {weight}; free some, or lower --max-m") from error
        except RuntimeError as fault:  # The GPU's context may be lost, so nothing more can be tried.
            failures.append(" ".join([f"{weight}: {fault}", *getattr(fault, "__notes__", ())]))
            break
        failures += [f"{weight}, {config}: {fault}" for config, fault in search.wrong.items()]
        failures += [f"{weight}: no candidate ran right at M={x.m}" for x in problems if x.m not in weight.records][:1]
        if search.refused:
            refusals[f"{len(search.refused)} candidates for {weight}"] = next(iter(search.refused.values()))
        del search  # It holds the operands.

    print(f"{options.machine(device)}\n")
    _report(weights, every_range=arguments.m is not None)
    for candidates, reason in refusals.items():
        print(f"{candidates} could not run, the first because {reason}.")
    for failure in failures:
        print(f"FAILED {failure}")
    print(f"The records are in {tuned.folder()}", file=sys.stderr)
    return int(bool(failures))
