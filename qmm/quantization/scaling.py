"""The plain rules that turn a group's largest magnitude into its scale, for weights and activations alike."""

import math

import torch

from qmm.elements import E4M3, Element, floor_log2
from qmm.formats import Format

SMALLEST_SCALE = 2.0**-118  # its reciprocal stays finite when divided by the smallest E4M3 value
NVFP4_RANGE = 6 * 448


def divide(x: torch.Tensor, divisor: float) -> torch.Tensor:
    """True division: on a GPU, torch would multiply by a Python number's rounded reciprocal."""
    return x / x.new_full((), divisor)


def outer_scale(amax: torch.Tensor, full_range: float) -> torch.Tensor:
    """An fp32 scale that takes `amax` to `full_range` and can always be divided by."""
    return divide(amax, full_range).clamp_min(SMALLEST_SCALE)


def e4m3_scale(amax: torch.Tensor, full_range: float, global_scale: torch.Tensor) -> torch.Tensor:
    return E4M3.encode(divide(amax, full_range) / global_scale).clamp_min(1)


def floor_scale(amax: torch.Tensor, element: Element) -> torch.Tensor:
    """The OCP rule for MX, which may clip a block's largest value."""
    return _e8m0(floor_log2(amax) - math.floor(math.log2(element.largest)))


def rceil_scale(amax: torch.Tensor, element: Element) -> torch.Tensor:
    """The smallest power of two that clips nothing."""
    ratio = divide(amax, element.largest)
    return _e8m0(floor_log2(ratio) + (torch.frexp(ratio).mantissa > 0.5))


def _e8m0(exponent: torch.Tensor) -> torch.Tensor:
    return (exponent.clamp(-127, 127) + 127).to(torch.uint8)


def to_code_units(x: torch.Tensor, kind: Format, scales: torch.Tensor, global_scale: torch.Tensor) -> torch.Tensor:
    """Divide by both scales. For E4M3 ones the order is torchao's, since it decides near-ties."""
    values = kind.decode_scales(scales)
    if kind.scale == "e4m3":
        return x * (global_scale.reciprocal() / values)
    unit = values * global_scale
    return x / torch.where(unit == 0, 1, unit)
