"""The kernels that prepare a product's activations, as both backends are asked for them.

A pair of formats that has no MMA is emulated. Its activations are written as bf16 values, each an element times its
group's scale, and a weight-only kernel multiplies those and applies the token's scale.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch

from qmm.backends.base import Input, Plan, Problem
from qmm.tensors.activations import Activations, GivenCodes


class Conversion(NamedTuple):
    dtype: torch.dtype | None  # That of the tensor which is quantized, or None if `Activations` are widened.
    format: str
    group: int | None
    natural: bool  # The order of the codes.
    widens: bool  # Whether the result is `Widened`.


# It takes `a` and its stride as a `Launcher` does, any calibrated scale as a contiguous tensor, and the result.
# Last comes the address of an int32 count of rows, past which it need write nothing, or 0.
Converter = Callable[[Input, int, torch.Tensor | None, Activations, int], None]
Packer = Callable[[GivenCodes, Activations], None]


def of(problem: Problem, plan: Plan) -> Conversion | None:
    """What runs ahead of a plan's product."""
    widens = plan.emulated and plan.backend != "reference" and not plan._reads_codes
    if problem.act is None or plan.quantizes or (problem.quantized_already and not widens):
        return None
    if problem.quantized_already:
        return Conversion(None, problem.act, problem.act_group, problem.spec.sparse, True)
    return Conversion(problem.dtype, problem.act, problem.act_group, problem.spec.sparse or widens, widens)
