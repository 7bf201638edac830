"""Picking a config: the candidates that work once the caller's choices are put in."""

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

from qmm.backends.base import Config, Problem
from qmm.errors import HALF_DTYPES, UnsupportedError, one_of
from qmm.formats import round_up


class TooLarge(UnsupportedError):
    """A well-formed tile that the card has no room for."""


@dataclass(frozen=True)
class Tiling:
    """A `Config` with nothing left open, except that a backend may leave the stages to be resolved."""

    kernel: str
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int = 0
    split_k: int = 1

    @staticmethod
    @functools.lru_cache(maxsize=4096)
    def of(config: Config | None) -> "Tiling":
        assert config is not None
        return Tiling(**dataclasses.asdict(config))

    @functools.cached_property
    def config(self) -> Config:
        return Config(**dataclasses.asdict(self))

    @property
    def tile(self) -> Config:
        """The config with the split left open, since that depends on the shape."""
        return dataclasses.replace(self.config, split_k=None)

    @property
    def compiled(self) -> "Tiling":
        """One that runs the same kernel. How many ways a sum is split is a run-time value."""
        return dataclasses.replace(self, split_k=min(self.split_k, 2))


Resolver = Callable[[Tiling], Tiling]  # It fills in the stages, or refuses a tiling with `UnsupportedError`.


def planning_tokens(m: int) -> int:
    """M, rounded up to the end of its range. All M of one range share a plan."""
    if m > 2048:
        ranges = 32 if m <= 32768 else 4  # to each doubling
        return round_up(m, (1 << (m - 1).bit_length() - 1) // ranges)
    return round_up(m or 1, 2 if m <= 4 else 8 if m <= 32 else 16 if m <= 256 else 32 if m <= 1024 else 64)


def token_ranges(most: int) -> Iterator[int]:
    """The end of each range of M, up to the one that holds `most`."""
    m = 0
    while m < most:
        yield (m := planning_tokens(m + 1))


def require_kernel_input(problem: Problem) -> None:
    m, n, k = problem.m, problem.weight.n, problem.weight.k
    if max(m, n) > 2**30 or k > 2**24:  # offsets along one dimension are 32-bit
        raise UnsupportedError(f"M and N must be at most 2^30 and K at most 2^24, got {m}, {n} and {k}")
    if problem.act is None and problem.dtype not in HALF_DTYPES:
        raise UnsupportedError(f"a must have dtype torch.bfloat16 or torch.float16, got {problem.dtype}")


def require(tiling: Tiling, name: str, choices: Iterable[int | str], when: str = "") -> None:
    if (got := getattr(tiling, name)) not in choices:
        raise UnsupportedError(f"{name} must be {one_of(choices)} for the {tiling.kernel} kernel{when}, got {got!r}")


def require_shared_memory(tiling: Tiling, needed: int, available: int) -> None:
    if needed > available:
        raise TooLarge(
            f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features by {tiling.tile_k} columns in "
            f"{tiling.stages} stages needs {needed:,} bytes of shared memory, and {available:,} are available"
        )


def bare(refusal: UnsupportedError) -> UnsupportedError:
    """A copy that is safe to keep. A traceback holds every frame above it, and so the caller's tensors."""
    return type(refusal)(*refusal.args)


def working(candidates: Iterable[Tiling], resolve: Resolver) -> tuple[list[Tiling], list[UnsupportedError]]:
    """The resolved candidates, and the refusals of the rest."""
    resolved, refusals = [], []
    for candidate in candidates:
        try:
            resolved.append(resolve(candidate))
        except UnsupportedError as refusal:
            refusals.append(bare(refusal))
    return list(dict.fromkeys(resolved)), refusals


def ranked(candidates: Iterable[Tiling], config: Config, resolve: Resolver, cost: Callable[..., float]) -> list[Tiling]:
    """The candidates that work, from the cheapest."""
    given = config._given()

    def changes(tiling: Tiling) -> int:
        return sum(getattr(tiling, name) != value for name, value in given.items())

    if len(given) == len(dataclasses.fields(config)):
        candidates = [Tiling.of(config)]
    elif given:
        candidates = (dataclasses.replace(x, **given) for x in sorted(candidates, key=changes))  # type: ignore[arg-type]
    resolved, refusals = working(dict.fromkeys(candidates), resolve)
    if not resolved:
        # The reason that helps is that of the candidate which got furthest, and is nearest to the request.
        raise bare(max(refusals, key=lambda refusal: isinstance(refusal, TooLarge)))
    return sorted(resolved, key=cost)
