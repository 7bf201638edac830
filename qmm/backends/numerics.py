"""`precision` and `batch_invariant`: what a caller allows and asks of a product's bits."""

import dataclasses
import os

from qmm.backends.base import Plan, Problem
from qmm.errors import HALF_DTYPES, check_choice
from qmm.formats import FORMATS

_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}
# On Hopper, quantizing costs what FP8 saves on this many features, and its launch what FP8 saves on this many products.
_QUANTIZER_FEATURES, _QUANTIZER_LAUNCH = 1350, 3.4e9
_ROUNDED_IN_A_LAUNCH = 2**24  # Rounding this many weights costs what a quantizer's launch does.


def is_fast(precision: str | None) -> bool:
    """By `precision`, else by QMM_PRECISION."""
    source = "QMM_PRECISION" if precision is None else "precision"
    value = (os.environ.get(source, "").strip().lower() or "exact") if precision is None else precision
    check_choice(source, value, ("exact", "fast"))
    return value == "fast"


def is_invariant(batch_invariant: bool | None) -> bool:
    """By `batch_invariant`, else by QMM_BATCH_INVARIANT."""
    if batch_invariant is not None:
        check_choice("batch_invariant", batch_invariant, (False, True))
        return batch_invariant
    value = os.environ.get("QMM_BATCH_INVARIANT", "").strip().lower()
    if value not in _SWITCH:
        raise ValueError(f"QMM_BATCH_INVARIANT must be 0 or 1, got {value!r}")
    return _SWITCH[value]


def applied(problem: Problem, precision: str | None = None, batch_invariant: bool | None = None) -> Problem:
    fast, invariant = is_fast(precision) and problem.act is not None, is_invariant(batch_invariant)
    return dataclasses.replace(problem, fast=fast, invariant=invariant) if fast or invariant else problem


def needs_fp8_mma(problem: Problem) -> bool:
    """A 16-bit MMA has to round each `int4_fp8` weight. On Hopper that takes twice as long as reading the weight."""
    weight, is_hopper = problem.weight, problem.target.capability == 90
    count = weight.n * weight.k * min(problem.m, weight.experts or 1)
    return is_hopper and weight.kind.rounded_to is not None and count >= _ROUNDED_IN_A_LAUNCH and not problem.by_slot


def _has_few_rows(problem: Problem) -> bool:
    """Then quantizing costs more than narrow activations save."""
    most = (96 if problem.grouped else 64) if problem.weight.kind.element.bits == 4 else 32
    saved = problem.m * problem.weight.k * (problem.weight.n - _QUANTIZER_FEATURES)
    is_small = problem.target.capability == 90 and not problem.grouped and saved < _QUANTIZER_LAUNCH
    return (is_small or problem.m <= most * (problem.spec.experts or 1)) and not problem.invariant


def alternatives(problem: Problem) -> list[str | None]:
    """The values of `Plan.act` to try under "fast", from the fastest. The first that is not emulated is taken."""
    if not problem.fast or problem.act is None or problem.quantized_already:
        return []
    plain = ["none"] * (problem.dtype in HALF_DTYPES)
    if plain and _has_few_rows(problem) and not needs_fp8_mma(problem):
        return [*plain]
    # FP8 is too coarse to stand in for int8, and a calibrated scale that names no format would be taken for its own.
    is_ambiguous = problem.spec.act is None and problem.spec.act_scale is not None
    narrow = ["fp8"] * (problem.act != "fp8" and not FORMATS[problem.act].element.is_integer and not is_ambiguous)
    return [None, *narrow, *plain]


def with_act(problem: Problem, act: str | None) -> Problem:
    if act is None:
        return problem
    return dataclasses.replace(problem, act=None if act == "none" else act, act_group=None, fast=act != "none")


def as_planned(problem: Problem, plan: Plan) -> Problem:
    """What a plan's backend is to be given."""
    return with_act(problem, plan.act)
