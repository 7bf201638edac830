"""Check random products against the reference on an H100, then run compute-sanitizer on each family of kernels."""

import argparse
import os
import re
import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tqdm import tqdm

from qmm.backends.triton.programs import interpreting
from qmm.cli.options import positive
from qmm.formats import ceil_div
from tests.stress import cases, jobs, worker
from tests.stress.kernels import KERNELS
from tests.support import HOPPER

_STEPS = ("random", *jobs.SANITIZERS)
_SANITIZED_CASES = 2  # of each family
_MOST_SHOWN = 3  # faults of one kernel


def _parser():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    add = parser.add_argument
    add("--cases", type=positive, default=5000, help="at least this many random cases (default: %(default)s)")
    add("--seed", type=int, default=0)
    add("--jobs", type=positive, default=min(os.cpu_count(), 15), help="workers on the GPU (default: %(default)s)")
    add("--timeout", type=positive, default=300, help="seconds for each worker (default: %(default)s)")
    add("--steps", nargs="+", choices=_STEPS, default=_STEPS, help="(default: all)")
    add("--kernels", default="", metavar="REGEX", help="only the kernels whose line in --list matches")
    add("--out", type=Path, default=Path("stress-logs"), help="for each worker's log (default: %(default)s)")
    add("--list", action="store_true", help="list the kernels")
    add("--compile-only", action="store_true", help="compile the CuTe kernels into QMM_CACHE_DIR; needs no GPU")
    add("--case", type=int, nargs="+", metavar="NUMBER", help="run just these cases, in this process")
    add("--small", action="store_true", help="with --case: as the sanitizers' steps draw them")
    return parser


def _shares(indices, rounds, count):
    """Each kernel goes to one worker, which alone compiles it."""
    shares = [indices[start::count] for start in range(min(count, len(indices)))]
    return [[number for index in share for number in cases.numbers(index, rounds)] for share in shares]


def _report(step, outcomes, seed):
    faults, shown = [fault for outcome in outcomes for fault in outcome.faults], []
    for number, what in faults:
        shown.append(None if number is None else number % len(KERNELS))
        if number is None:
            print(f"{step}: {what}")
        elif shown.count(shown[-1]) <= _MOST_SHOWN:
            small = step in jobs.SANITIZERS
            print(f"{step}: {what}\n  {cases.draw(seed, number, small)}")
            print(f"  python -m tests.stress --seed {seed} --case {number}{' --small' * small}")
    passed, not_run = sum(outcome.passed for outcome in outcomes), sum(outcome.not_run for outcome in outcomes)
    print(f"{step}: {passed} passed, {len(faults)} failed, {not_run} not run", flush=True)
    return not faults and not not_run


def _run_together(steps, indices, rounds, arguments):
    shares, start = _shares(indices, rounds, max(1, arguments.jobs // len(steps))), time.monotonic()
    with ThreadPoolExecutor(arguments.jobs) as pool:
        running = {
            step: [
                pool.submit(jobs.run, step, arguments.seed, share, arguments.out / f"{step}-{i}", arguments.timeout)
                for i, share in enumerate(shares)
            ]
            for step in steps
        }
    verdicts = [_report(step, [job.result() for job in running[step]], arguments.seed) for step in steps]
    print(f"{len(indices)} kernels in {time.monotonic() - start:.0f} s", flush=True)
    return all(verdicts)


def main(argv=None):
    parser = _parser()
    arguments = parser.parse_args(argv)
    indices = [index for index, kernel in enumerate(KERNELS) if re.search(arguments.kernels, str(kernel))]
    indices = [number % len(KERNELS) for number in arguments.case or indices]
    kernels, sanitizers = [KERNELS[index] for index in indices], [s for s in jobs.SANITIZERS if s in arguments.steps]
    if not kernels:
        parser.error(f"--kernels must match a line of --list, got {arguments.kernels!r}")
    if arguments.list:
        print(*kernels, sep="\n")
        return 0
    if arguments.compile_only:
        for kernel in tqdm([kernel for kernel in kernels if kernel.backend == "cute"], unit="kernel"):
            kernel.compile()
        return 0
    if not HOPPER and not (interpreting() and all(kernel.backend == "triton" for kernel in kernels)):
        parser.error("this needs a Hopper GPU, or TRITON_INTERPRET=1 with --kernels triton --steps random")
    if arguments.case:
        return int(not worker.run(arguments.seed, arguments.small, arguments.case))
    if sanitizers and shutil.which("compute-sanitizer") is None:
        parser.error("compute-sanitizer is not on PATH; add the CUDA toolkit's bin folder, or pass --steps random")

    arguments.out.mkdir(parents=True, exist_ok=True)
    passed = True
    if "random" in arguments.steps:
        passed &= _run_together(["random"], indices, ceil_div(arguments.cases, len(indices)), arguments)
    if sanitizers:
        families = {KERNELS[index].family: index for index in reversed(indices)}
        passed &= _run_together(sanitizers, sorted(families.values()), _SANITIZED_CASES, arguments)
    return int(not passed)


if __name__ == "__main__":
    sys.exit(main())
