"""A mixture-of-experts layer: everything that comes after the router."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.checkpoint import checkpoint

from qmm.api import grouped_matmul
from qmm.errors import FLOAT_DTYPES, check_tensor, check_type
from qmm.nn.gating import Gating
from qmm.nn.packed_module import PackedModule, autocast_input
from qmm.ops.layer import Projection, expert_layer
from qmm.ops.rows import gather
from qmm.tensors import halves
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.quantized import Quantized
from qmm.tensors.routing import sort_by_expert
from qmm.tensors.torch_compat import is_transformed


class _Projection(PackedModule):
    """One projection of every expert."""

    def __init__(self, q: Quantized, bias: torch.Tensor | None, act: str | None) -> None:
        super().__init__(q, bias, act)
        self.num_experts, self.out_features, self.in_features = q.shape

    @property
    def _shape(self) -> tuple[int, ...]:
        return self.num_experts, self.out_features, self.in_features

    def _operands(self) -> Projection:
        """With the bias in the order of the packed rows."""
        return Projection(*self._packed(), self._parameters["bias"])

    def forward(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        b_packed, scales, bias = self._operands()
        return grouped_matmul(rows, b_packed, scales, ends, bias=bias)

    def extra_repr(self) -> str:
        return f"shape={list(self._shape)}, bias={self.bias is not None}, {self._describe_weight()}"


class _Halves(_Projection):
    """A gate above `up`. Its rows are packed in turns, so that a kernel finds each pair in one thread."""

    @property
    def _spec(self) -> Spec:
        return dataclasses.replace(super()._spec, group_size=self._group_size)

    def _pack(self, q: Quantized, **options: Any) -> tuple[Packed, Scales]:
        self._group_size = q.group_size
        return super()._pack(halves.interleaved(q), **options)

    def to_quantized(self) -> Quantized:
        return halves.restored(super().to_quantized(), self._group_size)

    def _operands(self) -> Projection:
        bias = self._parameters["bias"]
        return Projection(*self._packed(), None if bias is None else halves.alternate(bias, -1))

    def forward(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        return halves.separate(super().forward(rows, ends), -1)


def _is_bare(part: torch.nn.Module) -> bool:
    """Whether nothing has hooked or replaced a projection, as offloading does, so that its call can be left out."""
    hooked = part._forward_pre_hooks or part._forward_hooks or "forward" in part.__dict__
    return type(part) in (_Projection, _Halves) and not hooked


def _recomputed(function: Callable[..., torch.Tensor], *inputs: torch.Tensor) -> torch.Tensor:
    """Keep only the inputs for backward, unless `torch.func` forbids the hooks that this takes."""
    if is_transformed() or not torch.is_grad_enabled():
        return function(*inputs)
    return checkpoint(function, *inputs, use_reentrant=False, preserve_rng_state=False)  # type: ignore[no-any-return]


def _check_stack(name: str, q: Quantized, bias: torch.Tensor | None) -> None:
    check_type(name, q, Quantized, "a qmm.Quantized")
    if len(q.shape) != 3:
        raise ValueError(f"{name} must be a stack of experts, [E, N, K], got shape {list(q.shape)}")
    if bias is not None:
        check_tensor(f"{name}_bias", bias, FLOAT_DTYPES, shape=tuple(q.shape[:2]), device=q.device)


class Experts(torch.nn.Module):
    """Sends each token through the experts that a router chose for it, and adds up their weighted results.

    `gate_up` is [E, 2I, H], with the gate's rows first or, if `interleaved`, the even ones; `down` is [E, H, I]. An
    expert computes `down(activation(gate) * up)`, with `up + 1` under "gpt_oss". `limit` first clamps the gate from
    above and `up` from both sides. `act` overrides both weights' own.

    A `gate_up` of [E, I, H] has no gate, and an expert then computes `down(activation(up))`.
    """

    def __init__(
        self,
        gate_up: Quantized,
        down: Quantized,
        *,
        gate_up_bias: torch.Tensor | None = None,
        down_bias: torch.Tensor | None = None,
        activation: str = "silu",
        interleaved: bool = False,
        limit: float | None = None,
        act: str | None = None,
    ) -> None:
        _check_stack("gate_up", gate_up, gate_up_bias)
        _check_stack("down", down, down_bias)
        count, hidden, inner = down.shape
        if gate_up.shape not in ((count, 2 * inner, hidden), (count, inner, hidden)):
            raise ValueError(
                f"gate_up and down must have shapes [E, 2I, H] and [E, H, I], or with no gate [E, I, H] first, "
                f"got {list(gate_up.shape)} and {list(down.shape)}"
            )
        if gate_up.device != down.device:
            raise ValueError(f"gate_up and down must be on one device, got {gate_up.device} and {down.device}")
        super().__init__()
        self.num_experts, self._gating = count, Gating(activation, interleaved, limit, gate_up.shape[1] != inner)
        # Not transformers' names for these, or its rules for splitting float experts would cut up the saved tensors.
        first = _Halves if self._gating.gated and not interleaved else _Projection
        self.gate_up, self.down = first(gate_up, gate_up_bias, act), _Projection(down, down_bias, act)

    def forward(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """`x` is [..., H], and the others are [..., top_k]. An id outside 0..E-1 adds nothing, whatever its weight."""
        x = autocast_input(x)
        self._check_routing(x, expert_ids, weights)
        top_k = expert_ids.shape[-1]
        flat = x.reshape(-1, x.shape[-1]), expert_ids.reshape(-1, top_k), weights.reshape(-1, top_k)
        if self._can_fuse(x, weights):
            y = expert_layer(*flat, self.gate_up._operands(), self.down._operands(), self._gating.epilogue)
        else:
            y = self._step_by_step(*flat)
        return y.view(x.shape)

    def _is_fusable(self) -> bool:
        """Release 0.1 pickled a gate above `up` as it was given, which no epilogue takes."""
        is_paired = self._gating.interleaved or not self._gating.gated or type(self.gate_up) is _Halves
        return is_paired and _is_bare(self.gate_up) and _is_bare(self.down)

    def _can_fuse(self, x: torch.Tensor, weights: torch.Tensor) -> bool:
        if not self._is_fusable():
            return False
        inputs = (x, weights, self.gate_up.bias, self.down.bias)
        wants_gradient = torch.is_grad_enabled() and any(each is not None and each.requires_grad for each in inputs)
        return not (wants_gradient or is_transformed())

    def _step_by_step(self, x: torch.Tensor, ids: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        """The layer from operators that have gradients. Of its rows, only those of `gate_up` are kept for backward."""
        order, ends, is_routed = sort_by_expert(ids, self.num_experts)
        tokens, places = (order // ids.shape[1])[:, None], order.argsort()
        both = self._project("gate_up", gather(x, tokens, places.view(ids.shape)), ends)
        weights = weights.where(is_routed, 0)
        by_row, down = gather(weights.reshape(-1, 1), order[:, None], places[:, None]), self.down
        if not _is_bare(down) or down._has_act:  # It must see the true rows.
            rows = self._project("down", _recomputed(self._gating.apply, both), ends) * by_row
            return gather(rows, places.view(ids.shape), tokens).to(x.dtype)
        # Weighting the rows after `down` would keep its results, for the weights' gradient.
        rows = _recomputed(lambda both, by_row: (self._gating.apply(both) * by_row).to(both.dtype), both, by_row)
        y = gather(self._project("down", rows, ends, bias=False), places.view(ids.shape), tokens)
        if down.bias is not None:
            chosen = ids[..., None] == torch.arange(self.num_experts, device=ids.device)
            y = y + (chosen * weights[..., None]).sum(1).to(y.dtype) @ down.bias.to(y.dtype)
        return y

    def _project(self, part: str, rows: torch.Tensor, ends: torch.Tensor, bias: bool = True) -> torch.Tensor:
        projection = getattr(self, part)
        if bias:
            return projection(rows, ends)  # type: ignore[no-any-return]
        b_packed, scales = projection._packed()
        return grouped_matmul(rows, b_packed, scales, ends)

    def _check_routing(self, x: torch.Tensor, expert_ids: torch.Tensor, weights: torch.Tensor) -> None:
        check_tensor("x", x, FLOAT_DTYPES)
        if x.ndim == 0 or x.shape[-1] != self.gate_up.in_features:
            raise ValueError(f"x must have shape [..., {self.gate_up.in_features}], got {list(x.shape)}")
        check_tensor("expert_ids", expert_ids, (torch.int32, torch.int64), device=x.device)
        if expert_ids.ndim != x.ndim or expert_ids.shape[:-1] != x.shape[:-1] or expert_ids.shape[-1] == 0:
            raise ValueError(
                f"expert_ids must have one or more ids for each token of x, whose shape is {list(x.shape)}, "
                f"got shape {list(expert_ids.shape)}"
            )
        check_tensor("weights", weights, FLOAT_DTYPES, shape=tuple(expert_ids.shape), device=x.device)

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={value!r}" for name, value in vars(self._gating).items() if name != "gated")
