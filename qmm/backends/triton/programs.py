"""Compiling and launching a Triton kernel from a stated signature.

Triton's own launcher specialises on the values of arguments. Stating the signature keeps sizes run-time values, and
lets a kernel be compiled for any architecture with no GPU, into the cache entry that a later launch finds.
"""

import functools
import importlib
import os
from dataclasses import dataclass, is_dataclass
from typing import Any

import torch

from qmm.backends.base import Target
from qmm.backends.triton.kernels.variants import Machine, Product, Quantizer, Summation

_POINTERS = {
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.float32: "*fp32",
    torch.uint8: "*u8",
    torch.int32: "*i32",
}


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
    variant: Product | Quantizer | Summation
    warps: int
    stages: int
    target: Target

    @functools.cached_property
    def function(self) -> Any:
        module, name = self.kernel.split(".")
        return getattr(importlib.import_module(f"qmm.backends.triton.kernels.{module}"), name)

    def compile(self) -> Any:
        return self.function if self.variant.machine.interpreted else _compile(self)

    @functools.cached_property
    def _runnable(self) -> Any:
        return self.compile()

    def __call__(self, grid: tuple[int, int, int], *arguments: torch.Tensor | int | None) -> None:
        self._runnable[grid](*arguments, self.variant)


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


@functools.cache
def _compile(program: Program) -> Any:
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.compiler import ASTSource

    *names, last = program.function.arg_names
    signature, constants, hints = {}, {last: _Constants(program.variant)}, {}
    for index, (name, kind) in enumerate(zip(names, program.arguments, strict=True)):
        signature[name] = _POINTERS[kind.dtype] if isinstance(kind, Pointer) else kind or "constexpr"
        if kind is None:
            constants[name] = None  # type: ignore[assignment]
        elif isinstance(kind, Pointer) and kind.aligned:
            hints[(index,)] = [["tt.divisibility", 16]]
    source = ASTSource(program.function, signature | {last: "constexpr"}, constants, hints)
    options: dict[str, int] = {"num_warps": program.warps, "num_stages": program.stages}
    arch = program.target.arch
    if arch.startswith("sm_"):
        options["launch_pdl"] = program.variant.machine.dependent_launch
        if isinstance(product := program.variant, Product) and product.can_fold and program.warps == 8:
            # Its second loop would take it just past what lets two blocks share an SM.
            options["maxnreg"] = 128 if product.tile_m * product.tile_n <= 128 * 128 else 255
        return triton.compile(source, GPUTarget("cuda", int(arch[3:]), 32), options)
    return triton.compile(source, GPUTarget("hip", arch, 64 if arch.startswith("gfx9") else 32), options)
