"""A whole layer of experts, from the router's choices to their weighted sum."""

from typing import Any, NamedTuple

import torch

from qmm.backends.base import GemmArgs
from qmm.epilogue import Epilogue
from qmm.ops import dispatch, library
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import sort_by_expert
from qmm.tensors.torch_compat import PLAIN_TYPES, is_observed


class Projection(NamedTuple):
    b_packed: Packed
    scales: Scales
    bias: torch.Tensor | None


def expert_layer(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, first: Projection, second: Projection, epilogue: Epilogue
) -> torch.Tensor:
    """`sum_j weights[t, j] * second[e](epilogue(first[e](x[t])))` with `e = ids[t, j]`, without a gradient.

    `x` is [tokens, H], and `ids` and `weights` are [tokens, top_k], on the stacks' device. An id outside 0..E-1 adds
    nothing, whatever its weight. Under a gated epilogue, the rows of `first` alternate between gate and up.
    """
    if is_observed(x) or type(first.b_packed._words) not in PLAIN_TYPES:
        stacks = [part for each in (first, second) for part in (each.bias, *library.weight_arguments(*each[:2]))]
        fusion = (epilogue.activation, epilogue.gated, epilogue.limit)
        return torch.ops.qmm.expert_layer(x, ids, weights, *fusion, *stacks)  # type: ignore[no-any-return]
    return _run(x, ids, weights, first, second, epilogue)


def _run(
    x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, first: Projection, second: Projection, epilogue: Epilogue
) -> torch.Tensor:
    order, ends, is_routed = sort_by_expert(ids, first.b_packed.shape[0])
    rows = x[order // ids.shape[1]]
    rows = dispatch.run(
        GemmArgs(rows, first.b_packed, first.scales, ends, first.bias, None, x.dtype, epilogue=epilogue)
    )
    rows = dispatch.run(GemmArgs(rows, second.b_packed, second.scales, ends, second.bias, None, x.dtype))
    slots = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, x.shape[1])
    return (slots * weights.where(is_routed, 0).unsqueeze(-1)).sum(-2).to(x.dtype)


def _operator(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    activation, gated, limit, *stacks = rest
    halves = stacks[: len(stacks) // 2], stacks[len(stacks) // 2 :]
    first, second = (Projection(*library.parse_weight(tuple(weight)), bias) for bias, *weight in halves)
    return _run(x, ids, weights, first, second, Epilogue(activation, gated=gated, limit=limit))


_STACK = f"Tensor? bias, {library.WEIGHT}"
_ROUTED = "Tensor x, Tensor ids, Tensor weights, str? activation, bool gated, float? limit"
_schema = f"expert_layer({_ROUTED}, {_STACK}, {_STACK.replace(',', '_2,')}_2) -> Tensor"
library.define(_schema, _operator, lambda x, *_: x.new_empty(x.shape))
