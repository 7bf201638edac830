"""The run-time values that share a product out among CTAs."""

from typing import NamedTuple

from qmm.backends.base import Problem
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning.warp_model import memory_rate
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K

_PREFETCH_CYCLES = 2270  # The gap between two kernels, in which an H100 reads 4 MiB. More would slow the one before.
_QUANTIZER_CYCLES = 1000  # What a quantizer between them adds to that. More would hold up its own loads.


class Grid(NamedTuple):
    split_k: int
    grid: int  # The CTAs of the launch.
    prefetch_tiles: int  # The K tiles that a CTA asks L2 for before the previous kernel has finished.
    tile_tokens: int  # The distance from one tile's first token to the next's.
    token_tiles: int
    shared_bytes: int


def tile_width(problem: Problem, kernel: Variant, split_k: int) -> int:
    """The tokens that each tile multiplies: an even share of M, among as many tiles as need no further wave."""
    if not kernel.follows_share:
        return kernel.tile_m
    count = ceil_div(problem.m, kernel.tile_m)
    if split_k == 1:
        across = ceil_div(problem.weight.n, kernel.tile_n)
        count = round_up(count * across, problem.target.processors) // across
    return next(width for width in reversed(kernel.token_widths) if width * count >= problem.m)


def _needs_own_sms(problem: Problem, kernel: Variant, split_k: int, ctas: int) -> bool:
    """Whether a launch should ask for more shared memory than it uses, so that no two of its CTAs share an SM.

    Behind a quantizer, CTAs start by PDL while the SMs are unevenly full. Two that land on one take twice as long.
    Larger clusters would not all fit at once.
    """
    processors, has_quantizer = problem.target.processors, problem.act is not None and not kernel.quantizer
    is_one_wave = processors // 2 < ctas <= processors and split_k <= 2
    return problem.target.capability == 90 and has_quantizer and is_one_wave and not problem.grouped


def of(problem: Problem, kernel: Variant, split_k: int) -> Grid:
    target, across = problem.target, ceil_div(problem.weight.n, kernel.tile_n) * split_k
    tile_tokens = tile_width(problem, kernel, split_k)
    token_tiles = problem.most_token_tiles(tile_tokens)
    if kernel.balances_tokens and not kernel.follows_share:  # TMA is slow to fill a tile that is mostly past M.
        tile_tokens = round_up(ceil_div(problem.m, token_tiles), 8)
    ctas = token_tiles * across
    ctas = min(ctas, target.processors * kernel.ctas_per_sm) if kernel.persistent else ctas
    readers = min(ctas if problem.grouped else across, 2 * target.processors)
    k_tile_bytes = readers * kernel.code_bytes * TILE_K // kernel.tile_k
    if kernel.combines_in_cta and problem.routing:
        ctas //= problem.routing.top_k
    follows_quantizer = problem.act is not None and not (problem.quantized_already or kernel.quantizer)
    gap = _PREFETCH_CYCLES + _QUANTIZER_CYCLES * follows_quantizer
    shared_bytes = max(
        kernel.shared_bytes, kernel.sm_shared_bytes // 2 * _needs_own_sms(problem, kernel, split_k, ctas)
    )
    prefetch_tiles = max(1, gap * memory_rate(target) // k_tile_bytes)
    return Grid(split_k, ctas, prefetch_tiles, tile_tokens, token_tiles, shared_bytes)
