"""Joining weights into one: those that read the same input, such as q, k and v, or a layer's experts."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch

from qmm.errors import check_type
from qmm.formats import BLOCK, FORMATS, GroupSize, group_extent, scale_shape
from qmm.tensors.quantized import GROUP_FIELDS, Quantized
from qmm.tensors.regroup import regroup

_UNIT_SCALES = {"float": 1, "e4m3": 0x38, "e8m0": 127}


def concat(weights: Sequence[Quantized], *, interleave: bool = False) -> Quantized:
    """One weight with the rows of all of `weights`, exactly.

    Global, tensor and block scales that cannot be shared are expanded to one row each, and groups of different sizes
    are split to a common one. With `interleave`, weights of one N take turns row by row, as a gated `Epilogue` needs.
    """
    check_type("weights", weights, Sequence, "a list or tuple of qmm.Quantized")
    if not weights:
        raise ValueError("weights must hold at least one qmm.Quantized, got none")
    for index, q in enumerate(weights):
        check_type(f"weights[{index}]", q, Quantized, "a qmm.Quantized")
        _check_alike(weights[0], q, index)
        if interleave:
            _check_traits({"N to be interleaved": weights[0].shape[-2]}, {"N to be interleaved": q.shape[-2]}, index)

    def join(values: list[torch.Tensor], dim: int = -2) -> torch.Tensor:
        return torch.stack(values, dim).flatten(dim - 1, dim) if interleave else torch.cat(values, dim)

    first, group_size = weights[0], _common_group(weights, interleave)
    parts = [regroup(q, group_size, range(q.shape[-2]), range(q.shape[-1])) for q in weights]
    filled = (_filled(weights, group_size, name, [part.get(name) for part in parts]) for name in GROUP_FIELDS)
    scales, zeros, offsets = (join(values) if values else None for values in filled)
    return Quantized(
        first.format,
        join([q.codes for q in weights]),
        scales,
        group_size=group_size,
        zeros=zeros,
        offsets=offsets,
        global_scale=_join_global_scales(weights, join),
        group_index=first.group_index,
        sparse=first.sparse,
        act=first.act,
        act_scale=first.act_scale,
    )


def stack(weights: Sequence[Quantized]) -> Quantized:
    """[N, K] weights of one kind as the experts of one [E, N, K] weight, exactly."""

    def traits(q: Quantized) -> dict[str, object]:
        return _shared_traits(q) | {"N": q.shape[0], "group_size": q.group_size, "calibration": q.act_scale is not None}

    first = weights[0]
    for index, q in enumerate(weights):
        _check_traits(traits(first), traits(q), index)
    fields = {
        name: _filled(weights, first.group_size, name, [getattr(q, name) for q in weights]) for name in GROUP_FIELDS
    }
    fields["act_scale"] = [q.act_scale for q in weights if q.act_scale is not None]
    if any(q.group_index is not None for q in weights):
        in_order = torch.arange(first.shape[1], device=first.device) // group_extent(first.group_size, *first.shape)[1]
        fields["group_index"] = [in_order if q.group_index is None else q.group_index for q in weights]
    if any(q.global_scale is not None for q in weights):
        one = first.codes.new_ones(1, dtype=torch.float32)
        scales = torch.broadcast_tensors(one, *(one if q.global_scale is None else q.global_scale for q in weights))
        fields["global_scale"] = list(scales[1:])
    joined: dict[str, Any] = {name: torch.stack(values) for name, values in fields.items() if values}
    codes = torch.stack([q.codes for q in weights])
    static: dict[str, Any] = {"group_size": first.group_size, "sparse": first.sparse, "act": first.act}
    return Quantized(first.format, codes, joined.pop("scales", None), **joined, **static)


def _shared_traits(q: Quantized) -> dict[str, object]:
    traits = {"format": q.format, "K": q.shape[-1], "number of experts": q.shape[0] if len(q.shape) == 3 else None}
    return traits | {"device": str(q.device), "act": q.act or "none", "sparse": q.sparse}


def _check_traits(first: dict[str, object], other: dict[str, object], index: int) -> None:
    for name, wanted in first.items():
        if (given := other[name]) != wanted:
            raise ValueError(f"weights must have the same {name}, got {wanted!r} and, in weights[{index}], {given!r}")


def _check_alike(first: Quantized, q: Quantized, index: int) -> None:
    _check_traits(_shared_traits(first), _shared_traits(q), index)
    for name in ("group_index", "act_scale"):
        if not _same(getattr(first, name), getattr(q, name)):
            raise ValueError(f"weights must have the same {name}, got another in weights[{index}] than in weights[0]")
    if q.group_index is not None and q.group_size != first.group_size:
        raise ValueError(
            f"weights with a group_index must have the same group_size, got {first.group_size} and {q.group_size}"
        )


def _same(one: torch.Tensor | None, other: torch.Tensor | None) -> bool:
    if one is None or other is None:
        return one is other
    return one.is_meta or torch.equal(one, other)


def _common_group(weights: Sequence[Quantized], interleave: bool) -> GroupSize:
    blocks_stay_whole = not interleave and all(q.shape[-2] % BLOCK[0] == 0 for q in weights[:-1])
    if blocks_stay_whole and all(q.group_size == BLOCK for q in weights):
        return BLOCK
    widths = [group_extent(q.group_size, *q.shape[-2:])[1] for q in weights if not isinstance(q.group_size, str)]
    return math.gcd(*widths) if widths else "channel"


def _filled(
    weights: Sequence[Quantized], group_size: GroupSize, name: str, parts: list[torch.Tensor | None]
) -> list[torch.Tensor]:
    """A weight that lacks the field gets the value that changes nothing. Joining widens mixed floats to fp32."""
    example, kind = next((part for part in parts if part is not None), None), FORMATS[weights[0].format]
    if example is None:
        return []
    neutral = {"scales": _UNIT_SCALES[kind.scale], "zeros": kind.element.zero_code, "offsets": 0}[name]
    return [
        example.new_full((*q.shape[:-2], *scale_shape(group_size, *q.shape[-2:])), neutral) if part is None else part
        for q, part in zip(weights, parts, strict=True)
    ]


def _join_global_scales(weights: Sequence[Quantized], join: Callable[..., torch.Tensor]) -> torch.Tensor | None:
    first, one = weights[0].global_scale, weights[0].codes.new_ones((), dtype=torch.float32)
    if (first is None or first.ndim == 0) and all(_same(first, q.global_scale) for q in weights):
        return first
    return join([(one if q.global_scale is None else q.global_scale).expand(q.shape[:-1]) for q in weights], -1)
