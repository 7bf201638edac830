"""`warm_up`: a whole model's kernels, before its first call."""

from collections.abc import Iterator

import torch

from qmm.errors import HALF_DTYPES, check_type
from qmm.nn.experts import Experts
from qmm.nn.packed_module import PackedModule
from qmm.parallel import RowParallelLinear
from qmm.startup.warming import LayerUse, Use, warm


def warm_up(model: torch.nn.Module, *, max_tokens: int = 32768) -> None:
    """Plan, compile in parallel and load every kernel that the model's qmm layers can need for up to `max_tokens`.

    Call it once the model is on its device and in its dtype. A layer in fp32 is prepared for bf16 inputs, or under
    autocast for that dtype.
    """
    check_type("model", model, torch.nn.Module, "a torch.nn.Module")
    if type(max_tokens) is not int or not 1 <= max_tokens <= 2**30:
        raise ValueError(f"max_tokens must be an integer from 1 to 2^30, got {max_tokens!r}")
    fused = [module for module in model.modules() if isinstance(module, Experts) and module._is_fusable()]
    parts = {part for module in fused for part in module.children()}
    layers = [module for module in model.modules() if isinstance(module, PackedModule) and module not in parts]
    partial = [module.local for module in model.modules() if isinstance(module, RowParallelLinear)]
    uses: list[Use | LayerUse] = [use for layer in layers for use in _uses(layer, max_tokens, layer in partial)]
    for module in fused:
        weights = (module.gate_up._operands(), module.down._operands(), module._gating.epilogue)
        uses += [LayerUse(*weights, dtype, None, max_tokens) for dtype in _dtypes(module.gate_up)]
    warm(uses)


def _dtypes(layer: PackedModule) -> list[torch.dtype]:
    """Those that its inputs may have."""
    device = layer.weight.device.type
    if device == "meta":
        raise ValueError("model must be on the device that it will run on, got a layer on the meta device")
    if torch.is_autocast_enabled(device):
        return [torch.get_autocast_dtype(device)]
    if layer._dtype in HALF_DTYPES:
        return [layer._dtype]
    # Kernels take fp32 inputs only if they are quantized on the way in.
    return [torch.bfloat16, *[torch.float32] * (layer._spec.act not in (None, "none"))]


def _uses(layer: PackedModule, max_tokens: int, is_partial: bool) -> Iterator[Use]:
    """A layer that is one rank's part of a sum is multiplied into fp32, without its bias."""
    rows = min(max_tokens * (layer._spec.experts or 1), 2**30)  # A token can go to every expert.
    for dtype in _dtypes(layer):
        if is_partial:
            yield Use(*layer._packed(), None, dtype, torch.float32, rows)
        else:
            yield Use(*layer._packed(), layer.bias, dtype, dtype, rows)
