"""Which MMA and which tiles the Triton kernel uses: pure functions of shape, format and target."""

import dataclasses
from typing import Literal

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, cheapest, require, require_shared_memory
from qmm.elements import E2M1, E4M3, E5M2, INT4
from qmm.errors import HALF_DTYPES, UnsupportedError
from qmm.formats import FORMATS, ceil_div
from qmm.layouts.groups import TILE_K
from qmm.tensors.packed import dtype_name

Mma = Literal["bfloat16", "float16", "int8", "fp8", "scaled"]
_LARGEST_EXTENT = 2**31 - 2**12  # indices are 32-bit, and tiles overhang


def _has_block_scaled_mma(problem: Problem) -> bool:
    weight, act = problem.encoding.kind, FORMATS[str(problem.act)]
    if (
        weight.scale != act.scale
        or problem.encoding.scale_dtype is None
        or {weight.element, act.element} - {E2M1, E4M3, E5M2}
    ):
        return False
    capability = problem.target.capability
    return capability == 100 or (capability == 120 and weight.element.bits == act.element.bits)


def mma(problem: Problem) -> Mma:
    """The narrowest MMA that computes the pair exactly."""
    if problem.act is None:
        return "float16" if dtype_name(problem.dtype) == "float16" else "bfloat16"
    encoding, act = problem.encoding, FORMATS[problem.act]
    weight, target = encoding.kind, problem.target
    if act.scale != "float":
        return "scaled" if _has_block_scaled_mma(problem) else "bfloat16"
    if encoding.group < 64 or encoding.offset_dtype is not None:  # a step applies one scale, after its MMA
        return "bfloat16"
    if act.element.is_integer:
        fits = (
            weight.element.is_integer and weight.rounded_to is None and (weight.element == INT4 or not encoding.zeros)
        )
        return "int8" if fits else "bfloat16"
    has_fp8 = target.capability >= 89 or not target.is_gpu
    return "fp8" if has_fp8 and weight.element in (INT4, E4M3, E5M2) else "bfloat16"


def _shared_bytes(problem: Problem, tiling: Tiling) -> int:
    """An upper estimate: the stages, and a tile that passes through shared memory to change its layout."""
    encoding, kind = problem.encoding, mma(problem)
    codes = (
        tiling.tile_n * tiling.tile_k * encoding.kind.element.bits // 8 + tiling.tile_n // 16 * encoding.record_bytes
    )
    stage = codes + tiling.tile_m * (tiling.tile_k * 2 if problem.act is None else tiling.tile_k + 8)
    if problem.act is None:
        return (
            tiling.stages * stage + (0 if encoding.kind.element.bits == 4 else 2 * tiling.tile_n * tiling.tile_k) + 4096
        )
    return (
        tiling.stages * stage
        + (tiling.tile_m + tiling.tile_n) * tiling.tile_k * (2 if kind == "bfloat16" else 1)
        + 4096
    )


def _settle(problem: Problem, tiling: Tiling) -> Tiling:
    if tiling.kernel != "dot":
        raise UnsupportedError(f"kernel must be 'dot' on the triton backend, got {tiling.kernel!r}")
    require(tiling, "tile_m", (16, 32, 64, 128, 256))
    require(tiling, "tile_n", (128,) if mma(problem) == "scaled" else (64, 128, 256))
    require(tiling, "tile_k", _tile_ks(problem))
    require(tiling, "warps", (4, 8))
    require(tiling, "multicast", (1,))
    if tiling.split_k > (most := min(64, ceil_div(problem.weight.k, tiling.tile_k))):
        raise UnsupportedError(f"split_k must be at most {most} with K={problem.weight.k}, got {tiling.split_k}")
    if tiling.tile_m * tiling.tile_n > 128 * 32 * tiling.warps:
        raise UnsupportedError(
            f"tile_m * tile_n must be at most {128 * 32 * tiling.warps:,} on {tiling.warps} warps, got {tiling.tile_m * tiling.tile_n:,}"
        )
    available = problem.target.shared_bytes or 2**31
    if tiling.stages == 0:
        options = [dataclasses.replace(tiling, stages=count) for count in (4, 3, 2)]
        options = options if problem.target.capability else options[-1:]  # AMD's pipeliner works best with two
        tiling = next((option for option in options if _shared_bytes(problem, option) <= available), options[-1])
    require(tiling, "stages", range(1, 9))
    require_shared_memory(tiling, _shared_bytes(problem, tiling), available)
    return tiling


def _tile_ks(problem: Problem) -> tuple[int, ...]:
    kind = mma(problem)
    if kind in ("int8", "fp8") and problem.encoding.group < TILE_K:
        return (64,)
    return (TILE_K,) if kind == "scaled" else (64, TILE_K)


def _candidates(problem: Problem) -> list[Tiling]:
    (m, n, k), processors = (problem.m, problem.weight.n, problem.weight.k), problem.target.processors
    tile_m = next((size for size in (16, 32, 64) if m <= size), 128 if problem.act is None else 64)
    tilings = []
    for tile_m, tile_n, warps in (
        (tile_m, 128 if m > 64 else 64, 4),
        (min(tile_m, 64), 64, 4),
        (min(tile_m, 64), 128, 4),
    ):
        tile_k = _tile_ks(problem)[0 if tile_m > 64 else -1]
        tiles = ceil_div(m, tile_m) * ceil_div(n, tile_n)
        split_k = max(1, min((4 if m <= 32 else 2) * processors // tiles, k // 512, 16))
        tilings.append(Tiling("dot", tile_m, tile_n, tile_k, warps, split_k=split_k))
    return tilings


def choose(problem: Problem, config: Config) -> Tiling:
    if problem.act is None and problem.dtype not in HALF_DTYPES:
        raise UnsupportedError(f"a must have dtype torch.bfloat16 or torch.float16, got {problem.dtype}")
    if max(problem.m, problem.weight.n, 4 * problem.weight.k) > _LARGEST_EXTENT:
        raise UnsupportedError(
            f"M, N and 4K must be at most {_LARGEST_EXTENT:,}, got {problem.m}, {problem.weight.n} and {problem.weight.k}"
        )
    return cheapest(_candidates(problem), config, lambda tiling: _settle(problem, tiling), lambda tiling: 0)
