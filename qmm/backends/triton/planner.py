"""Which MMA and which tiles the Triton kernel uses: pure functions of shape, format and target."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator

from qmm.backends import candidates, disk
from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.triton.kernels.variants import Mma
from qmm.elements import E2M1, E4M3, E5M2, INT4
from qmm.errors import UnsupportedError
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.groups import TILE_K, is_block_scaled_pair
from qmm.tensors.packed import dtype_name

_TILE_MS, _TILE_NS = (16, 32, 64, 128, 256), (64, 128, 256)
_DECODE_TOKENS = 64  # decoding a tile of weights is taken to cost as much as multiplying it by this many tokens


def _has_block_scaled_mma(problem: Problem) -> bool:
    weight, act = problem.encoding.kind, FORMATS[str(problem.act)]
    if not is_block_scaled_pair(weight, act) or problem.encoding.sparse or problem.encoding.scale_dtype is None:
        return False
    if {weight.element, act.element} - {E2M1, E4M3, E5M2}:
        return False
    capability = problem.target.capability
    if capability // 10 == 12:  # Before 3.8, Triton emulates on SM121, and fails to compile NVFP4 there.
        return weight.element.bits == act.element.bits and (capability == 120 or disk.triton_release() >= (3, 8))
    return capability // 10 in (10, 11)


def mma(problem: Problem) -> Mma:
    """The narrowest MMA that computes the pair exactly."""
    if problem.act is None:
        return "float16" if dtype_name(problem.dtype) == "float16" else "bfloat16"
    encoding, act = problem.encoding, FORMATS[problem.act]
    weight, target = encoding.kind, problem.target
    if act.scale != "float":
        return "scaled" if _has_block_scaled_mma(problem) else "bfloat16"
    shortest_step = TILE_K if encoding.sparse else 64
    if encoding.group < shortest_step or encoding.offset_dtype is not None:  # a step applies one scale, after its MMA
        return "bfloat16"
    if act.element.is_integer:
        fits = weight.rounded_to is None and (weight.element == INT4 or not encoding.zeros)
        return "int8" if weight.element.is_integer and fits else "bfloat16"
    has_fp8 = target.capability >= 89 or not target.is_gpu
    return "fp8" if has_fp8 and weight.element in (INT4, E4M3, E5M2) else "bfloat16"


def is_emulated(problem: Problem) -> bool:
    return problem.act is not None and mma(problem) == "bfloat16"


def as_run(problem: Problem) -> Problem:
    return problem.emulation() if is_emulated(problem) else problem


def _shared_bytes(problem: Problem, tiling: Tiling) -> int:
    """An upper estimate: the stages, and a tile that passes through shared memory to change its layout."""
    encoding = problem.encoding
    codes = tiling.tile_n // 64 * (encoding.tile_bytes * tiling.tile_k // TILE_K + 4 * encoding.record_bytes)
    stage = codes + tiling.tile_m * (tiling.tile_k * 2 if problem.act is None else tiling.tile_k + 8)
    if problem.act is None:
        in_registers = encoding.kind.element.bits == 4 and not encoding.sparse
        return tiling.stages * stage + (0 if in_registers else 2 * tiling.tile_n * tiling.tile_k) + 4096
    passing = (tiling.tile_m + tiling.tile_n) * tiling.tile_k
    return tiling.stages * stage + passing + 4096


def _resolve(problem: Problem, tiling: Tiling) -> Tiling:
    if tiling.kernel != "dot":
        raise UnsupportedError(f"kernel must be 'dot' on the triton backend, got {tiling.kernel!r}")
    require(tiling, "tile_m", _TILE_MS)
    require(tiling, "tile_n", (128,) if mma(problem) == "scaled" else _TILE_NS)
    require(tiling, "tile_k", _tile_ks(problem))
    require(tiling, "warps", (4, 8))
    if problem.grouped or problem.invariant:
        require(tiling, "split_k", (1,), " with a stack of experts" if problem.grouped else " to be batch-invariant")
    if tiling.split_k > (most := min(64, ceil_div(problem.weight.k, tiling.tile_k))):
        raise UnsupportedError(f"split_k must be at most {most} with K={problem.weight.k}, got {tiling.split_k}")
    if (sums := tiling.tile_m * tiling.tile_n) > (most := 128 * 32 * tiling.warps):
        raise UnsupportedError(f"tile_m * tile_n must be at most {most:,} on {tiling.warps} warps, got {sums:,}")
    require(tiling, "stages", range(1, 9))
    candidates.require_shared_memory(tiling, _shared_bytes(problem, tiling), problem.target.shared_bytes or 2**31)
    return tiling


def _tile_ks(problem: Problem) -> tuple[int, ...]:
    kind = mma(problem)
    if kind in ("int8", "fp8") and problem.encoding.group < TILE_K:
        return (64,)
    promotes_alike = problem.invariant and kind in ("int8", "fp8")  # Each step's sum is rounded on its own.
    return (TILE_K,) if kind == "scaled" or problem.encoding.sparse or promotes_alike else (64, TILE_K)


def _tokens(problem: Problem) -> int:
    """Those to plan a tile for. With experts, tall tiles are mostly empty and short ones decode a weight again."""
    if not problem.grouped:
        return candidates.planning_tokens(problem.m)
    return min(_TILE_MS[:-1], key=lambda tile_m: problem.token_tiles(tile_m) * (tile_m + _DECODE_TOKENS))


def _candidates(problem: Problem) -> Iterator[Tiling]:
    """Best first. Warps wait for each MMA, so several small blocks on an SM beat one large one."""
    (m, n, k), processors = (_tokens(problem), problem.weight.n, problem.weight.k), problem.target.processors
    wide, crowded = problem.act is None, problem.token_tiles(128) * ceil_div(n, 128) >= 1.5 * processors
    # With few tokens, FP4 is fastest on an H100 at two strips a warp and three blocks an SM.
    few_warps = m <= 16 and wide and problem.encoding.kind.element == E2M1 and not problem.encoding.sparse
    if few_warps:
        shapes = [(16, 128, 128, 3)]
    elif m <= 32:
        shapes = [(round_up(m, 16), 128 if problem.token_tiles(32) * n * k > 2**25 else 64, 64 if crowded else 128, 4)]
    elif m <= 64 or not wide:
        shapes = [(64, 64, 128, 5 if wide else 3)]
    else:
        shapes = [(128, 128, 64, 3) if crowded else (128, 64, 128, 3)]
    for tile_m, tile_n, tile_k, stages in [*shapes, (min(shapes[0][0], 64), 64, 64, 2)]:
        tile_k = tile_k if tile_k in _tile_ks(problem) else _tile_ks(problem)[0]
        tile_n = 128 if mma(problem) == "scaled" else tile_n
        tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
        blocks = 3 * processors + tiles // 2 if few_warps else processors * (8 if m <= 32 and crowded else 2)
        split_k = 1 if problem.grouped or problem.invariant else max(1, min(blocks // tiles, k // 512, 8))
        for count in range(stages if problem.target.capability else 2, 1, -1):  # AMD's pipeliner works best with two
            for warps in (4 if few_warps else tile_n // 16, 4, 8):
                yield Tiling("dot", tile_m, tile_n, tile_k, warps, count, split_k)


def rank(problem: Problem, config: Config) -> list[Tiling]:
    candidates.require_kernel_input(problem := as_run(problem))
    return candidates.ranked(_candidates(problem), config, functools.partial(_resolve, problem), lambda tiling: 0)


def worth_timing(problem: Problem) -> list[Tiling]:
    """The heuristic's pick, then the tiles near M. Each is a kernel to compile, so they have few depths."""
    problem = as_run(problem)
    m, target, tilings = _tokens(problem), problem.target, rank(problem, Config())[:1]
    covering = [tile_m for tile_m in _TILE_MS if tile_m == 16 or tile_m // 2 < m * (1 + problem.grouped)]
    shapes, resolve = ((64, 4), (128, 4), (128, 8), (256, 8)), functools.partial(_resolve, problem)
    for tile_m, (tile_n, warps), tile_k in itertools.product(covering[-3:], shapes, _tile_ks(problem)):
        tiles = problem.token_tiles(tile_m) * ceil_div(problem.weight.n, tile_n)
        # A tile keeps the first two that fit. AMD's pipeliner works best with two stages.
        depths = (3, 5 if tile_m <= 64 else 4, 2) if target.capability else (2,)
        fitting = candidates.working((Tiling("dot", tile_m, tile_n, tile_k, warps, x) for x in depths), resolve)[0][:2]
        blocks = target.processors * (8 if tile_m <= 32 else 3)
        splits = [parts for parts in (1, 2, 3, 4, 6, 8) if parts == 1 or parts * tiles <= blocks]
        tilings += [dataclasses.replace(tiling, split_k=parts) for tiling in fitting for parts in splits]
    return candidates.working(tilings, resolve)[0]


def supported(problem: Problem) -> list[Tiling]:
    problem = as_run(problem)
    sizes = itertools.product(_TILE_MS, _TILE_NS, _tile_ks(problem), (4, 8))
    tilings = (Tiling("dot", *size, stages=2) for size in sizes)
    return candidates.working(tilings, functools.partial(_resolve, problem))[0]
