"""One rank's part of a quantized weight."""

import math

import torch

from qmm.errors import check_choice, check_type, one_of
from qmm.formats import BLOCK, FORMATS, GroupSize, ceil_div, group_extent
from qmm.tensors.quantized import Quantized
from qmm.tensors.regroup import regroup

_SMALLEST_GROUP = 16


def shard(q: Quantized, dim: int, rank: int, world_size: int) -> Quantized:
    """A copy of part `rank` of `world_size` equal parts of `q` along `dim`, with exactly the same values.

    A group that straddles two ranks is split, if the format has a group size that divides both pieces.
    """
    check_type("q", q, Quantized, "a qmm.Quantized")
    axes = len(q.shape)
    check_choice("dim", dim, (*range(axes), *range(-axes, 0)))
    if type(world_size) is not int or world_size < 1:
        raise ValueError(f"world_size must be a positive integer, got {world_size!r}")
    if type(rank) is not int or not 0 <= rank < world_size:
        raise ValueError(f"rank must be an integer in 0..{world_size - 1}, got {rank!r}")
    dim = dim % axes - axes
    size, group_size = q.shape[dim], _shard_group(q, dim, world_size)
    if group_size is None:
        working = [count for count in range(1, size + 1) if _shard_group(q, dim, count) is not None]
        groups = f" of {q.format} with group_size={q.group_size!r}" * (dim == -1)
        groups += " and sparse=True" * (dim == -1 and q.sparse)
        groups += " and a group_index" * (dim == -1 and q.group_index is not None)
        raise ValueError(f"world_size must be {one_of(working)} to split {'ENK'[dim]}={size}{groups}, got {world_size}")

    length = size // world_size
    start, window = rank * length, [range(extent) for extent in q.shape]
    window[dim] = range(start, start + length)
    fields = q._tensors()
    if dim == -3:
        fields = {name: part.narrow_copy(0, start, length) if part.ndim else part for name, part in fields.items()}
    else:
        fields["codes"] = q.codes.narrow_copy(dim, start, length)
        if dim == -1 and q.group_index is not None:
            assert isinstance(group_size, int)
            fields |= _renumber_groups(q, q.group_index.narrow(-1, start, length), ceil_div(length, group_size))
        else:
            fields |= regroup(q, group_size, window[-2], window[-1])
        if dim == -2 and q.global_scale is not None and q.global_scale.shape[-1:] == (size,):
            fields["global_scale"] = q.global_scale.narrow_copy(-1, start, length)
    codes, scales = fields.pop("codes"), fields.pop("scales", None)
    return Quantized(q.format, codes, scales, group_size=group_size, sparse=q.sparse, act=q.act, **fields)


def _renumber_groups(q: Quantized, index: torch.Tensor, count: int) -> dict[str, torch.Tensor]:
    """Keep only the groups that `index` names, numbered from 0, in room for `count`."""
    old, order = index.long().sort()
    new = (old.diff(prepend=old[..., :1]) != 0).cumsum(-1)
    kept = old.new_zeros((*index.shape[:-1], count)).scatter_(-1, new, old).unsqueeze(-2)
    fields = {name: values.take_along_dim(kept, -1) for name, values in q._group_tensors().items()}
    return fields | {"group_index": torch.empty_like(new).scatter_(-1, order, new)}


def _shard_group(q: Quantized, dim: int, world_size: int) -> GroupSize | None:
    """The group size of every rank's part, or None if there is none. Every rank gets the same answer."""
    length, rest = divmod(q.shape[dim], world_size)
    if rest:
        return None
    if q.sparse and dim == -1 and world_size > 1 and length % (4 * FORMATS[q.format].sparse_unit):
        return None  # the next part would start in the middle of the pattern
    if isinstance(q.group_size, str):
        return q.group_size
    if dim != -1:
        return (
            BLOCK[1] if dim == -2 and q.group_size == BLOCK and length % BLOCK[0] and world_size > 1 else q.group_size
        )
    width = group_extent(q.group_size, *q.shape[-2:])[1]
    if q.group_index is not None:
        # A part meets groups from all over K, and only a smaller nominal size gives it room for their scales.
        groups = int(q.group_index.reshape(-1, length).sort().values.diff().count_nonzero(dim=1).max()) + 1
        sizes = range(width, 0, -_SMALLEST_GROUP)
        return next((size for size in sizes if ceil_div(length, size) >= groups), None)
    if world_size == 1 or length % width == 0 or width >= q.shape[-1]:
        return q.group_size
    common = math.gcd(length, width)
    return common if FORMATS[q.format].scale == "float" and common % _SMALLEST_GROUP == 0 else None
