"""Plant each of some faults in a copy of the project, and check that tests which need no GPU fail for it."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tools import trees


class Fault(NamedTuple):
    file: str  # Its path within the package.
    right: str
    wrong: str
    tests: str  # The tests of CI that should see it, so that this need not run them all.


_EXACT, _CUTE = "tests/backends/test_exact.py::test_zero_points", "backends/cute/"
FAULTS = {
    "negated-bias": Fault(_CUTE + "common/epilogue.py", "x + offset for", "x - offset for", _EXACT),
    "negated-zero-point": Fault(
        _CUTE + "common/dequant.py",
        "-element.zero_code *",
        "element.zero_code *",
        "tests/backends/test_exact.py::test_every_tiling",
    ),
    "mirrored-zero-points": Fault(
        "layouts/codecs/nibble/cute.py",
        "if zeros is None else zeros\n    bases = word(",
        "if zeros is None else 15 * BOTH - zeros\n    bases = word(",
        _EXACT,
    ),
    "no-pdl-wait": Fault(
        "instructions/ptx.py",
        'asm("griddepcontrol.wait;", when=when)',
        "pass",
        "tests/backends/test_machine_code.py::test_grouped_kernels",
    ),
    "no-proxy-fence": Fault(
        _CUTE + "common/pipeline.py",
        "if fence:\n        proxy_fence()",
        "pass",
        "tests/backends/test_machine_code.py::test_sm120_kernels",
    ),
    "swapped-pointers": Fault(
        _CUTE + "runtime/launch.py",
        "= scales._groups.data_ptr(), scales._rows.data_ptr()",
        "= scales._rows.data_ptr(), scales._groups.data_ptr()",
        "tests/backends/cute/test_launch.py",
    ),
    "truncated-output": Fault(
        "backends/triton/kernels/product.py",
        "numbers.narrow(sums, out",
        "numbers.narrow(numbers.float_of(numbers.bits_of(sums) & -65536), out",
        _EXACT,
    ),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--only", nargs="+", choices=FAULTS, default=list(FAULTS))


def plant(fault: Fault, source: str) -> str:
    if source.count(fault.right) != 1:
        raise ValueError(f"qmm/{fault.file} must have {fault.right!r} once; update {__name__} after changing it")
    return source.replace(fault.right, fault.wrong)


def _first_failure(fault: Fault) -> str | None:
    with tempfile.TemporaryDirectory() as temporary:
        path = trees.copy(tree := Path(temporary, "tree")) / "qmm" / fault.file
        path.write_text(plant(fault, path.read_text(encoding="utf-8")), encoding="utf-8")
        hidden = {
            "CUDA_VISIBLE_DEVICES": "",
            "PYTHONPATH": str(tree),
            "QMM_CACHE_DIR": f"{temporary}/cache",
            "COLUMNS": "240",
        }
        command = [sys.executable, "-m", "pytest", "--quiet", "--exitfirst", "--tb=no", fault.tests]
        process = subprocess.run(command, cwd=tree, env=os.environ | hidden, capture_output=True, text=True)
    if process.returncode > 1:
        raise SystemExit(f"{fault.tests} could not run:\n{process.stdout}{process.stderr}")
    return next((line for line in process.stdout.splitlines() if line.startswith("FAILED")), None)


def run(arguments: argparse.Namespace) -> int:
    missed = 0
    for name in arguments.only:
        failure = _first_failure(FAULTS[name])
        print(f"{name}: {failure or 'NOT CAUGHT'}", flush=True)
        missed += failure is None
    return int(missed > 0)
