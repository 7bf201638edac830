"""A weight whose first half of rows is the gate and whose second is `up`, in the order that a gated epilogue needs."""

import torch

from qmm.formats import BLOCK, GroupSize
from qmm.tensors.quantized import Quantized
from qmm.tensors.regroup import regroup


def alternate(x: torch.Tensor, dim: int) -> torch.Tensor:
    """The two halves of `dim`, which counts from the end, taking turns."""
    return torch.unflatten(x, dim, (2, -1)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def separate(x: torch.Tensor, dim: int) -> torch.Tensor:
    """The inverse of `alternate`."""
    return torch.unflatten(x, dim, (-1, 2)).transpose(dim - 1, dim).flatten(dim - 1, dim)


def _by_row(q: Quantized) -> dict[str, int]:
    """The fields that have an entry for each row, and along which dimension."""
    dims = dict.fromkeys(("codes", *q._group_tensors()), -2) | {"global_scale": -1}
    return {name: dims[name] for name, x in q._tensors().items() if name in dims and x.ndim and x.shape[dims[name]] > 1}


def interleaved(q: Quantized) -> Quantized:
    """Exactly. A block's scale is repeated for each of its rows."""
    if q.group_size == BLOCK:
        q = q._replace(group_size=BLOCK[1], **regroup(q, BLOCK[1], range(q.shape[-2]), range(q.shape[-1])))
    return q._replace(**{name: alternate(getattr(q, name), dim) for name, dim in _by_row(q).items()})


def restored(q: Quantized, group_size: GroupSize) -> Quantized:
    """The inverse of `interleaved`, for a weight that had `group_size`."""
    q = q._replace(**{name: separate(getattr(q, name), dim) for name, dim in _by_row(q).items()})
    if group_size != BLOCK:
        return q
    return q._replace(
        group_size=BLOCK, **{name: x[..., :: BLOCK[0], :].clone() for name, x in q._group_tensors().items()}
    )
