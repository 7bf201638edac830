"""Launching the activation quantizer."""

import functools

import torch

from qmm.backends.base import Problem, Target
from qmm.backends.triton.kernels.variants import Operand, Quantizer
from qmm.backends.triton.programs import Pointer, Program, machine
from qmm.formats import FORMATS, round_up
from qmm.tensors.activations import SCALE_TILE, Activations


def operand(format: str, group: int | None) -> Operand:
    kind = FORMATS[format]
    scale = None if group is None else "float32" if kind.scale == "float" else kind.scale
    return Operand(kind.element, scale, group or 0)


def scale_pointer(tokens: Operand) -> Pointer | None:
    return None if tokens.scale is None else Pointer(torch.float32 if tokens.scale == "float32" else torch.uint8)


@functools.lru_cache(maxsize=256)
def program(
    format: str, group: int | None, natural: bool, dtype: torch.dtype, k: int, calibrated: bool, target: Target
) -> Program:
    width, warps = (2048, 4) if k <= 2048 else (4096, 8) if k <= 4096 else (8192, 8)
    tokens, scale = operand(format, group), Pointer(torch.float32, aligned=False) if calibrated else None
    pointers = (Pointer(dtype), scale, Pointer(torch.uint8), Pointer(torch.float32), scale_pointer(tokens))
    variant = Quantizer(machine(target), tokens, natural, calibrated, width)
    return Program("quantize.quantize", (*pointers, "i64", "i32", "i32", "i32"), variant, warps, 1, target)


def programs(problem: Problem) -> list[Program]:
    """The quantizers that a product with an `act` can launch: with a calibrated scale, and without."""
    assert problem.act is not None
    layout = (problem.act, problem.act_group, problem.spec.sparse)
    return [program(*layout, problem.dtype, problem.spec.k, calibrated, problem.target) for calibrated in (False, True)]


def quantize(a: torch.Tensor, stride: int, calibrated: torch.Tensor | None, out: Activations, target: Target) -> None:
    """`a` is as a `Launcher` takes it, and `calibrated` a scalar or one value a token."""
    m, k = out._token_scales.numel(), a.shape[-1]
    launch = program(out.format, out.group_size, out._natural, a.dtype, k, calibrated is not None, target)
    rows = round_up(m, SCALE_TILE) if FORMATS[out.format].scale != "float" else m
    step = 0 if calibrated is None else min(calibrated.ndim, 1)
    calibrated = calibrated if calibrated is None else calibrated.contiguous()
    launch((rows, 1, 1), a, calibrated, out._codes, out._token_scales, out._group_scales, stride // 8, step, m, k)
