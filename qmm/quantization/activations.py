"""Quantizing activations, row by row."""

import math

import torch
import torch.nn.functional as F

from qmm.errors import FLOAT_DTYPES, check_tensor
from qmm.formats import activation_format, ceil_div
from qmm.quantization.scaling import NVFP4_RANGE, e4m3_scale, outer_scale, rceil_scale, to_code_units
from qmm.tensors.activations import Activations, resolve_layout
from qmm.tensors.checks import as_multiplier


def check_arguments(
    a: torch.Tensor, format: str, group_size: int | str | None, global_scale: torch.Tensor | float | None, sparse: bool
) -> tuple[int | None, bool, torch.Tensor | None]:
    """Check a call of `quantize_activations`; return its group size, order and global scale in their stored form."""
    group, natural = resolve_layout(activation_format(format), group_size, sparse)
    check_tensor("a", a, FLOAT_DTYPES)
    if a.ndim == 0 or a.shape[-1] == 0:
        raise ValueError(f"a must have shape [..., K] with K at least 1, got {list(a.shape)}")
    if isinstance(global_scale, int | float) and not global_scale > 0:
        raise ValueError(f"global_scale must be positive, got {global_scale}")
    if global_scale is None:
        return group, natural, None
    return group, natural, as_multiplier("global_scale", global_scale, a.device, tuple(a.shape[:-1]))


def quantize_activations(
    a: torch.Tensor,
    format: str,
    *,
    group_size: int | str | None = None,
    global_scale: torch.Tensor | float | None = None,
    sparse: bool = False,
) -> Activations:
    """What `qmm.quantize_activations` must give, bit for bit."""
    group, natural, calibrated = check_arguments(a, format, group_size, global_scale, sparse)
    kind, m, k = activation_format(format), math.prod(a.shape[:-1]), a.shape[-1]
    element, width = kind.element, group or k
    x = F.pad(a.detach().reshape(m, k).float(), (0, -k % width)).reshape(m, ceil_div(k, width), width)
    sound = x.isfinite().all(dim=(1, 2), keepdim=True)
    x = torch.where(sound, x, 0)
    amax = x.abs().amax(-1, keepdim=True)

    if calibrated is not None:
        token = calibrated.expand(a.shape[:-1]).reshape(m, 1, 1)
    elif group is None:
        token = outer_scale(amax, element.largest)
    elif kind.scale == "e4m3":
        token = outer_scale(amax.amax(1, keepdim=True), NVFP4_RANGE)
    else:
        token = x.new_ones((m, 1, 1))

    if group is None:
        scales = None
    elif kind.scale == "e4m3":
        scales = e4m3_scale(amax, element.largest, token)
    elif kind.scale == "e8m0":
        scales = rceil_scale(amax / token, element)
    else:
        scales = outer_scale(amax / token, element.largest)
    units = x / token if scales is None else to_code_units(x, kind, scales, token)
    codes = element.encode(units).flatten(1)[:, :k]
    token_scales = torch.where(sound, token, torch.nan).reshape(a.shape[:-1])
    return Activations._from_plain(
        kind, codes, None if scales is None else scales[..., 0], token_scales, group, a.dtype, natural
    )
