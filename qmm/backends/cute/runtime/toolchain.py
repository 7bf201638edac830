"""Turning a variant into a shared library, with the CuTe DSL and a C compiler."""

import contextlib
import ctypes
import functools
import gc
import importlib.metadata
import os
import shlex
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from qmm.backends.cute.activations.variant import RowVariant
from qmm.backends.cute.common.variant import Variant
from qmm.errors import one_of

AnyVariant = Variant | RowVariant
DSL_RELEASES = ("4.6", "4.8", "4.9")
_COMPILERS = ("cc", "gcc", "clang")
# Host code reports a failed launch through this function, which the static runtime lacks before DSL 4.9.
_RAISE_CUDA_ERROR = """
const char *cudaGetErrorString(int);
__attribute__((weak, visibility("hidden")))
void CuteDSLRT_TVMFFISetRaisedCudaError(void (*set_raised)(const char *, const char **, int), int code) {
  const char *parts[] = {"CUDA error: ", cudaGetErrorString(code)};
  set_raised("RuntimeError", parts, 2);
}
"""


@functools.cache
def _installed(distribution: str) -> str | None:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return None


def dsl_version() -> str | None:
    return _installed("nvidia-cutlass-dsl")


@functools.cache
def loadable_builds() -> tuple[int, ...]:
    """The CUDA major releases whose kernels this machine's driver loads, newest first; all, if it has no driver."""
    version = ctypes.c_int()
    try:
        ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    except OSError:
        return (13, 12)
    return (12,) if 0 < version.value < 13_000 else (13, 12)


def dsl_build() -> int:
    """The CUDA major release that the DSL compiles with. Asking the DSL would take seconds."""
    return loadable_builds()[0] if _installed("nvidia-cutlass-dsl-libs-cu13") else 12


def _c_compiler() -> list[str]:
    """CC may have arguments, as in "ccache gcc"."""
    return shlex.split(os.environ.get("CC", "")) or [next(filter(_is_on_path, _COMPILERS), _COMPILERS[0])]


def _is_on_path(program: str) -> bool:
    return _which(program, os.environ.get("PATH")) is not None


@functools.cache
def _which(program: str, path: str | None) -> str | None:
    """Every plan asks whether there is a compiler."""
    return shutil.which(program, path=path)


def missing() -> str | None:
    if (version := dsl_version()) is None:
        return "the CuTe DSL is not installed; install qmm's cute extra"
    if ".".join(version.split(".")[:2]) not in DSL_RELEASES:
        return f"the CuTe DSL must be release {one_of(DSL_RELEASES)}, got {version}; install qmm's cute extra"
    if not _is_on_path(compiler := _c_compiler()[0]):
        return f"there is no C compiler {compiler!r} to link with; install one or set CC"
    return None


def link(library: Path, *inputs: str | Path) -> None:
    """Link a kernel's host code with the DSL's runtime, in the folder of `library`."""
    from cutlass.cute.export.aot_config import get_libdir

    compiler, runtime = _c_compiler(), Path(get_libdir(), "libcuda_dialect_runtime_static.a")
    if not str(dsl_version()).startswith("4.9."):
        (source := library.with_name("raise.c")).write_text(_RAISE_CUDA_ERROR)
        inputs += (source,)
    command = [*compiler, "-shared", "-fPIC", "-s", "-o", library, *inputs, runtime]
    linker = subprocess.run(command, cwd=library.parent, capture_output=True, text=True, errors="replace")
    if linker.returncode != 0:
        complaint = " ".join(linker.stderr.split())[:300] or f"status {linker.returncode}"
        raise OSError(
            f"{shlex.join(compiler)!r} could not link a kernel in {library.parent.parent} ({complaint}); "
            "make room there, or set CC to a C compiler that works"
        )


@contextlib.contextmanager
def _collector_paused() -> Iterator[None]:
    """The DSL makes so many objects that Python would search all of torch's for cycles, several times."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def build(variant: AnyVariant, arch: str, library: Path) -> None:
    with _collector_paused():
        from qmm.backends.cute.common.entry import compile_object

        compile_object(variant, arch, library.with_suffix(".o"))
    link(library, library.with_suffix(".o"))
