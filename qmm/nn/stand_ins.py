"""transformers' own variants of a linear layer and of experts, and the quantized layers that compute the same."""

import copy
from collections.abc import Collection
from typing import Any

import torch
import torch.nn.functional as F

from qmm.checkpoints.joining import join_experts, take_rows
from qmm.nn.adapters import AdaptableExperts
from qmm.nn.experts import _Projection
from qmm.nn.linear import Linear, is_plain_linear
from qmm.nn.packed_module import autocast_input
from qmm.nn.sealed import SealedWeight
from qmm.tensors.quantized import Quantized


class BlockDiagonal(_Projection):
    """[..., G, K] to [..., G, N], with a matrix for each of the G groups."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        groups, rows = self.num_experts, autocast_input(x).movedim(-2, 0)
        ends = torch.arange(1, groups + 1, dtype=torch.int32, device=x.device) * rows.shape[1:-1].numel()
        y = super().forward(rows.reshape(-1, self.in_features), ends)
        return y.view(*rows.shape[:-1], self.out_features).movedim(0, -2)


class PresortedExperts(AdaptableExperts):
    """For Llama 4, which hands each expert every token, as zeros if it was routed elsewhere. Those rows are skipped."""

    def forward(self, x: torch.Tensor) -> torch.Tensor:  # type: ignore[override]
        rows = x.reshape(self.num_experts, -1, x.shape[-1])
        each = torch.arange(self.num_experts, dtype=torch.int32, device=x.device).view(-1, 1, 1)
        ids = torch.where(rows.any(-1, keepdim=True), each, -1)
        return super().forward(rows, ids, torch.ones_like(ids, dtype=x.dtype)).flatten(0, 1)


def is_conv1d(module: torch.nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [K, N]."""
    return (type(module).__module__, type(module).__name__) == ("transformers.pytorch_utils", "Conv1D")


def as_matrix(module: torch.nn.Module, w: torch.Tensor) -> torch.Tensor:
    """The module's weight, seen as [N, K]."""
    return w.mT if is_conv1d(module) else w


def blocks(module: Any) -> int:
    """The matrices on the diagonal of a layer that qmm can stand in for, which is usually 1; else 0.

    A subclass with a `forward` of its own is tried on a small weight, but only if it is transformers' and has no other
    tensors: one trial would say little about code that anyone may have written.
    """
    if is_plain_linear(module) or is_conv1d(module):
        return 1
    if not isinstance(module, torch.nn.Linear) or not type(module).__module__.startswith("transformers."):
        return 0
    if (
        module._modules
        or module._parameters.keys() - {"weight", "bias"}
        or any("_qmm_" not in x for x in module._buffers)
    ):
        return 0
    count = getattr(module, "n_groups", 1)
    if count > 1 and module.bias is not None:
        return 0
    values = torch.arange(count * 48, dtype=torch.float32, device="cpu").sin()
    w, x, trial = values[: count * 32].view(-1, 8), values[count * 32 :].view(2, count, 8), copy.copy(module)
    bias = None if module.bias is None else w[:, 0]
    vars(trial).update(weight=w, bias=bias)
    ours = F.linear(x, w, bias).unflatten(-1, (count, -1)).diagonal(dim1=1, dim2=2).mT
    try:
        theirs = trial.forward(x)
    except (RuntimeError, TypeError):  # It needs its own sizes or more arguments, so it does more than multiply.
        return 0
    return count if torch.is_tensor(theirs) and theirs.shape == ours.shape and theirs.allclose(ours, atol=1e-4) else 0


def stored_shapes(module: Any) -> list[tuple[int, ...]]:
    """Of a quantized weight that fits the module. Tools store a block-diagonal one as a matrix, and qmm as a stack."""
    (n, k), count = module.weight.shape[:: -1 if is_conv1d(module) else 1], blocks(module)
    return [(n, k), (count, n // count, k)] if count > 1 else [(n, k)]


def keep_shell(layer: torch.nn.Module, module: torch.nn.Module, without: Collection[str] = ()) -> None:
    """Note what `layer` replaces, less its tensors, hooks and the children `without`, for `model.dequantize()`."""
    shell = object.__new__(type(module))
    torch.nn.Module.__init__(shell)
    dropped = {"forward", "_old_forward", "_hf_hook", *vars(shell)}
    own = {name: x for name, x in vars(module).items() if not isinstance(x, SealedWeight | torch.Tensor)}
    vars(shell).update({name: x for name, x in own.items() if name not in dropped})
    shell._parameters.update(dict.fromkeys(module._parameters))
    shell._modules.update({name: child for name, child in module._modules.items() if name not in without})
    vars(layer)["_shell"] = (shell,)  # In a tuple, nothing takes it for a child.


def replacement(module: Any, q: Quantized) -> torch.nn.Module:
    layer: Linear | BlockDiagonal
    if (count := blocks(module)) == 1:
        layer = Linear._replacing(module, q)
    else:
        if len(q.shape) == 2:
            parts = torch.arange(q.shape[0], device="cpu").chunk(count)
            q = join_experts([take_rows(q._widened(), rows) for rows in parts])
        layer = BlockDiagonal(q, None, None)
        layer._dtype = module.weight.dtype
    if type(module) is not torch.nn.Linear:
        keep_shell(layer, module)
    return layer.train(module.training)
