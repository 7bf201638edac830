"""Launching the kernels that quantize and widen activations."""

import functools

import torch

from qmm.backends import conversions
from qmm.backends.base import Input, Plan, Problem, Target
from qmm.backends.conversions import Conversion, Converter
from qmm.backends.triton.kernels.variants import Operand, Quantizer
from qmm.backends.triton.programs import Pointer, Program, machine
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.tensors.activations import SCALE_TILE, Activations

_NARROWEST = 2048  # The columns of a step with few of them, and of a program that widens.


def operand(format: str, group: int | None) -> Operand:
    kind = FORMATS[format]
    scale = None if group is None else "float32" if kind.scale == "float" else kind.scale
    return Operand(kind.element, scale, group or 0)


def scale_pointer(tokens: Operand) -> Pointer | None:
    return None if tokens.scale is None else Pointer(torch.float32 if tokens.scale == "float32" else torch.uint8)


@functools.lru_cache(maxsize=256)
def program(conversion: Conversion, k: int, calibrated: bool, target: Target) -> Program:
    dtype, format, group, natural, widens = conversion
    width, warps = (_NARROWEST, 4) if k <= _NARROWEST or dtype is None else (4096, 8) if k <= 4096 else (8192, 8)
    tokens, scale = operand(format, group), Pointer(torch.float32, aligned=False) if calibrated else None
    variant, out = Quantizer(machine(target), tokens, natural, calibrated, width, widens), Pointer(torch.bfloat16)
    if dtype is None:
        arguments = (Pointer(torch.uint8), scale_pointer(tokens), out, "i32", "i32")
        return Program("quantize.widen", arguments, variant, warps, 1, target)
    codes, scales = (out, None) if widens else (Pointer(torch.uint8), scale_pointer(tokens))
    pointers = (Pointer(dtype), scale, codes, Pointer(torch.float32), scales)
    return Program("quantize.quantize", (*pointers, "i64", "i32", "i32", "i32"), variant, warps, 1, target)


def programs(problem: Problem, plan: Plan) -> list[Program]:
    """Those that can run ahead of a product: with a calibrated scale, and without."""
    if (conversion := conversions.of(problem, plan)) is None:
        return []
    choices = (False,) if conversion.dtype is None else (False, True)
    return [program(conversion, problem.weight.k, calibrated, problem.target) for calibrated in choices]


def converter(conversion: Conversion, target: Target) -> Converter:
    is_padded = FORMATS[conversion.format].scale != "float" and not conversion.widens

    def convert(a: Input, stride: int, scale: torch.Tensor | None, out: Activations, live_rows: int) -> None:
        m, k = len(out._codes), out._k
        launch = program(conversion, k, scale is not None, target)
        if isinstance(a, Activations):
            return launch((m, ceil_div(k, _NARROWEST), 1), a._codes, a._group_scales, out._codes, m, k)
        rows, step = round_up(m, SCALE_TILE) if is_padded else m, 0 if scale is None else min(scale.ndim, 1)
        return launch((rows, 1, 1), a, scale, out._codes, out._token_scales, out._group_scales, stride // 8, step, m, k)

    return convert
