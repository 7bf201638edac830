"""A whole layer of experts, from the router's choices to their weighted sum.

It is two products. The first one's launcher also sorts the slots, and the second one's adds up their rows.
"""

import functools
from typing import Any, NamedTuple

import torch

from qmm.backends.base import GemmArgs, Routing, Slots
from qmm.epilogue import Epilogue
from qmm.formats import ceil_div
from qmm.ops import dispatch, library, operands
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.torch_compat import PLAIN_TYPES, current_device, is_observed

MOST_UNSORTED_CHOICES = 16  # A CTA that adds up a token's slots needs a warp for each.
_MOST_TEMPORARY_BYTES = 512 << 20
_MOST_SLOTS = 1 << 17  # Sorting keeps a bit for each in shared memory.
Options = dict[str, Any]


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
    return run(x, ids, weights, first, second, epilogue)


def most_slots(second: Spec, dtype: torch.dtype) -> int:
    """Those that are worked on at a time."""
    return max(1, min(_MOST_SLOTS, _MOST_TEMPORARY_BYTES // ((second.n + second.k) * dtype.itemsize)))


def is_worth_sorting(stack: Spec, tokens: int, top_k: int) -> bool:
    """It is once slots are likely to share an expert. Some cards' only sparse kernel needs it to be batch-invariant."""
    return stack.sparse or top_k > MOST_UNSORTED_CHOICES or (tokens > 1 and 4 * tokens * top_k > stack.shape[0])


@functools.cache
def routings(is_sorted: bool, top_k: int) -> tuple[Routing, Routing]:
    """The parts of the two products."""
    return Routing(True, not is_sorted), Routing(False, not is_sorted, 0 if is_sorted else top_k)


def run(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    first: Projection,
    second: Projection,
    epilogue: Epilogue,
    options: tuple[Options, Options] = ({}, {}),
) -> torch.Tensor:
    """`expert_layer` on real tensors. Tests and benchmarks give each product a `backend` and a `config`."""
    if x.is_cuda and x.get_device() != current_device():
        with torch.cuda.device(x.device):
            return run(x, ids, weights, first, second, epilogue, options)
    x, ids, weights, out = x.contiguous(), ids.contiguous(), weights.contiguous(), x.new_empty(x.shape)
    passes = ceil_div(ids.numel(), most_slots(second.b_packed._spec, x.dtype))
    if passes == 1:
        _run_pass(x, ids, weights, out, first, second, epilogue, options)
    elif passes > 1:
        for pieces in zip(x.chunk(passes), ids.chunk(passes), weights.chunk(passes), out.chunk(passes), strict=True):
            _run_pass(*pieces, first, second, epilogue, options)
    return out


def _run_pass(
    x: torch.Tensor,
    ids: torch.Tensor,
    weights: torch.Tensor,
    out: torch.Tensor,
    first: Projection,
    second: Projection,
    epilogue: Epilogue,
    options: tuple[Options, Options],
) -> None:
    (experts, _, inner), (tokens, top_k), m = second.b_packed._spec.shape, ids.shape, ids.numel()
    gathering, adding = routings(is_worth_sorting(first.b_packed._spec, tokens, top_k), top_k)
    table = None if gathering.by_slot else x.new_empty(experts + 2 * m, dtype=torch.int32)
    slots, between = Slots(gathering, ids, weights, table), x.new_empty((m, inner))
    if operands.differs_by_expert(first.scales):  # Each slot then becomes a token of its own.
        x, slots = x.repeat_interleave(top_k, 0), slots._replace(ids=ids.view(m, 1))
    args = GemmArgs(x, *first[:2], None, first.bias, between, x.dtype, epilogue=epilogue, slots=slots, **options[0])
    dispatch.run_routed(args)
    slots = Slots(adding, ids, weights, table)
    dispatch.run_routed(GemmArgs(between, *second[:2], None, second.bias, out, x.dtype, slots=slots, **options[1]))


def _operator(x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor, *rest: Any) -> torch.Tensor:
    activation, gated, limit, *stacks = rest
    halves = stacks[: len(stacks) // 2], stacks[len(stacks) // 2 :]
    first, second = (Projection(*library.parse_weight(tuple(weight)), bias) for bias, *weight in halves)
    return run(x, ids, weights, first, second, Epilogue(activation, gated=gated, limit=limit))


_STACK = f"Tensor? bias, {library.WEIGHT}"
_ROUTED = "Tensor x, Tensor ids, Tensor weights, str? activation, bool gated, float? limit"
_schema = f"expert_layer({_ROUTED}, {_STACK}, {_STACK.replace(',', '_2,')}_2) -> Tensor"
library.define(_schema, _operator, lambda x, *_: x.new_empty(x.shape))
