"""The pattern of a sparse weight: at most two of every four units are not zero. See `Format.sparse_unit`."""

import torch
import torch.nn.functional as F

from qmm.formats import Format, GroupSize, group_extent
from qmm.tensors.chunks import stack_chunks


def fours(x: torch.Tensor, kind: Format) -> torch.Tensor:
    """[..., K] as [..., fours, 4, unit], with zeros to fill the last."""
    return F.pad(x, (0, -x.shape[-1] % (4 * kind.sparse_unit))).reshape(*x.shape[:-1], -1, 4, kind.sparse_unit)


def zero_points(zeros: torch.Tensor, group_size: GroupSize, n: int, k: int, rows: slice) -> torch.Tensor:
    """The zero point of each code in `rows`."""
    height, width = group_extent(group_size, n, k)
    row = torch.arange(rows.start, rows.stop, device=zeros.device) // height
    return zeros[..., row, :][..., torch.arange(k, device=zeros.device) // width]


def as_sparse_codes(
    codes: torch.Tensor, kind: Format, zeros: torch.Tensor | None, group_size: GroupSize
) -> torch.Tensor:
    """Check the pattern, and store -0.0 as +0.0."""
    if codes.is_meta:
        return codes
    element, (n, k), stacked = kind.element, codes.shape[-2:], codes.ndim == 3
    stack = codes if stacked else codes[None]
    canonical = stack if element.is_integer else torch.empty_like(stack)
    for experts, rows in stack_chunks(len(stack), n, k):
        part = stack[experts, rows]
        if not element.is_integer:
            part = canonical[experts, rows] = part.masked_fill(part == element.high_bit, 0)
        if zeros is None:
            nonzero = part != element.zero_code
        else:
            nonzero = part != zero_points(zeros[experts] if stacked else zeros, group_size, n, k, rows)
        counts = fours(nonzero, kind).any(-1).sum(-1, dtype=torch.uint8)
        if counts.max() > 2:
            expert, row, four = (counts > 2).nonzero()[0].tolist()
            width, units = 4 * kind.sparse_unit, "values" if kind.sparse_unit == 1 else "aligned pairs"
            place = f"{experts.start + expert}, " * stacked + f"{rows.start + row}, "
            raise ValueError(
                f"codes of a sparse {kind.name} weight must have at most 2 nonzero {units} in every 4, got "
                f"{counts[expert, row, four]} in codes[{place}{four * width}:{min((four + 1) * width, k)}]"
            )
    return canonical if stacked else canonical[0]
