"""Compiling and launching a Triton kernel from a stated signature.

Triton's own launcher specialises on the values of arguments. Stating the signature keeps sizes run-time values, and
lets a kernel be compiled for any architecture with no GPU, into the cache entry that a later launch finds.
"""

import errno
import functools
import importlib
import json
import os
import subprocess
from collections.abc import Callable
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch

from qmm.backends.base import Target, announce_compile
from qmm.backends.triton.kernels.variants import Machine, Product

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int32: "*i32",
}
_UNWRITABLE = (errno.EACCES, errno.EROFS, errno.ENOSPC, errno.EDQUOT, errno.ENOTDIR)


def interpreting() -> bool:
    return os.environ.get("TRITON_INTERPRET", "0").lower() in ("1", "true", "on", "yes", "y")


def machine(target: Target) -> Machine:
    return Machine(True, 0) if interpreting() else Machine(False, target.capability)


@dataclass(frozen=True)
class Pointer:
    dtype: torch.dtype
    aligned: bool = True  # to 16 bytes


@dataclass(frozen=True)
class Program:
    kernel: str  # "module.function" in `kernels`
    arguments: tuple[Pointer | str | None, ...]  # a string is an integer type, and None an argument that is None
    variant: Any  # a frozen dataclass with a `machine`
    warps: int
    stages: int
    target: Target

    @functools.cached_property
    def function(self) -> Any:
        module, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"qmm.backends.triton.kernels.{module}"), name)

    def is_compiled(self) -> bool:
        try:
            self.compile(_refuse_to_compile)
        except _NotCached:
            return False
        return True

    def compile(self, on_miss: Callable[[], None] = lambda: None) -> Any:
        """`on_miss` is called first if Triton's cache lacks the kernel."""
        try:
            if self not in _compiled:
                _compiled[self] = self.function if self.variant.machine.interpreted else _compile(self, on_miss)
            return _compiled[self]
        except json.JSONDecodeError as error:
            raise OSError(f"an entry of Triton's cache is damaged; delete {_cache_folder()}") from error
        except OSError as error:
            if error.errno not in _UNWRITABLE:
                raise
            raise OSError(
                f"Triton cannot write to {_cache_folder()} ({error.strerror}); "
                "set TRITON_CACHE_DIR to a writable folder with room"
            ) from error

    @functools.cached_property
    def _runnable(self) -> Any:
        kernel = self.compile(lambda: announce_compile(f"Triton's {self.kernel.partition('.')[2]} kernel"))
        if not self.variant.machine.interpreted:
            _load(kernel)
        return kernel

    def __call__(self, grid: tuple[int, int, int], *arguments: torch.Tensor | int | None) -> None:
        if not self.variant.machine.interpreted:
            # Given a tensor, Triton asks the driver about it, which fails for what cudaMallocAsync gives a graph.
            arguments = tuple(x.data_ptr() if isinstance(x, torch.Tensor) else x for x in arguments)
        self._runnable[grid](*arguments, self.variant)


_compiled: dict[Program, Any] = {}


class _NotCached(Exception):
    pass


def _refuse_to_compile() -> None:
    raise _NotCached


def _cache_folder() -> str:
    import triton

    return str(triton.knobs.cache.dir)


def _load(kernel: Any) -> None:
    """Triton builds its launcher from C at this point, unless its cache has it."""
    try:
        kernel[1, 1, 1]
    except (FileNotFoundError, subprocess.CalledProcessError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and "C compiler" not in str(error):
            raise
        raise OSError(
            "Triton could not build its launcher; install a C compiler and Python's headers "
            "(such as gcc and python3-dev), or set CC"
        ) from error


@dataclass(frozen=True)
class _Constants:
    """A variant whose attributes are `tl.constexpr`s, as Triton's compiler needs them to be."""

    _variant: object

    def __getattr__(self, name: str) -> Any:
        import triton.language as tl

        if name.startswith("_"):
            raise AttributeError(name)
        value = getattr(self._variant, name)
        return tl.constexpr(_Constants(value) if is_dataclass(value) else value)


def _compile(program: Program, on_miss: Callable[[], None]) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    class Source(ASTSource):  # type: ignore[misc]
        def make_ir(self, *arguments: Any) -> Any:
            on_miss()
            return super().make_ir(*arguments)

    *names, last = program.function.arg_names
    signature, constants, hints = {}, {last: _Constants(program.variant)}, {}
    for index, (name, kind) in enumerate(zip(names, program.arguments, strict=True)):
        signature[name] = _POINTERS[kind.dtype] if isinstance(kind, Pointer) else kind or "constexpr"
        if kind is None:
            constants[name] = None  # type: ignore[assignment]
        elif isinstance(kind, Pointer) and kind.aligned:
            hints[(index,)] = [["tt.divisibility", 16]]
    source = Source(program.function, signature | {last: "constexpr"}, constants, hints)
    options: dict[str, int] = {"num_warps": program.warps, "num_stages": program.stages}
    arch = program.target.arch
    if arch.startswith("sm_"):
        options["launch_pdl"] = program.variant.machine.dependent_launch
        if isinstance(product := program.variant, Product) and product.can_fold and program.warps == 8:
            # Its second loop would take it just past what lets two blocks share an SM.
            options["maxnreg"] = 128 if product.tile_m * product.tile_n <= 128 * 128 else 255
        return triton.compile(source, GPUTarget("cuda", int(arch[3:]), 32), options)
    return triton.compile(source, GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32), options)
