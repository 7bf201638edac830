"""The folder that holds compiled CuTe kernels, the passes of trials, and the records of `qmm tune`."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Iterator
from pathlib import Path

_KERNEL_PACKAGES = ("backends", "instructions", "layouts")


def directory() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "qmm"
    return Path(os.environ.get("QMM_CACHE_DIR") or default).expanduser().absolute()


@contextlib.contextmanager
def writing() -> Iterator[None]:
    try:
        directory().mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        if error.errno is None:  # one that already says what to do, such as the linker's
            raise
        raise OSError(
            f"cannot write to {directory()} ({error.strerror}); set QMM_CACHE_DIR to a writable folder with room"
        ) from error


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]


@functools.cache
def revision(backend: str) -> str:
    """What must stay the same for a finding about a backend's kernels to hold: their source, and Triton's release."""
    files = sorted(file for name in _KERNEL_PACKAGES for file in (Path(__file__).parents[1] / name).rglob("*.py"))
    source = hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
    return f"{source} {triton_release()}" if backend == "triton" else source


def triton_release() -> tuple[int, ...]:
    import triton  # Its distribution has several names.

    return tuple(map(int, triton.__version__.split(".")[:2]))
