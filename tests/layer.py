"""Holding an expert layer to the contract. Each product is judged on the input that it really had."""

import pytest
import torch

import qmm
from qmm.backends.base import config_key
from qmm.ops import dispatch, layer
from qmm.tensors.routing import sort_by_expert
from tests.support import DEVICE, assert_fused_within_contract, error_bound


def choices(counts, top_k, dtype=torch.int64):
    """Ids with that many slots for each expert, among some of no expert, whose weights are NaN."""
    far = 2**32 if dtype == torch.int64 else len(counts)  # Its low word names an expert.
    ids = [expert for expert, count in enumerate(counts) for _ in range(count)] + [-1, far]
    ids = torch.tensor(ids + [len(counts)] * (-len(ids) % top_k), dtype=dtype)
    ids = ids[torch.randperm(len(ids))].view(-1, top_k).to(DEVICE)
    return ids, torch.rand(ids.shape).to(DEVICE).where((ids >= 0) & (ids < len(counts)), torch.nan)


def run_layer(x, ids, weights, projections, epilogue, config, is_sorted):
    """The layer's result, and the first product's. Both start as NaN."""
    outs, run_routed = [], dispatch.run_routed
    options = {"backend": "triton" if config.kernel == "dot" else "cute", "config": config_key(config)}

    def poisoning(args):
        outs.append(args.out.fill_(torch.nan))
        run_routed(args)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dispatch, "run_routed", poisoning)
        patch.setattr(layer, "is_worth_sorting", lambda *sizes: is_sorted)
        return layer.run(x, ids, weights, *projections, epilogue, (options, options)), outs[0]


def check_layer(x, ids, weights, stacks, biases, epilogue, config, is_sorted):
    """Returns a function that runs the layer again, and its first result."""
    projections = [layer.Projection(*qmm.pack(q), bias) for q, bias in zip(stacks, biases, strict=True)]
    arguments = (x, ids, weights, projections, epilogue, config, is_sorted)
    (y, between), (order, ends, is_routed) = run_layer(*arguments), sort_by_expert(ids, stacks[0].shape[0])
    order, bound = order[: int(ends[-1])], error_bound(x, stacks[0], y)
    between = between[: len(order)] if is_sorted else between[order]
    sums, rows = (
        qmm.reference.grouped_matmul(a, q, ends, bias=bias, out_dtype=torch.float64)
        for a, q, bias in zip((x[order // ids.shape[1]], between), stacks, biases, strict=True)
    )
    assert_fused_within_contract(between, sums, epilogue, None, bound)
    slots = rows.new_zeros(ids.numel(), x.shape[1]).index_copy(0, order, rows).view(*ids.shape, -1)
    slots *= weights.where(is_routed, 0).unsqueeze(-1)
    errors, sizes = (y - slots.sum(1)).norm(dim=-1), slots.norm(dim=-1).sum(1)
    assert y.dtype == x.dtype and (errors <= bound * sizes).all(), f"worst relative error {(errors / sizes).max():.3g}"
    return lambda: run_layer(*arguments)[0], y
