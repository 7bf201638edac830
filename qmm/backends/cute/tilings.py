"""What each CuTe kernel accepts. A tiling that passes `settle` compiles, and fits the card."""

import dataclasses
import functools
import itertools
from typing import NamedTuple

from qmm.backends.base import Problem, Target
from qmm.backends.candidates import Tiling, TooLarge, require, require_kernel_input, require_shared_memory
from qmm.backends.cute.kernels.sm90.variants import LARGEST_CLUSTER, Direct, Wgmma
from qmm.backends.cute.kernels.variants import RESERVED_SHARED_BYTES, BlockScaled, Mma, Multistage, Variant, WarpTiled
from qmm.elements import E4M3, E5M2, INT4, INT8
from qmm.errors import UnsupportedError, one_of
from qmm.formats import BLOCK, FORMATS, ceil_div, round_up
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K, is_block_scaled_pair
from qmm.tensors.packed import dtype_name

BESIDE_ANOTHER = -1  # as stages: what fits half an SM, so that the next launch can start beside this one
MOST_PARTS = 16  # of a split through partial sums
_LONGEST_INT8_SUM = 2**31 // (128 * 128) - 1
# The values of tile_m, tile_n, tile_k and warps. Not every combination works.
_SPACES = {
    "mma": ((2, 4, 8, 16, 24, 32), (16, 32, 48, 64), (TILE_K,), (1, 2, 4, 8, 16)),
    "multistage": ((16, 32, 64, 128), (64, 128, 256), (CHUNK_K,), (4, 8)),
    "wgmma": ((8, *range(16, 257, 16), 288, 320), (64, 128, 192, 256), (TILE_K,), (4, 8, 12)),
    "direct": ((128, 192, 256), tuple(range(64, 257, 32)), (TILE_K,), (8, 12)),
    "blockscaled": ((16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256), (4, 8)),
}


def _check_hopper_pair(problem: Problem) -> None:
    encoding, weight = problem.encoding, problem.weight
    element, whole_tiles = encoding.kind.element, encoding.group == TILE_K and encoding.offset_dtype is None
    if problem.act == "fp8" and element in (INT4, E4M3) and encoding.kind.scale != "e8m0" and whole_tiles:
        return
    if problem.act == "int8" and element == INT8 and not encoding.sections and problem.act_group is None:
        if weight.k > _LONGEST_INT8_SUM:
            raise UnsupportedError(
                f"K must be at most {_LONGEST_INT8_SUM:,} for int8 sums to fit 32 bits, got {weight.k}"
            )
        return
    raise UnsupportedError(
        "the pairs are int4, int4_fp8 or fp8 weights in groups that are multiples of 128 and without offsets with "
        "act='fp8', and symmetric int8 weights by channel or tensor with act='int8', "
        f"got {weight.format} with group_size={weight.group_size!r} and act={problem.act!r}"
    )


def _check_sm120_pair(problem: Problem) -> None:
    encoding, weight, act = problem.encoding, problem.weight, FORMATS[str(problem.act)]
    if is_block_scaled_pair(weight.kind, act):
        if not encoding.block_scaled:
            raise UnsupportedError(f"the weight was packed with act={weight.act!r}; repack with act={act.name!r}")
        return
    plain_fp8 = all(kind.element in (E4M3, E5M2) and kind.scale == "float" for kind in (weight.kind, act))
    if not plain_fp8 or encoding.group != TILE_K:
        raise UnsupportedError(
            "the pairs are nvfp4 with nvfp4, mxfp4 with mxfp4, any MX weight with MXFP6 or MXFP8, and FP8 weights in "
            "groups that are multiples of 128 with FP8, "
            f"got {weight.format} with group_size={weight.group_size!r} and act={act.name!r}"
        )


def _sparse_kernels(problem: Problem) -> tuple[str, ...]:
    encoding, weight, capability = problem.encoding, problem.weight, problem.target.capability
    kind, act = weight.kind, FORMATS.get(str(problem.act))
    plain_fp8 = kind.name == problem.act == "fp8"
    if act is None and kind.scale == "float" and encoding.group >= 32:
        return ("mma", "wgmma") if capability == 90 else ("mma",)
    if capability == 90 and plain_fp8 and encoding.group == TILE_K:
        return ("wgmma",)
    if capability >= 120 and act is not None:
        scaled = is_block_scaled_pair(kind, act) and kind.sparse_unit == act.sparse_unit
        if (scaled and problem.act_group == weight.group_size) or (
            plain_fp8 and encoding.scale_dtype is None and problem.act_group is None
        ):
            return ("blockscaled",)
    pairs = {
        90: ", and fp8 with act='fp8'",
        120: ", nvfp4 with nvfp4, mxfp4 with mxfp4, MXFP6 or MXFP8 with either, and fp8 by channel with act='fp8'",
    }.get(min(capability, 120), "")
    raise UnsupportedError(
        f"the sparse weights on {problem.target.arch} are int4, int8 or FP8 in groups that are multiples of 32 with "
        f"16-bit activations{pairs}, "
        f"got {weight.format} with group_size={weight.group_size!r} and act={problem.act or 'none'!r}"
    )


def kernels(problem: Problem) -> tuple[str, ...]:
    """Those that can serve a problem; if none can, the reason is raised."""
    require_kernel_input(problem)
    capability = problem.target.capability
    if problem.weight.sparse:
        return _sparse_kernels(problem)
    if problem.act is None:
        return ("mma", "multistage", "wgmma") if capability == 90 else ("mma", "multistage")
    if capability == 90:
        _check_hopper_pair(problem)
        scales_shared = problem.encoding.scale_dtype is None or problem.weight.group_size == BLOCK
        return ("wgmma", "direct") if problem.weight.format == "fp8" and scales_shared else ("wgmma",)
    if capability < 120:
        raise UnsupportedError(f"act must be 'none' on {problem.target.arch}, got {problem.act!r}")
    _check_sm120_pair(problem)
    return ("blockscaled",)


@functools.cache
def space(kernel: str) -> list[Tiling]:
    return [Tiling(kernel, *sizes) for sizes in itertools.product(*_SPACES[kernel])]


class _Known(NamedTuple):
    """What has been worked out about a weight's tilings. None of it depends on M, so each is done once."""

    variants: dict[Tiling, Variant]
    verdicts: dict[Tiling, Tiling | UnsupportedError]


@functools.lru_cache(maxsize=256)
def _known(for_any_m: str) -> _Known:
    return _Known({}, {})


def variant(problem: Problem, tiling: Tiling) -> Variant:
    variants = _known(problem.for_any_m).variants
    return variants.get(tiling) or variants.setdefault(tiling, _variant(problem, tiling))


def _variant(problem: Problem, tiling: Tiling) -> Variant:
    types = (problem.encoding, problem.act or dtype_name(problem.dtype), dtype_name(problem.out_dtype))
    shape = (tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.warps, tiling.stages)
    if tiling.kernel == "mma":
        return Mma(*types, *shape, stacked=problem.grouped)
    if tiling.kernel == "multistage":
        return Multistage(*types, *shape, tiling.split_k > 1, stacked=problem.grouped)
    grouped = problem.act_group is not None and FORMATS[str(problem.act)].scale == "float"
    kind = {"wgmma": Wgmma, "direct": Direct, "blockscaled": BlockScaled}[tiling.kernel]
    block_scales = (grouped or kind is Direct) and problem.spec.group_size == BLOCK
    return kind(*types, *shape, tiling.split_k > 1, grouped, block_scales, stacked=problem.grouped)


def _check_sizes(problem: Problem, tiling: Tiling) -> None:
    if tiling.kernel not in (names := kernels(problem)):
        where = f"on {problem.target.arch} with act={problem.act or 'none'!r}"
        raise UnsupportedError(f"kernel must be {one_of(names)} {where}, got {tiling.kernel!r}")
    most_parts = ceil_div(problem.weight.k, round_up(tiling.tile_k, TILE_K))
    if tiling.kernel == "wgmma":
        require(tiling, "warps", (4, 8, 12))
        features = {4: (64, 128), 8: (128, 256), 12: (192,)}[tiling.warps]
        require(tiling, "tile_n", features, f" with {tiling.warps} warps")
        most_tokens = 192 if tiling.warps == 12 else 256  # ptxas holds one MMA to the registers at launch
        others = (
            (8, 288, 320) if problem.act == "fp8" and tiling.warps < 12 else (8,)
        )  # FP8 multiplies a tile in pieces
        if tiling.tile_m not in (*others, *range(16, most_tokens + 1, 16)):
            allowed = f"{', '.join(map(str, others))} or a multiple of 16 up to {most_tokens}"
            raise UnsupportedError(f"tile_m must be {allowed}, got {tiling.tile_m}")
    for name, choices in zip(("tile_m", "tile_n", "tile_k", "warps"), _SPACES[tiling.kernel], strict=True):
        require(tiling, name, choices)
    if problem.weight.sparse:
        require(tiling, "tile_k", (128, 256), " with a sparse weight")
    if tiling.kernel == "direct":
        require(tiling, "warps", (12,) if tiling.tile_m == 192 else (8,), f" with tile_m={tiling.tile_m}")
    if tiling.kernel == "blockscaled":
        require(tiling, "tile_n", (64, 128) if tiling.tile_m <= 64 else (128, 256), f" with tile_m={tiling.tile_m}")
        require(tiling, "warps", (8,) if tiling.tile_m * tiling.tile_n >= 8192 else (4,), " with this tile")
    most_parts = min(
        most_parts, {"mma": 1, "wgmma": LARGEST_CLUSTER, "direct": LARGEST_CLUSTER}.get(tiling.kernel, MOST_PARTS)
    )
    require(tiling, "split_k", range(1, most_parts + 1), f" with K={problem.weight.k}")
    if problem.grouped and tiling.kernel not in ("wgmma", "direct"):
        require(tiling, "split_k", (1,), " with a stack of experts")


def _check_tile_count(problem: Problem, tiling: Tiling) -> None:
    """Ends that go back and forth could give every expert every row."""
    tiles = ceil_div(problem.m, tiling.tile_m) * ceil_div(problem.weight.n, tiling.tile_n)
    if max(tiles, problem.weight.n) * (experts := problem.weight.experts or 1) >= 2**31:
        raise UnsupportedError(f"E times N, and times the tiles of M by N, must be under 2^31, got E={experts}")


def half_an_sm(target: Target) -> int:
    return (target.shared_bytes - RESERVED_SHARED_BYTES) // 2


def _stages(problem: Problem, tiling: Tiling) -> int:
    two, three = (variant(problem, dataclasses.replace(tiling, stages=count)) for count in (2, 3))
    if isinstance(two, Wgmma) and two.inbox_in_ring:
        return _stages(problem, dataclasses.replace(tiling, split_k=1))
    half, whole = (
        2 + (budget - two.shared_bytes) // max(1, three.shared_bytes - two.shared_bytes)
        for budget in (half_an_sm(problem.target), problem.target.shared_bytes)
    )
    if isinstance(two, WarpTiled):
        shares, most = two.resident > 1 and half >= 3, 8 if two.sums <= 32 or tiling.kernel == "blockscaled" else 4
    else:
        spills = tiling.tile_n == 256 and problem.act is None  # on half an SM's registers
        shares = (tiling.stages == BESIDE_ANOTHER or half >= 5) and not spills
        most = 8 if isinstance(two, Wgmma) else 3 if tiling.warps > 4 else 4
    return max(2, min(half if shares else whole, most))


def settle(problem: Problem, tiling: Tiling) -> Tiling:
    """Fill in the stages, or raise `UnsupportedError`."""
    verdicts = _known(problem.for_any_m).verdicts
    if (verdict := verdicts.get(tiling)) is None:
        try:
            verdict = verdicts[tiling] = _settle(problem, tiling)
        except UnsupportedError as refusal:
            verdict = verdicts[tiling] = refusal
    if isinstance(verdict, UnsupportedError):
        raise type(verdict)(*verdict.args)
    if problem.grouped:
        _check_tile_count(problem, tiling)
    return verdict


def _settle(problem: Problem, tiling: Tiling) -> Tiling:
    _check_sizes(problem, tiling)
    if tiling.stages <= 0:
        tiling = dataclasses.replace(tiling, stages=_stages(problem, tiling))
    require(tiling, "stages", range(2, 17))
    kernel = variant(problem, tiling)
    require_shared_memory(tiling, kernel.shared_bytes, problem.target.shared_bytes)
    tile = f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features on {tiling.warps} warps"
    if kernel.fewest_registers > kernel.register_budget:
        raise TooLarge(
            f"{tile} needs about {kernel.fewest_registers} registers a thread, "
            f"and {kernel.register_budget} are available"
        )
    if isinstance(kernel, WarpTiled) and not 1 <= kernel.warp_strips <= 4:
        raise UnsupportedError(f"{tile} must divide into 16, 32 or 64 features for each warp")
    if isinstance(kernel, BlockScaled) and kernel.promotes:
        require(tiling, "tile_k", (128, 256), " with float scales in groups")
    return tiling
