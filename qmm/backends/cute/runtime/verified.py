"""Which kernels have passed a trial, on architectures that qmm's own tests have never run on.

A pass is an empty file in the cache, named for the kernel, the GPU model and the driver. A failure lasts for the
process only, so that a transient fault does not shut a kernel out for good.
"""

import contextlib
import functools
import hashlib
from pathlib import Path

import torch

from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.runtime import cache

_DRIVER_BUILD = Path("/sys/module/nvidia/version")
_passed: set[Path] = set()
failures: dict[tuple[Variant, str], str] = {}  # the reason, for a kernel and an architecture


@functools.cache
def machine(device: torch.device) -> str:
    from cuda.bindings import driver

    version = driver.cuDriverGetVersion()[1]
    build = f" {_DRIVER_BUILD.read_text().strip()}" if _DRIVER_BUILD.exists() else ""
    return f"{torch.cuda.get_device_name(device)}, driver{build} for CUDA {version // 1000}.{version % 1000 // 10}"


def _path(variant: Variant, arch: str, device: torch.device) -> Path:
    digest = hashlib.sha256(machine(device).encode()).hexdigest()
    return cache.path(variant, arch).with_suffix(f".{digest[:16]}.passed")


def has_passed(variant: Variant, arch: str, device: torch.device) -> bool:
    path = _path(variant, arch, device)
    return path in _passed or path.exists()


def record(variant: Variant, arch: str, device: torch.device) -> None:
    path = _path(variant, arch, device)
    _passed.add(path)
    with contextlib.suppress(OSError):  # with a read-only cache, each process makes its own trial
        path.touch()
