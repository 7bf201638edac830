"""Which CuTe kernel serves a problem, and with what tiles: pure functions of shape, format and SM count."""

import bisect
import functools
import itertools
from collections.abc import Iterator
from typing import NamedTuple

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, planning_tokens, ranked, working
from qmm.backends.cute import costs, tilings, warp_costs
from qmm.backends.cute.kernels.sm90.variants import Direct, Wgmma
from qmm.backends.cute.kernels.variants import BlockScaled, Variant
from qmm.backends.cute.tilings import BESIDE_ANOTHER, variant
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K

_PREFETCH_BYTES = 4 << 20  # what an H100's memory delivers in the gap between two kernels; more slows the one before
_MMA_TILES = ((16, 8), (32, 8), (32, 4), (48, 8), (64, 8))  # features, warps
_WGMMA_TILES = ((64, 4), (128, 8), (192, 12), (256, 8))
_EXPERT_TILES = (8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)
# More sizes for FP8 activations, by the weight's bits and the tile's features. Eight bits have `direct` too.
_FP8_TILES = {
    4: {64: (144,), 128: (144, 160, 224, 288, 320), 192: (144,), 256: (112,)},
    8: {128: (144, 160, 288), 192: (144,)},
}
_SPLITS = (1, 2, 3, 4, 5, 6, 8)


def _token_tiles(problem: Problem, tile_n: int, everything: bool) -> list[int]:
    """Each is a kernel to compile, so a dense product has few beside the powers of two."""
    m = problem.m
    if problem.grouped:  # experts have uneven rows, which a tile between the powers of two often wastes less on
        rows = m / (problem.weight.experts or 1)
        return [size for size in _EXPERT_TILES if everything or min(rows / 3, 96) <= size <= 2 * rows + 16]
    covering = [size for size in (16, 32, 64, 128, 256) if size // 2 < m or size == 16]
    between = [160 if tile_n == 256 else 192] if m > 128 else []
    if problem.act == "fp8":  # whose tiles cost the same however full they are
        between += [96] if 64 < m <= 768 and round_up(m, 96) <= round_up(m, 128) else []
        sizes = _FP8_TILES[problem.weight.kind.element.bits].get(tile_n, ())
        between += [size for size in sizes if size // 2 < m]
    return (covering if everything else covering[-3 if m > 64 else -2 if m > 32 else -1 :]) + between


def _is_never_fastest(problem: Problem, tiling: Tiling) -> bool:
    """Of the `wgmma` tilings that the cost model would rate well."""
    if (tiling.tile_m, tiling.warps) == (256, 4):
        return True
    if problem.act == "fp8":
        return tiling.tile_m == 32 and tiling.warps == 12 and not problem.grouped
    if tiling.tile_n < 256 or problem.grouped:
        return False
    most_tokens = 32 if tiling.split_k > 1 else 128 if problem.weight.kind.element.bits > 4 else 256
    return tiling.tile_m > most_tokens


@functools.cache
def _splits(kernel: str, tile_m: int, tile_n: int, tile_k: int, warps: int, stages: int) -> list[Tiling]:
    return [Tiling(kernel, tile_m, tile_n, tile_k, warps, stages, split_k) for split_k in _SPLITS]


def _with_splits(problem: Problem, kernel: str, tile_m: int, tile_n: int, *rest: int) -> list[Tiling]:
    most = max(1, 3 * problem.target.processors // (problem.token_tiles(tile_m) * ceil_div(problem.weight.n, tile_n)))
    return _splits(kernel, tile_m, tile_n, *rest)[: bisect.bisect(_SPLITS, most)]


def _candidates(problem: Problem, kernel: str, everything: bool) -> Iterator[Tiling]:
    """Leaves out what is never the fastest, unless `everything` is wanted to complete a caller's config."""
    m = problem.m
    if problem.grouped:  # room for an expert with several times its share
        m = next((size for size in (2, 8, 16) if 4 * m <= size * (problem.weight.experts or 1)), m)
    if kernel == "mma" and (m <= 16 or everything):
        for tile_n, warps in _MMA_TILES:
            yield Tiling("mma", min(m, 16), tile_n, TILE_K, warps, 3 if tile_n <= 32 and warps == 8 else BESIDE_ANOTHER)
        yield Tiling("mma", min(m, 16), 32, TILE_K, 8, 2)
    elif kernel == "mma" and m <= 24 and "wgmma" in tilings.kernels(problem):
        yield from (Tiling("mma", 24, tile_n, TILE_K, 8, 2) for tile_n in (32, 48))
    elif kernel == "mma" and tilings.kernels(problem) == ("mma",):
        yield Tiling("mma", 32, 64, TILE_K, 2, 2)
        yield Tiling("mma", 32, 64, TILE_K, 4, 2)
    elif kernel == "wgmma":
        for tile_n, warps in _WGMMA_TILES:
            for tile_m, stages in itertools.product(_token_tiles(problem, tile_n, everything), (BESIDE_ANOTHER, 0)):
                splits = _with_splits(problem, "wgmma", tile_m, tile_n, TILE_K, warps, stages)
                yield from (tiling for tiling in splits if everything or not _is_never_fastest(problem, tiling))
    elif kernel != "mma":
        for tiling in tilings.space(kernel):
            if everything or tiling.tile_m in _token_tiles(problem, tiling.tile_n, False):
                for stages in (BESIDE_ANOTHER, 0) if kernel == "direct" else (0,):
                    shape = (tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.warps)
                    yield from _with_splits(problem, kernel, *shape, stages)


def _direct_surcharge(kernel: Direct) -> float:
    """For the reads of shared memory, which the prices leave out."""
    if kernel.piece < min(kernel.tile_n, 128):  # each narrow half reads the tokens again
        return 1.1 if kernel.piece < 96 and kernel.grouped_tokens else 1.04
    return 1.04 if kernel.tile_m == kernel.tile_n == 128 and not kernel.split else 1


def _spills(problem: Problem, kernel: Wgmma) -> bool:
    """The estimate is high for 144 tokens, which are promoted in small pieces."""
    slack = 12 if kernel.promotes and kernel.tile_m == 144 and not problem.grouped else 4
    return kernel.registers(1) > kernel.register_budget + slack


def rank(problem: Problem, config: Config) -> list[Tiling]:
    return _rank(problem.with_m(planning_tokens(problem.m)), config)


@functools.lru_cache(maxsize=16384)
def _rank(problem: Problem, config: Config) -> list[Tiling]:
    kernels = tilings.kernels(problem)
    if config.kernel in kernels:
        kernels = (config.kernel,)
    elif "direct" in kernels and problem.act_group and problem.m > 128 and not problem.grouped and config == Config():
        kernels = ("direct",)  # which applies the tokens' scales at half the cost
    elif "wgmma" in kernels:  # which beats it everywhere
        kernels = tuple(name for name in kernels if name != "multistage")
    on_hopper = problem.target.capability == 90 and kernels != ("multistage",)
    prices = costs.prices_of(costs.price_column(problem))

    def cost(tiling: Tiling) -> float:
        kernel = variant(problem, tiling)
        if not on_hopper:
            return warp_costs.cycles(problem, kernel, tiling.split_k)
        work, wgmma = costs.workload(problem, kernel, tiling.split_k), kernel if isinstance(kernel, Wgmma) else None
        estimate = float(costs.microseconds(work, prices))
        if wgmma and wgmma.stages == 2 and not wgmma.promotes:  # it frees a stage only during the next
            estimate *= 1.3
        if isinstance(kernel, Direct):
            estimate *= _direct_surcharge(kernel)
        if kernel.tile_m == 320:  # its pieces of 80 tokens wait more often than the prices allow for
            estimate *= 1.04
        if wgmma and _spills(problem, wgmma):
            estimate *= 2
        # The prices are from back-to-back launches, which hide a last wave's tail. A model's other kernels do not.
        return estimate * (1.15 if work.is_mma and work.waves > 1 + problem.grouped else 1)

    candidates = (tiling for kernel in kernels for tiling in _candidates(problem, kernel, config != Config()))
    return ranked(candidates, config, functools.partial(tilings.settle, problem), cost)


def supported(problem: Problem) -> list[Tiling]:
    everything = (tiling for kernel in tilings.kernels(problem) for tiling in tilings.space(kernel))
    return working(everything, functools.partial(tilings.settle, problem))[0]


class Work(NamedTuple):
    """The run-time values that share a product out, in the order that a kernel takes them."""

    split_k: int
    grid: int
    prefetch_tiles: int
    tile_tokens: int
    token_tiles: int


def work(problem: Problem, kernel: Variant, split_k: int) -> Work:
    tile_tokens = costs.tile_width(problem, kernel, split_k)
    token_tiles = problem.most_token_tiles(tile_tokens)
    if kernel.evens_tiles and not kernel.follows_share:  # TMA is slow to fill a tile that is mostly past the last row
        tile_tokens = round_up(ceil_div(problem.m, token_tiles), 8)
    jobs = token_tiles * ceil_div(problem.weight.n, kernel.tile_n) * split_k
    persistent = isinstance(kernel, BlockScaled) or (isinstance(kernel, Wgmma) and not kernel.split)
    grid = min(jobs, problem.target.processors * kernel.resident) if persistent else jobs
    return Work(split_k, grid, _prefetch_tiles(problem, kernel, split_k), tile_tokens, token_tiles)


def _prefetch_tiles(problem: Problem, kernel: Variant, split_k: int) -> int:
    """The K tiles that a block asks L2 for before the previous kernel has finished."""
    blocks = min(ceil_div(problem.weight.n, kernel.tile_n) * split_k, 2 * problem.target.processors)
    nbytes = _PREFETCH_BYTES * warp_costs.memory_rate(problem.target) / warp_costs.H100_MEMORY_RATE
    return max(1, int(nbytes) // (blocks * kernel.code_bytes * TILE_K // kernel.tile_k))
