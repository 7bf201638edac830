"""The run-time values that share a product out among CTAs."""

import functools
from typing import NamedTuple

from qmm.backends.base import Problem
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning.warp_model import memory_rate
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K

# A cluster cannot span two of a card's groups of SMs. These sizes give the counts of clusters that an H100 holds.
_SM_GROUPS = (18, 18, 16, 16, 16, 16, 16, 8)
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


@functools.cache
def clusters(processors: int, size: int, ctas_per_sm: int) -> int:
    """The clusters that run at once on Hopper."""
    if size <= 2:
        return max(1, processors * ctas_per_sm // size)
    return max(1, sum(group * ctas_per_sm // size for group in _SM_GROUPS) * processors // 132)


def evens_out(problem: Problem, kernel: Variant) -> bool:
    """Whether `_shared_bytes` applies. `mma` gains more by starting beside the product before it."""
    follows_quantizer = problem.act is not None and not kernel.quantizer
    return problem.target.capability == 90 and not problem.grouped and (kernel.reduces_in_cluster or follows_quantizer)


def _shared_bytes(problem: Problem, kernel: Variant, split_k: int, ctas: int) -> int:
    """A launch may ask for more than it uses, so that no SM can take more than its share of the CTAs.

    They start by PDL while the SMs are unevenly full. Two that then land on one SM take up to twice as long.
    """
    processors, size = problem.target.processors, split_k if kernel.cluster_split else 1
    is_sure_to_fit = size <= 2 or processors == 132  # Other cards have other groups of SMs.
    if not (evens_out(problem, kernel) and is_sure_to_fit) or ctas <= processors // 2:
        return kernel.shared_bytes
    shares = (share for share in range(1, kernel.ctas_in_shared) if ctas <= size * clusters(processors, size, share))
    return next((kernel.sm_shared_bytes // (share + 1) for share in shares), kernel.shared_bytes)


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
    is_halved = kernel.cluster_split and not problem.grouped  # Each part prefetches for itself.
    gap = (_PREFETCH_CYCLES >> is_halved) + _QUANTIZER_CYCLES * follows_quantizer
    shared_bytes = _shared_bytes(problem, kernel, split_k, ctas)
    prefetch_tiles = max(1, gap * memory_rate(target) // k_tile_bytes)
    return Grid(split_k, ctas, prefetch_tiles, tile_tokens, token_tiles, shared_bytes)
