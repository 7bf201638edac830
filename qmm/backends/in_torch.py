"""What surrounds a product in the backends that have no fused kernel: the routing and the epilogue, in plain torch."""

from collections.abc import Callable
from typing import Any

import torch

from qmm import epilogue
from qmm.backends.base import GemmArgs, Launcher, Problem, Slots
from qmm.tensors.routing import named_experts, sort_by_expert

# It takes a matrix and, for a stack, each row's expert. It gives the product plus the bias.
Multiplier = Callable[[torch.Tensor, torch.Tensor | None, GemmArgs], torch.Tensor]


def launcher(problem: Problem, values: Callable[[Any], torch.Tensor], multiply: Multiplier) -> Launcher:
    """`values` turns the activations into the floats that are multiplied."""

    def launch(args: GemmArgs) -> None:
        assert args.out is not None
        x, slots, owners = values(args.a).reshape(-1, problem.weight.k), args.slots, None
        if problem.grouped:
            x, owners = _gathered(x, args, slots) if slots and slots.routing.gathers else (x, args.owners())
        y = epilogue.apply(problem.epilogue, multiply(x, owners, args), args.residual)
        if slots and not slots.routing.gathers:
            y = _combined(y, slots, args.b_packed.shape[0])
        args.out.copy_(y.view(args.out.shape))

    return launch


def _gathered(x: torch.Tensor, args: GemmArgs, slots: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token and expert. This fills the table."""
    order, top_k = torch.arange(args.m, device=x.device), slots.ids.shape[1]
    if slots.table is not None:
        order, ends, _ = sort_by_expert(slots.ids, args.b_packed.shape[0])
        slots.table.copy_(torch.cat((ends, order // top_k, order.argsort())))
    return x[order // top_k], args.owners()[order]


def _combined(y: torch.Tensor, slots: Slots, experts: int) -> torch.Tensor:
    is_routed = named_experts(slots.ids, experts) < experts
    if slots.table is not None:
        y = y[slots.table[-len(y) :].where(is_routed.flatten(), 0)]
    weighted = y.view(*slots.ids.shape, -1) * slots.weights.float().unsqueeze(-1)
    return weighted.where(is_routed.unsqueeze(-1), 0).sum(1)
