"""Which CuTe kernel serves a problem, and with what tiles: pure functions of shape, format and SM count."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import (
    Tiling,
    planning_tokens,
    ranked,
    require,
    require_kernel_input,
    require_shared_memory,
)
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
from qmm.errors import UnsupportedError
from qmm.formats import BLOCK, ceil_div
from qmm.layouts.groups import TILE_K
from qmm.tensors.packed import dtype_name

_HALF_AN_SM = SM_SHARED_BYTES // 2 - RESERVED_SHARED_BYTES
_BESIDE_ANOTHER = -1  # as stages: what fits half an SM, so that the next launch can start beside this one
_LONGEST_INT8_SUM = 2**31 // (128 * 128) - 1
_PREFETCH_BYTES = 4 << 20  # what memory delivers in the gap between two kernels; more slows the one before
_MMA_TILES = ((16, 8), (32, 8), (32, 4), (48, 8), (64, 8))  # features, warps
_WGMMA_TILES = ((64, 4), (128, 8), (192, 12), (256, 8))


def _check_problem(problem: Problem) -> None:
    require_kernel_input(problem)
    if problem.act is None:
        return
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


def variant(problem: Problem, tiling: Tiling) -> Variant:
    types = (problem.encoding, problem.act or dtype_name(problem.dtype), dtype_name(problem.out_dtype))
    shape = (tiling.tile_m, tiling.tile_n, tiling.warps, tiling.stages)
    if tiling.kernel == "mma":
        return Mma(*types, *shape)
    grouped = problem.act_group is not None
    return Wgmma(*types, *shape, tiling.split_k > 1, grouped, grouped and problem.spec.group_size == BLOCK)


def _check_mma(problem: Problem, tiling: Tiling) -> None:
    if problem.act is not None:
        raise UnsupportedError(f"kernel must be 'wgmma' with act={problem.act!r}, got 'mma'")
    require(tiling, "tile_m", (2, 4, 8, 16, 32))
    require(tiling, "tile_n", (16, 32, 48, 64))
    require(tiling, "warps", (1, 2, 4, 8, 16))
    require(tiling, "split_k", (1,))


def _check_wgmma(problem: Problem, tiling: Tiling) -> None:
    require(tiling, "warps", (4, 8, 12))
    require(tiling, "tile_n", {4: (64, 128), 8: (128, 256), 12: (192,)}[tiling.warps], f" with {tiling.warps} warps")
    most_tokens = 192 if tiling.warps == 12 else 256  # ptxas holds one MMA to the registers at launch
    if (tiling.tile_m != 8 and tiling.tile_m % 16) or tiling.tile_m > most_tokens:
        raise UnsupportedError(f"tile_m must be 8 or a multiple of 16 up to {most_tokens}, got {tiling.tile_m}")
    most_parts = min(LARGEST_CLUSTER, ceil_div(problem.weight.k, TILE_K))
    require(tiling, "split_k", range(1, most_parts + 1), f" with K={problem.weight.k}")


def _settle(problem: Problem, tiling: Tiling) -> Tiling:
    if tiling.kernel not in ("mma", "wgmma"):
        raise UnsupportedError(f"kernel must be 'mma' or 'wgmma' on the cute backend, got {tiling.kernel!r}")
    require(tiling, "tile_k", (TILE_K,))
    (_check_mma if tiling.kernel == "mma" else _check_wgmma)(problem, tiling)
    if tiling.stages <= 0:
        two, three = (variant(problem, dataclasses.replace(tiling, stages=count)).shared_bytes for count in (2, 3))
        half, whole = (
            2 + (budget - two) // max(1, three - two) for budget in (_HALF_AN_SM, problem.target.shared_bytes)
        )
        spills = tiling.tile_n == 256 and problem.act is None  # on half an SM's registers
        fitting = half if (tiling.stages == _BESIDE_ANOTHER or half >= 5) and not spills else whole
        most = 8 if tiling.kernel == "wgmma" else 3 if tiling.warps > 4 else 4
        tiling = dataclasses.replace(tiling, stages=max(2, min(fitting, most)))
    require(tiling, "stages", range(2, 17))
    kernel = variant(problem, tiling)
    require_shared_memory(tiling, kernel.shared_bytes, problem.target.shared_bytes)
    if isinstance(kernel, Wgmma) and kernel.registers(1) > kernel.register_budget:
        raise UnsupportedError(
            f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features on {tiling.warps} warps needs about "
            f"{kernel.registers(1)} registers a thread, and {kernel.register_budget} are available"
        )
    return tiling


def _candidates(problem: Problem, everything: bool) -> Iterator[Tiling]:
    """Leaves out what is never the fastest, unless `everything` is wanted to complete a caller's config."""
    m, n, processors = problem.m, problem.weight.n, problem.target.processors
    if m <= 16 or everything:
        for tile_n, warps in _MMA_TILES:
            yield Tiling(
                "mma", min(m, 16), tile_n, TILE_K, warps, 3 if tile_n <= 32 and warps == 8 else _BESIDE_ANOTHER
            )
        yield Tiling("mma", min(m, 16), 32, TILE_K, 8, 2)
    covering = [size for size in (16, 32, 64, 128, 256) if size // 2 < m or size == 16]
    for tile_m, (tile_n, warps) in itertools.product(
        covering if everything else covering[-3 if m > 64 else -2 if m > 32 else -1 :], _WGMMA_TILES
    ):
        if (tile_m, warps) == (256, 4) and not everything:
            continue
        tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
        for split_k, stages in itertools.product((1, 2, 3, 4, 5, 6, 8), (_BESIDE_ANOTHER, 0)):
            if split_k == 1 or tiles * split_k <= 3 * processors:
                yield Tiling("wgmma", tile_m, tile_n, TILE_K, warps, stages, split_k)


def rank(problem: Problem, config: Config) -> list[Tiling]:
    _check_problem(problem)
    return _rank(dataclasses.replace(problem, m=planning_tokens(problem.m)), config)


@functools.lru_cache(maxsize=1024)
def _rank(problem: Problem, config: Config) -> list[Tiling]:
    def cost(tiling: Tiling) -> float:
        kernel = variant(problem, tiling)
        starved = tiling.kernel == "wgmma" and tiling.stages == 2  # it frees a stage only during the next
        return float(costs.microseconds(costs.workload(problem, kernel, tiling.split_k))) * (1.3 if starved else 1)

    return ranked(_candidates(problem, config != Config()), config, functools.partial(_settle, problem), cost)


def grid(problem: Problem, kernel: Variant, split_k: int) -> int:
    tiles = ceil_div(problem.m, kernel.tile_m) * ceil_div(problem.weight.n, kernel.tile_n)
    persistent = isinstance(kernel, Wgmma) and not kernel.split
    return min(tiles, problem.target.processors * kernel.resident) if persistent else tiles * split_k


def prefetch_tiles(problem: Problem, kernel: Variant, split_k: int) -> int:
    """The K tiles that a block asks L2 for before the previous kernel has finished."""
    blocks = min(ceil_div(problem.weight.n, kernel.tile_n) * split_k, 2 * problem.target.processors)
    return max(1, _PREFETCH_BYTES // (blocks * kernel.code_bytes))
