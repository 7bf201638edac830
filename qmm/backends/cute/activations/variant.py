"""The arguments and compile-time choices of the activations' kernels, and how a launch shares rows out.

A thread takes runs of neighbouring columns, and a team of threads one part of a row. A CTA is one team, or several
if each is a single warp.
"""

from dataclasses import dataclass
from typing import NamedTuple

from qmm.backends.cute.common.args import Wide
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.tensors.activations import SCALE_TILE

HELD = 32  # The most columns of one thread.
MOST_THREADS = 1024
_USUAL_THREADS = 256  # Such a CTA fits an SM beside the products before and after it.
_WARP_TEAMS = 8


class RowArgs(NamedTuple):
    a: Wide
    a_stride: Wide
    codes: Wide  # The result's, or its values.
    token_scales: Wide
    group_scales: Wide
    multipliers: Wide  # The caller's scale for each token, or 0.
    multiplier_stride: int
    live_rows: Wide  # The address of the count of rows that anything reads, or 0 for all.
    m: int
    k: int
    parts: int  # The teams of a row.
    columns: int  # Those of a part.
    threads: int  # Those of a team.
    teams: int  # Those of a CTA.
    grid: int
    # Only `pack` is passed the rest.
    scales: Wide = 0
    scale_stride: Wide = 0
    group_stride: Wide = 0
    multiplier_bits: int = 0  # Those of an fp32 factor of every token's scale.
    zero_codes: int = 0  # A word of the code that stands for zero.


@dataclass(unsafe_hash=True)
class RowVariant:
    name: str  # The kernel's module.
    dtype: str | None  # That of the floats which are read: the values, or the scales of `pack`.
    format: str
    group: int | None
    natural: bool
    widens: bool

    def __post_init__(self) -> None:
        self.module, self.element = f"qmm.backends.cute.activations.{self.name}", FORMATS[self.format].element
        self.scale = None if self.group is None else FORMATS[self.format].scale
        self.arguments = [x for x in RowArgs._fields if self.name == "pack" or x not in RowArgs._field_defaults]
        self.run = 8 if self.dtype and self.widens else 16  # Codes are reordered within 16 columns.
        self.tiles_scales = self.scale in ("e4m3", "e8m0") and not self.widens
        # Whether each part depends on the whole row: for the token's scale, or to learn whether it is spoiled.
        self.scans = not self.widens or (self.dtype is not None and self.scale in (None, "e4m3"))

    def shares(self, m: int, k: int, processors: int) -> tuple[int, int, int, int, int]:
        """From `parts` to `grid`. A few rows are spread over the SMs, with as little work for a thread as can be."""
        width, padding = round_up(k, SCALE_TILE), -m % SCALE_TILE if self.tiles_scales else 0
        if self.name == "pack":
            return 1, width, min(round_up(width // self.run, 32), 2 * _USUAL_THREADS), 1, m + padding
        fewest = ceil_div(width, HELD * (MOST_THREADS if self.scans else _USUAL_THREADS))
        parts = max(fewest, min(ceil_div(width, 2 * self.run * _USUAL_THREADS), processors // m))
        columns = round_up(ceil_div(width, parts), SCALE_TILE)
        parts, spread = ceil_div(width, columns), min(ceil_div(columns, self.run), 2 * _USUAL_THREADS)
        threads = round_up(max(ceil_div(columns, HELD), spread if m <= 2 * processors else 0), 32)
        # An SM starts CTAs more slowly than single warps finish them.
        teams = min(_WARP_TEAMS, ceil_div(m, processors or 1)) if threads == 32 else 1
        return parts, columns, threads, teams, ceil_div(m * parts + padding, teams)
