"""A sparse weight's codes as qmm's files hold them: those that are kept, and their positions."""

import torch

from qmm.formats import FORMATS, Format, GroupSize, ceil_div
from qmm.layouts.metadata import compress, expand
from qmm.tensors.chunks import stack_chunks
from qmm.tensors.quantized import Quantized
from qmm.tensors.sparsity import fours, zero_points


def counts(kind: Format, k: int) -> tuple[int, int]:
    """The kept codes and the 4-bit positions of one row."""
    positions = ceil_div(k, 4 * kind.sparse_unit)
    return 2 * kind.sparse_unit * positions, positions


def _blank(
    kind: Format, shape: tuple[int, ...], zeros: torch.Tensor | None, group_size: GroupSize, device: torch.device
) -> torch.Tensor:
    """The codes of a weight of zeros, as a stack."""
    *_, n, k = shape
    if zeros is None:
        return torch.full((), kind.element.zero_code, dtype=torch.uint8, device=device).expand(shape).view(-1, n, k)
    return zero_points(zeros, group_size, n, k, slice(0, n)).reshape(-1, n, k)


def _whole_fours(part: torch.Tensor, kind: Format) -> torch.Tensor:
    return fours(part, kind).flatten(0, 1).flatten(1)


def split(q: Quantized) -> tuple[torch.Tensor, torch.Tensor]:
    kind, blank = FORMATS[q.format], _blank(FORMATS[q.format], q.shape, q.zeros, q.group_size, q.device)
    codes = q.codes.reshape(blank.shape)
    kept, positions = (codes.new_empty((*blank.shape[:2], count)) for count in counts(kind, q.shape[-1]))
    for chunk in stack_chunks(*blank.shape, meta=codes.is_meta):
        parts = compress(_whole_fours(codes[chunk], kind), _whole_fours(codes[chunk] != blank[chunk], kind), kind)
        kept[chunk], positions[chunk] = (part.unflatten(0, codes[chunk].shape[:2]) for part in parts)
    return kept.view(*q.shape[:-1], -1), positions.view(*q.shape[:-1], -1)


def join(
    kept: torch.Tensor, positions: torch.Tensor, kind: Format, k: int, zeros: torch.Tensor | None, group_size: GroupSize
) -> torch.Tensor:
    """The inverse of `split`."""
    if not positions.is_meta and (positions & 3 >= positions >> 2).any():
        raise ValueError("positions must name two places of every four in ascending order, got a pair that does not")
    shape = (*kept.shape[:-1], k)
    blank = _blank(kind, shape, zeros, group_size, kept.device)
    codes = kept.new_empty(blank.shape)
    kept, positions = kept.view(*blank.shape[:2], -1), positions.view(*blank.shape[:2], -1)
    for chunk in stack_chunks(*blank.shape, meta=codes.is_meta):
        rows = expand(kept[chunk].flatten(0, 1), positions[chunk].flatten(0, 1), _whole_fours(blank[chunk], kind), kind)
        codes[chunk] = rows[:, :k].unflatten(0, blank[chunk].shape[:2])
    return codes.view(shape)
