"""List devices and backends, and why a backend is unavailable."""

import argparse
import importlib.metadata

import torch

import qmm
from qmm import backends
from qmm.backends import disk
from qmm.backends.base import Target
from qmm.backends.cute.runtime import cache

_PACKAGES = ("torch", "triton", "nvidia-cutlass-dsl", "apache-tvm-ffi")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def versions(packages: tuple[str, ...] = _PACKAGES) -> dict[str, str]:
    found = {"qmm": qmm.__version__}
    for package in packages:
        try:
            found[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            found[package] = "not installed"
    return found


def gpu_fault() -> str | None:
    """Why torch cannot use a GPU that the machine has, such as a driver that is too old."""
    if torch.cuda.device_count() == 0:  # which asks NVML, and so works with any driver
        return None
    try:
        torch.cuda.init()
    except RuntimeError as error:
        return f"torch cannot use this machine's GPU: {' '.join(str(error).split())}"
    return None


def run(arguments: argparse.Namespace) -> int:
    print(", ".join(f"{name} {version}" for name, version in versions().items()))
    print(f"backend: {backends.requested(None)}")
    print(f"kernel cache: {disk.directory()} ({len(list(disk.directory().glob('*.so')))} CuTe kernels)")
    if fault := gpu_fault():
        print(f"\n{fault}")
    gpus = [torch.device("cuda", index) for index in range(0 if fault else torch.cuda.device_count())]
    for device in [*gpus, torch.device("cpu")]:
        target = Target.of(device)
        details = (
            f": {torch.cuda.get_device_name(device)}, {target.arch}, {target.processors} SMs" if target.is_gpu else ""
        )
        print(f"\n{device}{details}")
        for name in backends.NAMES:
            reason = backends.get(name).unavailable(target)
            status = "available" if reason is None else f"unavailable: {reason}"
            if name == "cute" and reason is None and (missing := cache.missing_compiler()):
                status += f" for precompiled kernels only: {missing}"
            print(f"  {name:<10} {status}")
    return 0
