"""Which CuTe kernel serves a problem, and with what tiles: pure functions of shape, format and SM count."""

import dataclasses
import functools
from collections.abc import Iterator

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, cheapest, require, require_shared_memory
from qmm.backends.cute import costs
from qmm.backends.cute.kernels.variants import (
    LARGEST_CLUSTER,
    RESERVED_SHARED_BYTES,
    SM_SHARED_BYTES,
    Mma,
    Variant,
    Wgmma,
)
from qmm.elements import E4M3, INT4, INT8
from qmm.errors import HALF_DTYPES, UnsupportedError
from qmm.formats import ceil_div
from qmm.layouts.groups import TILE_K
from qmm.tensors.packed import dtype_name

_HALF_AN_SM = SM_SHARED_BYTES // 2 - RESERVED_SHARED_BYTES
_LONGEST_INT8_SUM = 2**31 // (128 * 128) - 1
_LARGEST_EXTENT = 2**31 - 2**12  # indices are 32-bit, and tiles overhang


def check_problem(problem: Problem) -> None:
    encoding, weight = problem.encoding, problem.weight
    if max(problem.m, weight.n, 2 * weight.k) > _LARGEST_EXTENT:
        raise UnsupportedError(
            f"M, N and 2K must be at most {_LARGEST_EXTENT:,}, got {problem.m}, {weight.n} and {weight.k}"
        )
    if problem.act is None:
        if problem.dtype not in HALF_DTYPES:
            raise UnsupportedError(f"a must have dtype torch.bfloat16 or torch.float16, got {problem.dtype}")
        return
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


def variant(problem: Problem, tiling: Tiling) -> Variant:
    types = (problem.encoding, problem.act or dtype_name(problem.dtype), dtype_name(problem.out_dtype))
    shape = (tiling.tile_m, tiling.tile_n, tiling.warps, tiling.stages)
    if tiling.kernel == "mma":
        return Mma(*types, *shape)
    return Wgmma(*types, *shape, tiling.split_k > 1, tiling.multicast > 1, problem.act_group is not None)


def _check_mma(problem: Problem, tiling: Tiling) -> None:
    if problem.act is not None:
        raise UnsupportedError(f"kernel must be 'wgmma' with act={problem.act!r}, got 'mma'")
    require(tiling, "tile_m", (2, 4, 8, 16, 32))
    require(tiling, "tile_n", (16, 32, 48, 64))
    require(tiling, "warps", (1, 2, 4, 8, 16))
    require(tiling, "split_k", (1,))
    require(tiling, "multicast", (1,))


def _check_wgmma(problem: Problem, tiling: Tiling) -> None:
    require(tiling, "warps", (4, 8, 12))
    require(tiling, "tile_n", {4: (64, 128), 8: (128, 256), 12: (192,)}[tiling.warps], f" with {tiling.warps} warps")
    most_tokens = 192 if tiling.warps == 12 else 256  # ptxas holds one MMA to the registers at launch
    if tiling.tile_m != 8 or tiling.multicast > 1:
        if tiling.tile_m % 16 or tiling.tile_m > most_tokens:
            raise UnsupportedError(
                f"tile_m must be a multiple of 16 up to {most_tokens}, or 8 without multicast, got {tiling.tile_m}"
            )
    require(tiling, "multicast", (1, 2))
    most_parts = 1 if tiling.multicast > 1 else min(LARGEST_CLUSTER, ceil_div(problem.weight.k, TILE_K))
    require(tiling, "split_k", range(1, most_parts + 1), f" with K={problem.weight.k} and multicast={tiling.multicast}")


def _settle(problem: Problem, tiling: Tiling) -> Tiling:
    if tiling.kernel not in ("mma", "wgmma"):
        raise UnsupportedError(f"kernel must be 'mma' or 'wgmma' on the cute backend, got {tiling.kernel!r}")
    require(tiling, "tile_k", (TILE_K,))
    (_check_mma if tiling.kernel == "mma" else _check_wgmma)(problem, tiling)
    if tiling.stages == 0:
        tiling = dataclasses.replace(tiling, stages=_stages(problem, tiling))
    require(tiling, "stages", range(2, 17))
    kernel = variant(problem, tiling)
    require_shared_memory(tiling, kernel.shared_bytes, problem.target.shared_bytes)
    if isinstance(kernel, Wgmma) and kernel.registers(1) > kernel.register_budget + 8:
        raise UnsupportedError(
            f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features on {tiling.warps} warps needs about "
            f"{kernel.registers(1)} registers a thread, and {kernel.register_budget} are available"
        )
    return tiling


def _stages(problem: Problem, tiling: Tiling) -> int:
    """As many as fit: in half an SM where that is enough, so that the next launch can start beside this one."""
    two, three = (variant(problem, dataclasses.replace(tiling, stages=count)).shared_bytes for count in (2, 3))

    def fitting(budget: int) -> int:
        return 2 + (budget - two) // max(1, three - two)

    if tiling.kernel == "mma":
        return max(2, min(4, fitting(_HALF_AN_SM)))
    return max(2, min(8, fitting(_HALF_AN_SM) if fitting(_HALF_AN_SM) >= 4 else fitting(problem.target.shared_bytes)))


def _candidates(problem: Problem) -> Iterator[Tiling]:
    m = problem.m
    yield Tiling("mma", 2 if m <= 2 else 8 if m <= 8 else 16, 32, TILE_K, 8)
    for tile_m in (16, 32, 64, 128, 256):
        for tile_n, warps in ((64, 4), (128, 8), (256, 8)):
            for split_k in (1, 2, 4):
                yield Tiling("wgmma", tile_m, tile_n, TILE_K, warps, split_k=split_k)


def choose(problem: Problem, config: Config) -> Tiling:
    check_problem(problem)

    def cost(tiling: Tiling) -> float:
        return costs.microseconds(problem, variant(problem, tiling), tiling.split_k)

    return cheapest(_candidates(problem), config, functools.partial(_settle, problem), cost)


def grid(problem: Problem, kernel: Variant, split_k: int) -> int:
    token_tiles = ceil_div(problem.m, kernel.tile_m)
    if not isinstance(kernel, Wgmma) or kernel.split:
        return token_tiles * ceil_div(problem.weight.n, kernel.tile_n) * split_k
    sharers = 2 if kernel.multicast else 1
    tiles = token_tiles * ceil_div(problem.weight.n, sharers * kernel.tile_n)
    return sharers * min(tiles, problem.target.processors * kernel.resident // sharers)


PREFETCH_BYTES = 4 << 20


def prefetch_tiles(problem: Problem, kernel: Variant, split_k: int) -> int:
    """The K tiles that a block asks L2 for before the previous kernel has finished."""
    blocks = min(ceil_div(problem.weight.n, kernel.tile_n) * split_k, 2 * problem.target.processors)
    return max(1, PREFETCH_BYTES // (blocks * kernel.code_bytes))
