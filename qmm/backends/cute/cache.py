"""Compiled kernels on disk. Compiling needs the CuTe DSL and no GPU; loading needs a GPU and no DSL.

An entry is one file, so that one rename publishes it: a shared library, then a line of JSON, then a digest of both.
"""

import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import os
import platform
import tempfile
import threading
from collections.abc import Callable
from pathlib import Path

from qmm.backends.cute import toolchain
from qmm.backends.cute.kernels.variants import Variant
from qmm.errors import UnsupportedError

_PACKAGE = Path(__file__).parents[2]
_SOURCES = (
    "backends/cute/kernels/**/*.py",
    "layouts/fragments.py",
    "layouts/groups.py",
    "layouts/rows.py",
    "elements.py",
    "formats.py",
)
_DIGEST_BYTES = hashlib.sha256().digest_size
_compiling = threading.Lock()  # the DSL keeps its state in globals


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qmm"
    return Path(os.environ.get("QMM_CACHE_DIR") or default).expanduser().absolute()


@functools.cache
def _source_digest() -> str:
    files = [path for pattern in _SOURCES for path in sorted(_PACKAGE.glob(pattern))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()


def path(variant: Variant, arch: str) -> Path:
    key = hashlib.sha256(f"{_source_digest()} {variant!r} {arch} {platform.machine()}".encode()).hexdigest()
    return directory() / f"{variant.name}-{variant.encoding.format}-{arch}-{key[:24]}.so"


@functools.cache
def _ffi_version() -> str:
    return importlib.metadata.version("apache-tvm-ffi")


def holds(variant: Variant, arch: str) -> bool:
    """Whether the entry is there, whole, and built for this FFI's ABI."""
    entry = path(variant, arch)
    try:
        content = entry.read_bytes()
    except OSError:
        return False
    body, digest = content[:-_DIGEST_BYTES], content[-_DIGEST_BYTES:]
    if hashlib.sha256(body).digest() != digest:
        return False
    try:
        record = json.loads(body.rpartition(b"\n")[2])
        return bool(record["name"] == entry.name and record["ffi"].split(".")[:2] == _ffi_version().split(".")[:2])
    except (ValueError, KeyError):  # another program's record
        return False


def missing_runtime() -> str | None:
    if importlib.util.find_spec("tvm_ffi") is None:
        return "apache-tvm-ffi is not installed; install qmm's cute extra"
    return None


def missing_compiler() -> str | None:
    return toolchain.missing()


def ensure(variant: Variant, arch: str) -> Path:
    """The entry's path, after building it if it is missing or damaged."""
    entry = path(variant, arch)
    with _compiling:
        if not holds(variant, arch):
            if reason := missing_compiler():
                raise UnsupportedError(f"{entry.name} is not in {entry.parent}, and {reason}")
            try:
                _build(variant, arch, entry)
            except OSError as error:
                if error.errno is None:  # the linker's, which says what to do
                    raise
                raise OSError(
                    f"cannot write to {entry.parent} ({error.strerror}); "
                    "set QMM_CACHE_DIR to a writable folder with room"
                ) from error
    return entry


def _build(variant: Variant, arch: str, entry: Path) -> None:
    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent, prefix=".building-") as folder:
        library = Path(folder, "kernel.so")
        toolchain.build(variant, arch, library)
        record = {"name": entry.name, "variant": repr(variant), "dsl": toolchain.dsl_version(), "ffi": _ffi_version()}
        body = library.read_bytes() + b"\n" + json.dumps(record).encode()
        library.write_bytes(body + hashlib.sha256(body).digest())
        library.replace(entry)


@functools.cache
def _open_cuda_runtime() -> ctypes.CDLL:
    """Entries leave the CUDA runtime's symbols open, so that they use the copy that torch does."""
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cudart").abs_path, ctypes.RTLD_GLOBAL)


@functools.cache
def load(variant: Variant, arch: str) -> Callable[..., None]:
    import tvm_ffi

    entry = ensure(variant, arch)
    _open_cuda_runtime()
    try:
        function: Callable[..., None] = tvm_ffi.load_module(str(entry)).qmm
    except RuntimeError as error:
        raise OSError(
            f"cannot load {entry} ({' '.join(str(error).split())}); delete it if another system built it, "
            "or set QMM_CACHE_DIR to a folder that is not mounted noexec"
        ) from error
    return function
