"""What `ends` says: rows `ends[e - 1]:ends[e]` belong to expert `e`, and those past the last end to none."""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import torch

from qmm.errors import check_tensor


def check_rows(a: Sequence[int], weight: Sequence[int], ends: torch.Tensor | None, device: torch.device) -> None:
    """From their shapes: a stack takes its rows by `ends` or as a batch, and a single weight takes no `ends`."""
    if ends is None:
        if len(weight) == 3 and (len(a) != 3 or a[0] != weight[0]):
            raise ValueError(
                f"a must have shape [{weight[0]}, M, {weight[2]}] to match a stack of {list(weight)}, got {list(a)}; "
                "grouped_matmul takes ragged rows"
            )
    elif len(weight) != 3:
        raise ValueError(f"the weight must be a stack of experts, [E, N, K], to take ends, got shape {list(weight)}")
    elif len(a) != 2:
        raise ValueError(f"a must have shape [M, {weight[2]}] to take ends, got {list(a)}")
    else:
        check_tensor("ends", ends, (torch.int32,), shape=(weight[0],), device=device)


def row_ranges(ends: torch.Tensor, m: int) -> list[slice]:
    """Each expert's rows. This waits for the device, and so can check the values."""
    ranges = [slice(start, stop) for start, stop in itertools.pairwise([0, *ends.tolist()])]
    for expert, rows in enumerate(ranges):
        if not rows.start <= rows.stop <= m:
            raise ValueError(
                f"ends must not decrease or leave 0..{m}, got ends[{expert}] = {rows.stop} after {rows.start}"
            )
    return ranges


def row_bounds(ends: torch.Tensor, m: int) -> torch.Tensor:
    """0 and then `ends`, made to rise within 0..M whatever they hold."""
    return torch.cat((ends.new_zeros(1), ends.clamp(0, m))).long().cummax(0).values


def row_experts(ends: torch.Tensor, m: int) -> torch.Tensor:
    """The expert of each row, or E for none."""
    return torch.searchsorted(ends, torch.arange(m, dtype=ends.dtype, device=ends.device), right=True)


def named_experts(ids: torch.Tensor, experts: int) -> torch.Tensor:
    """The ids, with E for every one that is out of range, so that those sort past the last end."""
    return ids.clamp(-1, experts) % (experts + 1)


class Tiles(NamedTuple):
    experts: torch.Tensor  # [tiles]
    rows: torch.Tensor  # [tiles, height]. A place that is not used names some row all the same.
    used: torch.Tensor  # [tiles, height]
    places: torch.Tensor  # [M], where each row is among the flattened tiles. That of a row of no expert is not used.


def deal(ends: torch.Tensor, m: int) -> Tiles:
    """M >= 1 rows in tiles of the mean count, each of one expert, for a batched product of up to twice the work."""
    experts, device = len(ends), ends.device
    height, bounds = -(-m // experts), torch.cat((row_bounds(ends, m), ends.new_full((1,), m)))
    counts = (bounds.diff() + height - 1) // height
    stops = counts.cumsum(0)
    shifts = (stops - counts) * height - bounds[:-1]
    tile = torch.arange((m + min(experts + 1, m) * (height - 1)) // height, device=device)
    owner = torch.searchsorted(stops, tile, right=True).clamp_max(experts)
    rows = (tile * height - shifts[owner])[:, None] + torch.arange(height, device=device)
    used = (rows < bounds[owner + 1, None]) & (owner < experts)[:, None]
    places = torch.arange(m, device=device) + shifts[row_experts(bounds[1:], m)]
    return Tiles(owner.clamp_max(experts - 1), rows.clamp_max(m - 1), used, places)


def sort_by_expert(ids: torch.Tensor, experts: int) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """The flattened ids' places in order of expert, their `ends`, and which ids name an expert at all."""
    ids = named_experts(ids, experts)
    sorted_ids, order = ids.flatten().sort(stable=True)
    each = torch.arange(experts, dtype=ids.dtype, device=ids.device)
    return order, torch.searchsorted(sorted_ids, each, right=True, out_int32=True), ids != experts
