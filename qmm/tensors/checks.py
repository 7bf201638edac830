"""Checks that bring a user's codes and scales into their one stored form."""

from collections.abc import Sequence

import torch

from qmm.elements import E4M3, Element
from qmm.errors import FLOAT_DTYPES, check_finite, check_range, check_tensor
from qmm.formats import Format

INTEGER_DTYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)


def check_weight_shape(name: str, shape: Sequence[int]) -> None:
    if len(shape) not in (2, 3) or min(shape) < 1:
        raise ValueError(f"{name} must have shape [N, K] or [E, N, K] with every size at least 1, got {list(shape)}")


def as_codes(codes: torch.Tensor, element: Element, *, check_values: bool = True) -> torch.Tensor:
    """uint8 bit patterns, from those, from signed integers, or from torch's float8."""
    check_tensor("codes", codes, dict.fromkeys((torch.uint8, element.dtype)))
    if codes.dtype == torch.int8:
        if check_values:
            check_range("signed codes", codes, -element.high_bit, element.high_bit - 1)
        return codes.view(torch.uint8) + element.zero_code
    codes = codes.detach().view(torch.uint8)
    if check_values and element.bits < 8:
        check_range(f"codes of {element.name}", codes, 0, 2 * element.high_bit - 1)
    elif check_values and not element.is_integer and not codes.is_meta:
        worst = int((codes & 0x7F).max())
        if worst > element.top_code:
            raise ValueError(f"codes must be finite {element.name} values, got NaN or Inf (0x{worst:02X})")
    return codes


def as_scales(
    scales: torch.Tensor, format: Format, shape: tuple[int, ...], device: torch.device, *, check_values: bool = True
) -> torch.Tensor:
    """Floats as they are, and E4M3 or E8M0 scales as bytes."""
    if format.scale == "float":
        check_tensor("scales", scales, FLOAT_DTYPES, shape=shape, device=device)
        if check_values:
            check_finite("scales", scales)
        return scales.detach()
    dtype, top = (E4M3.dtype, E4M3.top_code) if format.scale == "e4m3" else (torch.float8_e8m0fnu, 254)
    scales = check_tensor("scales", scales, (torch.uint8, dtype), shape=shape, device=device).detach().view(torch.uint8)
    if check_values:
        check_range(f"the {format.scale} bytes in scales", scales, 0, top)
    return scales


def as_multiplier(name: str, value: object, device: torch.device, shape: tuple[int, ...] = ()) -> torch.Tensor:
    """An fp32 tensor that is a scalar or has `shape`; its values are not looked at."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        if not abs(value) <= torch.finfo(torch.float32).max:
            raise ValueError(f"{name} must be finite in fp32, got {value}")
        return torch.full((), value, dtype=torch.float32, device=device)
    tensor = check_tensor(name, value, (*FLOAT_DTYPES, torch.float64)).detach()
    if tensor.ndim > 0:  # as in torch, a scalar may come from any device
        check_tensor(name, tensor, (tensor.dtype,), device=device)
    if tuple(tensor.shape) != shape:
        if tensor.numel() != 1:
            wanted = f" or have shape {list(shape)}" if shape else ""
            raise ValueError(f"{name} must be a scalar{wanted}, got shape {list(tensor.shape)}")
        tensor = tensor.reshape(())
    return tensor.to(device, torch.float32)


def as_global_scale(value: object, device: torch.device, rows: tuple[int, ...]) -> torch.Tensor:
    """A scalar, a value for each of `rows`, which is [N] or [E, N], or one for each expert as [E, 1]."""
    if len(rows) == 2 and isinstance(value, torch.Tensor):
        if value.shape == (rows[0], 1):
            rows = (rows[0], 1)
        elif value.shape != rows and value.numel() != 1:
            wanted = f"[{rows[0]}, 1] or {list(rows)}"
            raise ValueError(f"global_scale must be a scalar or have shape {wanted}, got shape {list(value.shape)}")
    return as_multiplier("global_scale", value, device, rows)


def check_positive(name: str, value: torch.Tensor) -> None:
    check_finite(name, value)
    if not value.is_meta and not (value > 0).all():
        raise ValueError(f"{name} must be positive, got {value.min().item()}")
