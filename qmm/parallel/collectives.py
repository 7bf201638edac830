"""Collectives with their gradients, for a loss that every rank computes alike."""

import functools
from typing import Any

import torch
import torch.distributed as dist


def _sum(x: torch.Tensor, group: Any) -> torch.Tensor:
    total = x.to(torch.float32, memory_format=torch.contiguous_format, copy=True)
    dist.all_reduce(total, group=group)
    return total.to(x.dtype)


def _gather(x: torch.Tensor, group: Any) -> torch.Tensor:
    parts = [x.new_empty(x.shape) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, x.contiguous(), group=group)
    return torch.cat(parts, dim=-1)


def _split(x: torch.Tensor, group: Any) -> torch.Tensor:
    return x.chunk(dist.get_world_size(group), dim=-1)[dist.get_rank(group)].contiguous()


def _keep(x: torch.Tensor, group: Any) -> torch.Tensor:
    return x.view_as(x)


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: torch.Tensor, group: Any, there: Any, back: Any) -> Any:
        ctx.group, ctx.back = group, back
        return there(x, group)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> Any:
        return ctx.back(grad, ctx.group), None, None, None


def _exchange(x: torch.Tensor, group: Any, there: Any, back: Any) -> torch.Tensor:
    y: torch.Tensor = _Exchange.apply(x, group, there, back) if x.requires_grad else there(x, group)  # type: ignore[no-untyped-call]
    return y


# The input of `replicated` is the same on every rank, and each rank's use of it adds to its gradient.
replicated = functools.partial(_exchange, there=_keep, back=_sum)
summed = functools.partial(_exchange, there=_sum, back=_keep)
gathered = functools.partial(_exchange, there=_gather, back=_split)
split = functools.partial(_exchange, there=_split, back=_gather)
