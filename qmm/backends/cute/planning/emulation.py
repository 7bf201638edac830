"""The choice between a pair's own MMA and the weight-only kernels on `Widened` activations."""

import functools

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.backends.cute.planning import pairs, planner
from qmm.backends.numerics import needs_fp8_mma
from qmm.errors import UnsupportedError
from qmm.formats import FORMATS
from qmm.layouts.groups import is_block_scaled_pair


@functools.lru_cache(maxsize=256)
def _is_lacking(problem: Problem) -> bool:
    try:
        pairs.check(problem)
    except UnsupportedError:
        return True
    return False


def _is_left_to_triton(problem: Problem) -> bool:
    """Triton has SM120's block-scaled MMA for any packing, and large tiles for sparse weights on every card."""
    capability, weight = problem.target.capability, problem.weight
    if weight.sparse:
        return capability != 90
    return capability >= 120 and is_block_scaled_pair(weight.kind, FORMATS[str(problem.act)]) and _is_lacking(problem)


def applies(problem: Problem, kernel: str | None) -> bool:
    """Whether a kernel emulates the problem's pair. `mma` has only 16-bit MMAs, so it emulates every pair."""
    if problem.act is None or _is_lacking(problem.with_m(1).emulation()) or _is_left_to_triton(problem.with_m(1)):
        return False
    return (kernel == Mma.name and not problem.invariant) or _is_lacking(problem.with_m(1))


def _beats_the_pair(problem: Problem, kernel: Variant) -> bool:
    """`mma` does if it saves the quantizer's launch. Against Hopper's FP8 kernels, its gain is a faster decoder."""
    if kernel.name == Mma.name and problem.act == "fp8" and problem.target.capability == 90:
        if problem.weight.kind.element.bits == 8 and not problem.grouped:
            return False
        return not problem.quantized_already or kernel.reads_codes
    return kernel.quantizer is not None


def rank(problem: Problem, config: Config) -> list[Tiling]:
    """`planner.rank`, or first `mma`, where that is the best weight-only kernel and beats the pair's own."""
    if applies(problem, config.kernel):
        return planner.rank(problem.emulation(), config)
    tilings = planner.rank(problem, config)
    if config == Config() and applies(problem, Mma.name) and not (problem.weight.sparse or needs_fp8_mma(problem)):
        emulated = planner.rank(problem.emulation(), config)
        if _beats_the_pair(problem, planner.variant(problem.emulation(), emulated[0])):
            return [tiling for tiling in emulated if tiling.kernel == Mma.name] + tilings
    return tilings


def supported(problem: Problem) -> list[Tiling]:
    return planner.supported(problem.emulation() if applies(problem, None) else problem)
