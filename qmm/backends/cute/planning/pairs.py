"""The pairs of weight and activation formats that each architecture multiplies."""

from qmm.backends.base import Problem
from qmm.elements import E4M3, E5M2, INT4, INT8
from qmm.errors import UnsupportedError
from qmm.formats import FORMATS
from qmm.layouts.groups import TILE_K, is_block_scaled_pair

_LONGEST_SUM = 2**31 // (128 * 128) - 1


def _scales_in_mainloop(problem: Problem) -> bool:
    return problem.encoding.scale_dtype is not None and problem.encoding.kind.rounded_to is None


def is_unpromoted(problem: Problem) -> bool:
    """Whether Hopper keeps FP8 sums in the MMA's accumulators, which leaves no place to apply a K tile's scales."""
    if not problem.fast or problem.act != "fp8" or problem.target.capability != 90 or problem.act_group is not None:
        return False
    element, encoding = problem.weight.kind.element, problem.encoding
    return not encoding.sparse and (_scales_in_mainloop(problem) or element in (INT4, E4M3))


def promotes(problem: Problem) -> bool:
    return problem.act == "fp8" and not is_unpromoted(problem)


def given_up(problem: Problem) -> tuple[str, ...]:
    if not is_unpromoted(problem):
        return ()
    return "FP8 sums are not promoted to fp32", *["weights are rounded to FP8"] * _scales_in_mainloop(problem)


def _check_sum_fits(problem: Problem) -> None:
    k = problem.weight.k
    if problem.act == "int8" and problem.act_group is None and not _scales_in_mainloop(problem) and k > _LONGEST_SUM:
        raise UnsupportedError(f"K must be at most {_LONGEST_SUM:,} for int8 sums to fit 32 bits, got {k}")


def is_byte_pair(problem: Problem) -> bool:
    """Whether an 8-bit `mma.sync` takes the pair, with any scales applied after each K tile."""
    encoding, element = problem.encoding, problem.weight.kind.element
    if encoding.sparse or encoding.group != TILE_K or encoding.offset_dtype is not None:
        return False
    if problem.act == "int8":
        return encoding.format == "int4" or (element == INT8 and not encoding.zeros)
    return problem.act == "fp8" and problem.target.capability >= 89 and encoding.format in ("int4", "int4_fp8", "fp8")


def _check_hopper_pair(problem: Problem) -> None:
    if is_unpromoted(problem) and _scales_in_mainloop(problem):
        return
    encoding, weight = problem.encoding, problem.weight
    element, whole_tiles = encoding.kind.element, encoding.group == TILE_K and encoding.offset_dtype is None
    if problem.act == "fp8" and element in (INT4, E4M3) and encoding.kind.scale != "e8m0" and whole_tiles:
        return
    is_mxfp4 = encoding.format == "mxfp4" and encoding.scale_dtype is not None and not encoding.block_scaled
    # An expert has too few rows to repay both the longer decoder and the promotion.
    if problem.act == "fp8" and is_mxfp4 and problem.act_group is None and not problem.grouped:
        return
    if problem.act == "int8" and element == INT8 and not encoding.sections and problem.act_group is None:
        return
    raise UnsupportedError(
        "the pairs are int4, int4_fp8 or fp8 weights in groups that are multiples of 128 and without offsets with "
        "act='fp8', dense mxfp4 with act='fp8' by token, and symmetric int8 weights by channel or tensor with "
        f"act='int8', got {weight.format} with group_size={weight.group_size!r} and act={problem.act!r}"
    )


def _check_sm120_pair(problem: Problem) -> None:
    encoding, weight, act = problem.encoding, problem.weight, FORMATS[str(problem.act)]
    if is_block_scaled_pair(weight.kind, act):
        if not encoding.block_scaled:
            raise UnsupportedError(f"the weight was packed with act={weight.act!r}; repack with act={act.name!r}")
        return
    if is_byte_pair(problem):
        return
    plain_fp8 = all(kind.element in (E4M3, E5M2) and kind.scale == "float" for kind in (weight.kind, act))
    if not plain_fp8 or encoding.group != TILE_K:
        raise UnsupportedError(
            "the pairs are nvfp4 with nvfp4, mxfp4 with mxfp4, any MX weight with MXFP6 or MXFP8, and in groups that "
            "are multiples of 128 and without offsets, FP8 weights with FP8, int4 or int4_fp8 with fp8, and int4 or "
            "symmetric int8 with int8, "
            f"got {weight.format} with group_size={weight.group_size!r} and act={act.name!r}"
        )


def _check_sparse_pair(problem: Problem) -> None:
    encoding, weight, capability = problem.encoding, problem.weight, problem.target.capability
    kind, act = weight.kind, FORMATS.get(str(problem.act))
    plain_fp8 = kind.name == problem.act == "fp8"
    if act is None and kind.scale == "float" and encoding.group >= 32:
        return
    if capability == 90 and plain_fp8 and encoding.group == TILE_K:
        return
    if capability >= 120 and act is not None:
        scaled = is_block_scaled_pair(kind, act) and kind.sparse_unit == act.sparse_unit
        by_channel = plain_fp8 and encoding.scale_dtype is None and problem.act_group is None
        if (scaled and problem.act_group == weight.group_size) or by_channel:
            return
    pairs = {
        90: ", and fp8 with act='fp8'",
        120: ", nvfp4 with nvfp4, mxfp4 with mxfp4, MXFP6 or MXFP8 with either, and fp8 by channel with act='fp8'",
    }.get(min(capability, 120), "")
    raise UnsupportedError(
        f"the sparse weights on {problem.target.arch} are int4, int8 or FP8 in groups that are multiples of 32 with "
        f"16-bit activations{pairs}, "
        f"got {weight.format} with group_size={weight.group_size!r} and act={problem.act or 'none'!r}"
    )


def check(problem: Problem) -> None:
    """Raise the reason if no kernel serves a problem."""
    if problem.weight.sparse:
        _check_sparse_pair(problem)
    elif problem.act is not None and problem.target.capability == 90:
        _check_hopper_pair(problem)
    elif problem.act is not None and problem.target.capability >= 120:
        _check_sm120_pair(problem)
    elif problem.act is not None and not is_byte_pair(problem):
        fp8 = ", and int4, int4_fp8 or fp8 with act='fp8'" * (problem.target.capability >= 89)
        raise UnsupportedError(
            f"the pairs on {problem.target.arch} are int4 or symmetric int8 weights with act='int8'{fp8}, in groups "
            "that are multiples of 128 and without offsets, "
            f"got {problem.weight.format} with group_size={problem.weight.group_size!r} and act={problem.act!r}"
        )
    _check_sum_fits(problem)
