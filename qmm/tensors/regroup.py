"""The same weight with its scales, zero points and offsets repeated over smaller groups."""

import torch

from qmm.formats import GroupSize, group_extent
from qmm.tensors.quantized import Quantized


def regroup(q: Quantized, group_size: GroupSize, rows: range, columns: range) -> dict[str, torch.Tensor]:
    """The group fields of a window of `q`, in groups that must each lie within one of `q`'s."""
    old_height, old_width = group_extent(q.group_size, *q.shape[-2:])
    height, width = group_extent(group_size, len(rows), len(columns))
    row = torch.arange(rows.start, rows.stop, height, device=q.device) // old_height
    column = torch.arange(columns.start, columns.stop, width, device=q.device) // old_width
    return {name: values.index_select(-2, row).index_select(-1, column) for name, values in q._group_tensors().items()}
