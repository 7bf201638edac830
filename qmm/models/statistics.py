"""The second moments of what layers multiply, gathered while a model runs."""

import contextlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
import torch.nn.functional as F

from qmm.nn import stand_ins
from qmm.nn.gating import Gating
from qmm.nn.selection import expert_weights

Layer = torch.nn.Module
Inputs = list[Any]


def fields(layer: Layer) -> tuple[str, ...]:
    """The names of its weights, of which fused experts have two."""
    return ("weight",) if "weight" in layer._parameters else expert_weights(layer)


def as_weight(layer: Layer, parameter: torch.Tensor) -> torch.Tensor:
    """A view of [N, K] or [E, N, K]."""
    if len(fields(layer)) == 1:
        return stand_ins.as_matrix(layer, parameter)
    from qmm.transformers import experts

    return experts.as_stack(layer, parameter)


@contextlib.contextmanager
def watching(layers: Iterable[Layer], see: Callable[[Layer, Inputs], None]) -> Iterator[None]:
    def hook(layer: Layer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        see(layer, [*args, *kwargs.values()])

    with contextlib.ExitStack() as stack:
        for layer in layers:
            stack.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        yield


def rows(x: torch.Tensor, real: torch.Tensor | None) -> torch.Tensor:
    """`x` as a matrix. `real` marks the tokens that are not padding, if any are."""
    x = x.reshape(-1, x.shape[-1])
    return x if real is None or len(real) != len(x) else x[real.to(x.device)]


def add_product(total: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    """`total + x.T @ x` in fp32, in place."""
    x = x.float()
    return (x.new_zeros(x.shape[1], x.shape[1]) if total is None else total).addmm_(x.T, x)


class Hessians:
    """Of any layers, however often they are called. Layers that take one tensor in a row share a sum."""

    def __init__(self) -> None:
        self.real: torch.Tensor | None = None  # of the sample that is running
        self._sums: dict[tuple[tuple[Layer, str], ...], torch.Tensor] = {}
        self._gatings: dict[Layer, Gating | None] = {}
        self._takers: list[tuple[Layer, str]] = []
        self._input = self._copy = torch.empty(0)

    def see(self, layer: Layer, inputs: Inputs) -> None:
        if len(fields(layer)) > 1:
            self._see_experts(layer, *inputs)
            return
        x = inputs[0]
        if x is not self._input or (layer, "weight") in self._takers or not torch.equal(x, self._copy):
            self.flush()
            self._input, self._copy = x, x.clone()  # The model may overwrite its own.
        self._takers.append((layer, "weight"))

    def flush(self) -> None:
        """Call this after each sample."""
        if takers := tuple(self._takers):
            self._sums[takers] = add_product(self._sums.get(takers), rows(self._copy, self.real))
        self._takers, self._input = [], torch.empty(0)

    def of(self, layer: Layer, field: str) -> torch.Tensor | None:
        """None if the layer never ran."""
        sums = [total for takers, total in self._sums.items() if (layer, field) in takers]
        return sum(sums[1:], sums[0]) if sums else None

    def _see_experts(self, layer: Any, x: torch.Tensor, *routing: torch.Tensor) -> None:
        """A token counts as much as the router weights it."""
        from qmm.transformers.experts import gating_of

        gating = self._gatings[layer] = self._gatings.get(layer) or gating_of(layer)
        real = self.real
        assert gating is not None
        if not routing:  # Llama 4 gives each expert every token, already weighted.
            x, count = x.reshape(-1, x.shape[-1]), len(layer.down_proj)
            owners = torch.arange(len(x), device=x.device)[:, None] // (len(x) // count)
            routing = (torch.where(x.any(1, keepdim=True), owners, -1), torch.ones_like(owners))
            real = None if real is None else real.repeat(count)
        x, ids, weights = (rows(each, real) for each in (x, *routing))
        totals, (first, _) = [], fields(layer)
        for field in fields(layer):
            count, _, k = as_weight(layer, getattr(layer, field)).shape
            if (key := ((layer, field),)) not in self._sums:
                self._sums[key] = x.new_zeros((count, k, k), dtype=torch.float32)
            totals.append(self._sums[key])
        gate_up, bias = as_weight(layer, getattr(layer, first)), getattr(layer, f"{first}_bias", None)
        sorted_ids, order = ids.flatten().sort(stable=True)
        chosen, counts = (each.tolist() for each in sorted_ids.unique_consecutive(return_counts=True))
        for expert, slots in zip(chosen, order.split(counts), strict=True):
            if 0 <= expert < count:
                taken, share = x[slots // ids.shape[1]], weights.flatten()[slots, None].float()
                inner = gating.apply(F.linear(taken, gate_up[expert], None if bias is None else bias[expert]))
                add_product(totals[0][expert], taken * share)
                add_product(totals[1][expert], inner * share)
