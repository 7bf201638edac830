"""`warm_up`: a whole model's kernels, before its first call."""

from collections.abc import Iterator

import torch

from qmm.errors import HALF_DTYPES, check_type
from qmm.nn.packed_module import PackedModule
from qmm.parallel import RowParallelLinear
from qmm.startup.warming import Use, warm


def warm_up(model: torch.nn.Module, *, max_tokens: int = 32768) -> None:
    """Plan, compile in parallel and load every kernel that the model's qmm layers can need for up to `max_tokens`.

    Call it once the model is on its device and in its dtype. A layer in fp32 is prepared for bf16 inputs, or under
    autocast for that dtype.
    """
    check_type("model", model, torch.nn.Module, "a torch.nn.Module")
    if type(max_tokens) is not int or not 1 <= max_tokens <= 2**30:
        raise ValueError(f"max_tokens must be an integer from 1 to 2^30, got {max_tokens!r}")
    layers = [module for module in model.modules() if isinstance(module, PackedModule)]
    partial = [module.local for module in model.modules() if isinstance(module, RowParallelLinear)]
    warm(use for layer in layers for use in _uses(layer, max_tokens, layer in partial))


def _uses(layer: PackedModule, max_tokens: int, is_partial: bool) -> Iterator[Use]:
    """A layer that is one rank's part of a sum is multiplied into fp32, without its bias."""
    b_packed, scales = layer._packed()
    spec, device = b_packed._spec, b_packed.device.type
    if device == "meta":
        raise ValueError("model must be on the device that it will run on, got a layer on the meta device")
    if torch.is_autocast_enabled(device):
        dtypes = [torch.get_autocast_dtype(device)]
    elif layer._dtype in HALF_DTYPES:
        dtypes = [layer._dtype]
    else:  # kernels take fp32 inputs only if they are quantized on the way in
        dtypes = [torch.bfloat16, *[torch.float32] * (spec.act not in (None, "none"))]
    rows = min(max_tokens * (spec.experts or 1), 2**30)  # a token can go to every expert
    for dtype in dtypes:
        if is_partial:
            yield Use(b_packed, scales, None, dtype, torch.float32, rows)
        else:
            yield Use(b_packed, scales, layer.bias, dtype, dtype, rows)
