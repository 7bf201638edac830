"""Picking a config: the cheapest candidate that works once the caller's choices are put in."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass

from qmm.backends.base import Config
from qmm.errors import UnsupportedError, one_of


@dataclass(frozen=True)
class Tiling:
    """A `Config` with nothing left open, except that 0 stages stand for the backend's choice."""

    kernel: str
    tile_m: int
    tile_n: int
    tile_k: int
    warps: int
    stages: int = 0
    split_k: int = 1
    multicast: int = 1

    @staticmethod
    def of(config: Config | None) -> "Tiling":
        assert config is not None
        return Tiling(**dataclasses.asdict(config))

    @property
    def config(self) -> Config:
        return Config(**dataclasses.asdict(self))


def require(tiling: Tiling, name: str, choices: Iterable[int | str], condition: str = "") -> None:
    value = getattr(tiling, name)
    if value not in choices:
        raise UnsupportedError(
            f"{name} must be {one_of(choices)} for the {tiling.kernel} kernel{condition}, got {value!r}"
        )


def require_shared_memory(tiling: Tiling, needed: int, available: int) -> None:
    if needed > available:
        raise UnsupportedError(
            f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features in {tiling.stages} stages needs "
            f"{needed:,} bytes of shared memory, and {available:,} are available"
        )


def cheapest(
    candidates: Iterable[Tiling], config: Config, settle: Callable[[Tiling], Tiling], cost: Callable[[Tiling], float]
) -> Tiling:
    """`settle` fills in the stages, or refuses a tiling with `UnsupportedError`."""
    given = config._given()

    def changes(tiling: Tiling) -> int:
        return sum(getattr(tiling, name) != value for name, value in given.items())

    working, refusals = [], []
    # If nothing works, the reason of the candidate nearest to the request is the one that helps.
    for candidate in sorted(candidates, key=changes):
        try:
            working.append(settle(dataclasses.replace(candidate, **given) if given else candidate))  # type: ignore[arg-type]
        except UnsupportedError as refusal:
            refusals.append(refusal)
    if not working:
        raise refusals[0]
    return min(working, key=cost)
