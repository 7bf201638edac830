"""The gradients of a grouped product, from shapes that do not depend on the routing, so that nothing waits for it."""

import torch

from qmm import reference
from qmm.formats import ceil_div
from qmm.layouts.packing import unpack_experts
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import row_bounds

_MOST_WEIGHTS = 1 << 27  # dequantized at a time


def grouped_input(grad: torch.Tensor, ends: torch.Tensor, b_packed: Packed, scales: Scales) -> torch.Tensor:
    """Each row of `grad` times its expert's weight, in `grad`'s dtype.

    Rows are dealt into tiles of the mean count, each with one expert. Under any routing there are fewer than 2E, so a
    batched product does at most twice the work.
    """
    m, (experts, n, k), device = len(grad), b_packed.shape, grad.device
    result = grad.new_zeros((m + 1, k))  # the last row takes what empty places give
    if m == 0:
        return result[:m]
    height, bounds = ceil_div(m, experts), row_bounds(ends, m)
    counts = (bounds.diff() + height - 1) // height
    stops = counts.cumsum(0)
    tile = torch.arange((m + min(experts, m) * (height - 1)) // height, device=device)
    expert = torch.searchsorted(stops, tile, right=True).clamp_max(experts - 1)
    rows = (bounds[expert] + (tile - (stops - counts)[expert]) * height)[:, None] + torch.arange(height, device=device)
    rows = torch.where(rows < bounds[expert + 1, None], rows, m)
    step = max(1, _MOST_WEIGHTS // (n * k))
    for some_experts, some_rows in zip(expert.split(step), rows.split(step), strict=True):
        weights = reference.dequantize(unpack_experts(b_packed, scales, some_experts), grad.dtype)
        result.index_copy_(0, some_rows.flatten(), (grad[some_rows.clamp_max(m - 1)] @ weights).flatten(0, 1))
    return result[:m]


def grouped_bias(grad: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
    """Each expert's sum in fp32. `index_add_` would use atomics, and so not repeat its bits."""
    return torch.segment_reduce(grad.float(), "sum", offsets=row_bounds(ends, grad.shape[0]), unsafe=True, initial=0)
