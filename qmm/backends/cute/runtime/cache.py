"""Compiled kernels on disk. Compiling needs the CuTe DSL and no GPU; loading needs a GPU and no DSL.

An entry is one file, so that one rename publishes it: a shared library, then a line of JSON, then a digest of both.
"""

import ast
import contextlib
import ctypes
import functools
import hashlib
import importlib.metadata
import importlib.util
import json
import platform
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path

from qmm.backends.base import announce_compile
from qmm.backends.cute.runtime import toolchain
from qmm.backends.cute.runtime.toolchain import AnyVariant
from qmm.backends.disk import directory, writing
from qmm.errors import UnsupportedError

_ROOT = Path(__file__).parents[4]
_DIGEST_BYTES = hashlib.sha256().digest_size
_found: set[tuple[AnyVariant, str, Path]] = set()
_compiling = threading.Lock()  # the DSL keeps its state in globals


@functools.cache
def _imports(module: str) -> tuple[bytes, list[str]]:
    """A module's source and what it imports from qmm; nothing if the name is not a module's."""
    stem = _ROOT / module.replace(".", "/")
    source = next((x.read_bytes() for x in (stem.with_suffix(".py"), stem / "__init__.py") if x.is_file()), b"")
    found = [node for node in ast.parse(source).body if isinstance(node, ast.ImportFrom)]
    names = [name for node in found for alias in node.names for name in (node.module, f"{node.module}.{alias.name}")]
    return source, [name for name in names if name and name.startswith("qmm.")]


def sources(module: str) -> list[str]:
    """The modules that a kernel is compiled from: its own, the entry point's, and all that those import."""
    modules = [module, "qmm.backends.cute.common.entry"]
    for name in modules:
        modules += [other for other in dict.fromkeys(_imports(name)[1]) if other not in modules and _imports(other)[0]]
    return modules


@functools.cache
def _source_digest(module: str) -> str:
    return hashlib.sha256(b"".join(_imports(name)[0] for name in sources(module))).hexdigest()


def _builds() -> tuple[int, ...]:
    """The CUDA major releases whose entries serve here: the local compiler's, else any that the driver loads."""
    return toolchain.loadable_builds() if toolchain.missing() else (toolchain.dsl_build(),)


def path(variant: AnyVariant, arch: str, build: int | None = None) -> Path:
    identity = f"{_source_digest(variant.module)} {variant!r} {arch} {platform.machine()}"
    key = hashlib.sha256(identity.encode()).hexdigest()
    return directory() / f"{variant.name}-{variant.format}-{arch}-cu{build or _builds()[0]}-{key[:24]}.so"


@functools.cache
def _ffi_version() -> str:
    return importlib.metadata.version("apache-tvm-ffi")


def _is_whole(entry: Path) -> bool:
    """Whether the entry is there, undamaged, and built for this FFI's ABI."""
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


def _find(variant: AnyVariant, arch: str) -> Path | None:
    return next(filter(_is_whole, (path(variant, arch, build) for build in _builds())), None)


def holds(variant: AnyVariant, arch: str) -> bool:
    return _find(variant, arch) is not None


def has_held(variant: AnyVariant, arch: str) -> bool:
    """`holds`, for planning, which asks hundreds of times: an entry that was once found whole is not read again."""
    key = (variant, arch, directory())
    if key not in _found and holds(variant, arch):
        _found.add(key)
    return key in _found


def missing_runtime() -> str | None:
    if importlib.util.find_spec("tvm_ffi") is None:
        return "apache-tvm-ffi is not installed; install qmm's cute extra"
    return None


def missing_compiler() -> str | None:
    return toolchain.missing()


@contextlib.contextmanager
def lock() -> Iterator[None]:
    """Held by a process that compiles many kernels, so that others wait for them instead of compiling them too."""
    import filelock

    with writing(), filelock.FileLock(directory() / ".lock"):
        yield


def ensure(variant: AnyVariant, arch: str) -> Path:
    """The entry's path, after building it if it is missing or damaged."""
    with _compiling:
        if found := _find(variant, arch):
            return found
        entry = path(variant, arch)
        if reason := missing_compiler():
            raise UnsupportedError(f"{entry.name} is not in {entry.parent}, and {reason}")
        with writing():
            _build(variant, arch, entry)
    return entry


def _build(variant: AnyVariant, arch: str, entry: Path) -> None:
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
def load(variant: AnyVariant, arch: str) -> Callable[..., None]:
    import tvm_ffi

    if not holds(variant, arch) and not missing_compiler():
        announce_compile(f"a CuTe {variant.name} kernel for {variant.format}")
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
