"""What a kernel tells the planner about itself. Each kernel's folder has a subclass in its `spec.py`."""

import bisect
import dataclasses
import functools
import itertools
from collections.abc import Iterator
from typing import Any

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning import pairs
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K

BESIDE_ANOTHER = -1  # As `stages`, this asks for what fits half an SM, so that the next launch can start beside it.
_SPLITS = (1, 2, 3, 4, 5, 6, 8)
_EXPERT_TILES = (8, 16, 32, 48, 64, 80, 96, 128, 144, 160, 192, 256)


class KernelSpec:
    variant: type[Variant]
    sizes: tuple[tuple[int, ...], ...]  # The values of tile_m, tile_n, tile_k and warps. Not all combinations work.
    most_parts = 16  # The largest `split_k`.
    depths: tuple[int, ...] = (0,)  # The `stages` of its candidates. `stages` below chooses for 0.
    has_hopper_prices = True  # Otherwise `warp_model` rates it on Hopper too.

    def serves(self, problem: Problem) -> bool:
        """Whether it takes a problem that `pairs.check` has passed."""
        raise NotImplementedError

    def check(self, problem: Problem, tiling: Tiling) -> None:
        """Raise `UnsupportedError` for sizes that do not work. The planner checks shared memory and registers."""
        for name, choices in zip(("tile_m", "tile_n", "tile_k", "warps"), self.sizes, strict=True):
            require(tiling, name, choices)
        if problem.weight.sparse:
            require(tiling, "tile_k", (128, 256), " with a sparse weight")
        most_parts = min(self.most_parts, ceil_div(problem.weight.k, round_up(tiling.tile_k, TILE_K)))
        require(tiling, "split_k", range(1, most_parts + 1), f" with K={problem.weight.k}")
        if problem.invariant:
            require(tiling, "split_k", (1,), " to be batch-invariant")
        if problem.grouped and not self.variant.reduces_in_cluster:
            require(tiling, "split_k", (1,), " with a stack of experts")

    def stages(self, tiling: Tiling, kernel: Any, half: int, whole: int) -> int:
        """The pipeline's depth, given how many stages fit half of an SM and all of it. `kernel` has two."""
        raise NotImplementedError

    def candidates(self, problem: Problem, everything: bool) -> Iterator[Tiling]:
        """The tilings worth rating. `everything` asks for more, to complete a caller's config."""
        for tiling in self.space:
            if everything or tiling.tile_m in token_tiles(problem, tiling.tile_n, False):
                yield from self.splits(problem, tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.warps)

    def traits(self, kernel: Any) -> list[str]:
        """What slows a variant beyond the work that is counted. `python -m tools fit` prices each name."""
        return []

    @functools.cached_property
    def space(self) -> list[Tiling]:
        return [Tiling(self.variant.name, *sizes) for sizes in itertools.product(*self.sizes)]

    def splits(self, problem: Problem, tile_m: int, tile_n: int, tile_k: int, warps: int) -> Iterator[Tiling]:
        """A tile at each depth, with each split of K that gives an SM at most three CTAs."""
        tiles = problem.token_tiles(tile_m) * ceil_div(problem.weight.n, tile_n)
        count = bisect.bisect(_SPLITS, max(1, 3 * problem.target.processors // tiles))
        for stages in self.depths:
            yield from _splits(self.variant.name, tile_m, tile_n, tile_k, warps, stages)[:count]


@functools.cache
def _splits(*fields: Any) -> list[Tiling]:
    return [dataclasses.replace(Tiling(*fields), split_k=split_k) for split_k in _SPLITS]


def token_tiles(problem: Problem, tile_n: int, everything: bool, more: tuple[int, ...] = ()) -> list[int]:
    """The `tile_m` worth rating. Each is a kernel to compile, so a dense product has few beside the powers of two."""
    m = problem.m
    if problem.grouped:  # Experts have uneven rows, which a tile between the powers of two often wastes less on.
        rows = m / (problem.weight.experts or 1)
        return [size for size in _EXPERT_TILES if everything or min(rows / 3, 96) <= size <= 2 * rows + 16]
    covering = [size for size in (16, 32, 64, 128, 256) if size // 2 < m or size == 16]
    between = [160 if tile_n == 256 else 192] if m > 128 else []
    if pairs.promotes(problem):  # Its tiles cost the same however full they are.
        between += [96] if 64 < m <= 768 and round_up(m, 96) <= round_up(m, 128) else []
        between += [size for size in more if size // 2 < m]
    return (covering if everything else covering[-3 if m > 64 else -2 if m > 32 else -1 :]) + between
