"""Moving rows between tokens and experts, with a gradient that keeps only indices and uses no atomics."""

from typing import Any

import torch

from qmm.ops import library


def gather(x: torch.Tensor, sources: torch.Tensor, readers: torch.Tensor) -> torch.Tensor:
    """Row `i` of the result is the sum of `x[sources[i]]`. `readers[j]` lists the rows that `x[j]` goes into."""
    return library.differentiable(torch.ops.qmm.gather_rows, x, sources, readers)


def _gather(x: torch.Tensor, sources: torch.Tensor, readers: torch.Tensor) -> torch.Tensor:
    rows = x.index_select(0, sources.flatten())
    return rows if sources.shape[1] == 1 else rows.unflatten(0, sources.shape).sum(1, dtype=x.dtype)


def _shape(x: torch.Tensor, sources: torch.Tensor, readers: torch.Tensor) -> torch.Tensor:
    return x.new_empty((sources.shape[0], x.shape[1]))


def _save(ctx: Any, inputs: tuple[torch.Tensor, ...], output: torch.Tensor) -> None:
    library.keep(ctx, *inputs[1:])


def _backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return gather(grad, *reversed(ctx.saved_tensors)), None, None


def _tangent(ctx: Any, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return gather(x, *ctx.saved_tensors)


_schema = "gather_rows(Tensor x, Tensor sources, Tensor readers) -> Tensor"
library.define(_schema, _gather, _shape, _backward, _save, _tangent)
