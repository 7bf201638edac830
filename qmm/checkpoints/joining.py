"""Rearranging a checkpoint's weights into a model's, without changing a value."""

import math
from collections.abc import Sequence

import torch

from qmm.checkpoints.calibration import stack_with_gaps
from qmm.elements import INT4, INT8
from qmm.formats import BLOCK, FORMATS, group_extent
from qmm.tensors.concat import concat
from qmm.tensors.quantized import Quantized
from qmm.tensors.regroup import regroup


def take_rows(q: Quantized, order: torch.Tensor) -> Quantized:
    """The rows of a matrix that `order`, on the CPU, names. Blocks that would be cut become groups."""
    size = q.group_size
    sources = order // group_extent(size, *q.shape)[0]
    if size == "tensor":
        sources = sources[:1]
    elif size == BLOCK:
        leaders = sources[:: BLOCK[0]]
        is_whole = torch.equal(leaders.repeat_interleave(BLOCK[0])[: len(order)], sources)
        sources, size = (leaders, size) if is_whole else (sources, BLOCK[1])
    fields = {name: values[sources] for name, values in q._group_tensors().items()}
    if q.global_scale is not None and q.global_scale.ndim:
        fields["global_scale"] = q.global_scale[order]
    return q._replace(codes=q.codes[order], _shape=(len(order), q.shape[1]), group_size=size, **fields)


def is_transposable(format: str, group_size: object) -> bool:
    """Whether a weight's scales would serve its transpose."""
    return format != "int4" and group_size in ("tensor", BLOCK)


def transposed(q: Quantized) -> Quantized:
    fields = {name: values.mT.contiguous() for name, values in (q._group_tensors() | {"codes": q.codes}).items()}
    return q._replace(_shape=tuple(fields["codes"].shape), **fields)


def join_rows(parts: Sequence[Quantized]) -> Quantized:
    """The parts read one input, so the largest of their activation scales clips none of it."""
    if len(parts) == 1:
        return parts[0]
    scale = max((q.act_scale for q in parts if q.act_scale is not None), key=float, default=None)
    return concat([q._replace(act_scale=scale) for q in _of_one_kind(parts)])


def join_experts(experts: Sequence[Quantized]) -> Quantized:
    experts, sizes = _of_one_kind(experts), {q.group_size for q in experts}
    widths = [size for size in sizes if isinstance(size, int)]
    if len(sizes) > 1 and widths and all(q.group_index is None and FORMATS[q.format].scale == "float" for q in experts):
        size = math.gcd(*widths, BLOCK[1] * (BLOCK in sizes))
        experts = [q._replace(group_size=size, **regroup(q, size, *map(range, q.shape))) for q in experts]
    return stack_with_gaps(experts)


def _of_one_kind(weights: Sequence[Quantized]) -> list[Quantized]:
    """A tool may leave some experts unpruned, or give some more bits."""
    weights = [q._widened() for q in weights]
    if not all(q.sparse for q in weights):  # No dense weight has the doubled groups of sparse NVFP4 or MX.
        weights = [q._replace(sparse=False) if FORMATS[q.format].scale == "float" else q for q in weights]
    if any(q.format == "int8" for q in weights):
        weights = [_as_int8(q) if q.format == "int4" else q for q in weights]
    return weights


def _as_int8(q: Quantized) -> Quantized:
    shift = INT8.zero_code - INT4.zero_code
    return q._replace(format="int8", codes=q.codes + shift, zeros=None if q.zeros is None else q.zeros + shift)
