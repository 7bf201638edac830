"""Trying each kernel at its first use, on architectures that qmm's own tests have never run on.

A pass is an empty file in the cache, named for the kernel, the GPU model and the driver. A failure lasts for the
process only, so that a transient fault does not shut a kernel out for good.
"""

import contextlib
import ctypes
import functools
from collections.abc import Callable
from pathlib import Path

import torch

from qmm.backends import disk, self_check
from qmm.backends.base import Plan, Problem
from qmm.errors import UnsupportedError

_TESTED_ARCH = "sm_90"
_DRIVER_BUILD = Path("/sys/module/nvidia/version")
_passed: set[Path] = set()
failures: dict[str, str] = {}  # The reason, by the kernel's name.

KernelName = Callable[[Problem, Plan], str]  # It tells apart all that compile differently, and is slow.


@functools.cache
def machine(device: torch.device) -> str:
    card, version = torch.cuda.get_device_name(device), ctypes.c_int()
    if torch.version.hip:
        return f"{card}, ROCm {torch.version.hip}"
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:  # Only Linux calls it that.
        return card
    build = f" {_DRIVER_BUILD.read_text().strip()}" if _DRIVER_BUILD.exists() else ""
    return f"{card}, driver{build} for CUDA {version.value // 1000}.{version.value % 1000 // 10}"


def _path(kernel: str, device: torch.device) -> Path:
    return disk.directory() / f"{disk.digest(f'{kernel} {machine(device)}')}.passed"


def has_passed(kernel: str, device: torch.device) -> bool:
    path = _path(kernel, device)
    return path in _passed or path.exists()


def record(kernel: str, device: torch.device) -> None:
    _passed.add(path := _path(kernel, device))
    with contextlib.suppress(OSError), disk.writing():  # With a read-only cache, each process makes its own trial.
        path.touch()


def refuse_if_failed(name: KernelName, problem: Problem, plan: Plan) -> None:
    if failures and (reason := failures.get(name(problem, plan))):
        raise UnsupportedError(reason)


def verify(name: KernelName, trial: Callable[[], float], problem: Problem, plan: Plan, device: torch.device) -> bool:
    """A backend's `verify`. `trial` gives the kernel's error, or raises `UnsupportedError` if it cannot be built."""
    if problem.target.arch == _TESTED_ARCH or has_passed(kernel := name(problem, plan), device):
        return True
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    try:
        if not (error := trial()) <= (allowed := self_check.allowed_error(problem)):
            raise UnsupportedError(
                f"its {plan.kernel} kernel was off by {error:.2g} on a trial input where {allowed:.2g} is allowed; "
                "please report the output of qmm selftest"
            )
    except UnsupportedError as refusal:
        failures[kernel] = str(refusal)
        raise
    record(kernel, device)
    return True
