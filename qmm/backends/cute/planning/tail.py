"""Wave quantization on Hopper: a product whose last wave of tiles would leave most SMs idle.

Its whole waves run as one launch. The features that are left, the tail, get a second launch with tiles that fill the
card. Unlike stream-K, this exchanges no sums through global memory, and so needs no workspace and no flags.
"""

import functools
import math
from typing import NamedTuple

from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling
from qmm.backends.cute.planning import planner
from qmm.formats import BLOCK, ceil_div

_FEWEST_TOKENS = 33  # With fewer, memory is the limit, however many SMs work.
_CANDIDATES = 8
_LAUNCH_MICROSECONDS = 3.0  # Between the launches, no tile's stores or first loads hide behind another's MMAs.
_CLEARLY_FASTER = 0.99


class Cut(NamedTuple):
    tiling: Tiling
    start: int  # The tail's first feature.
    tail: Tiling


def _whole_waves(problem: Problem, tiling: Tiling) -> int:
    """The features that they cover. A tail starts on a block of scales."""
    ctas = problem.target.processors * planner.variant(problem, tiling).ctas_per_sm
    token_tiles = ceil_div(problem.m, tiling.tile_m)
    tiles = token_tiles * ceil_div(problem.weight.n, tiling.tile_n) // ctas * ctas
    step = math.lcm(tiling.tile_n, BLOCK[0])
    return tiles // token_tiles * tiling.tile_n // step * step


@functools.lru_cache(maxsize=16384)
def cut(problem: Problem) -> Cut | None:
    """The two launches, if they are clearly faster than one."""
    if problem.target.capability != 90 or problem.grouped or problem.m < _FEWEST_TOKENS:
        return None
    tilings, n = planner.rank(problem, Config()), problem.weight.n
    starts = {x: _whole_waves(problem, x) for x in [x for x in tilings if x.split_k == 1][:_CANDIDATES]}
    times = {x: planner.microseconds(problem.with_n(start), x) for x, start in starts.items() if 0 < start < n}
    best, found = _CLEARLY_FASTER * planner.microseconds(problem, tilings[0]) - _LAUNCH_MICROSECONDS, None
    for tiling in sorted(times, key=lambda x: times[x] / starts[x]):
        if times[tiling] * n / starts[tiling] < best:  # A tail is no faster for each feature than the waves before it.
            rest = problem.with_n(n - starts[tiling])
            tail = planner.rank(rest, Config())[0]
            if (total := times[tiling] + planner.microseconds(rest, tail)) < best:
                best, found = total, Cut(tiling, starts[tiling], tail)
    return found
