"""A process that runs cases in turn: `python -m tests.stress.worker SEED small|any NUMBER...`.

It names each case before it starts, so that a crash or a hang has a culprit.
"""

import faulthandler
import sys
import time
import traceback

import torch

from tests.stress.cases import draw
from tests.stress.check import check

_CASE_SECONDS = 90  # which may include a compile, under a sanitizer


def run(seed, small, numbers):
    """Whether all passed. Any error but a wrong result ends the process, since the GPU's context may be lost."""
    passed = True
    for number in numbers:
        case = draw(seed, number, small)
        print(f"started {number}: {case}", flush=True)
        try:
            check(case)
        except AssertionError as fault:
            passed = False
            print(f"failed {number}: {str(fault) or traceback.extract_tb(fault.__traceback__)[-1].line}", flush=True)
        else:
            print(f"passed {number}", flush=True)
    return passed


def _watched(numbers):
    for number in numbers:
        faulthandler.dump_traceback_later(_CASE_SECONDS, exit=True)
        yield number


if __name__ == "__main__":
    torch.set_num_threads(1)
    passed = run(int(sys.argv[1]), sys.argv[2] == "small", _watched(map(int, sys.argv[3:])))
    # torch's autograd thread needs the GIL to free the last gradient, and aborts if Python is exiting by then.
    time.sleep(0.2)
    sys.exit(not passed)
