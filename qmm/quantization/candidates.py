"""The scales that `quantize` tries for a group. The first is always the plain rule's."""

from collections.abc import Iterator

import torch

from qmm.elements import E4M3
from qmm.formats import Format
from qmm.quantization.scaling import divide, e4m3_scale, floor_scale, rceil_scale

Candidate = tuple[torch.Tensor, torch.Tensor | None]  # scales and zeros

INT4_FP8_TOP_SCALE = 56  # 8 times this is E4M3's largest value
_INT4_FP8_TOP_CODE = 0x66

# What a group's extreme value is divided by. Signed ones, since integers reach one step further below zero than above.
_SIGNED_DIVISORS = {
    4: (-7.0, -7.3, -7.6, -7.85, -8.1, -8.35, -8.6, -8.9, -9.2, -9.6, -10.1, -10.8, 6.8, 7.2, 7.6, 8.0, 8.5),
    8: (-127.0, -127.5, -128.0, -129.0, -131.0, -135.0, -142.0),
}
_RANGE_SHARES = {4: (1.03, 0.97, 0.94, 0.91, 0.88, 0.84, 0.8), 8: (0.995, 0.99, 0.98, 0.96)}
_FLOAT_HEADROOM = (1.04, 1.09, 1.19, 1.3, 1.41, 1.54, 1.68)


def plain_range(kind: Format) -> float:
    """What absmax divides by."""
    return 7.5 if kind.element.is_integer and kind.element.bits == 4 else kind.element.largest


def float_scales(kind: Format, low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> Iterator[Candidate]:
    amax = torch.maximum(-low, high).abs()
    yield _stored(divide(amax, plain_range(kind)), dtype), None
    if kind.element.is_integer:
        extreme = torch.where(high >= -low, high, low)
        for divisor in _SIGNED_DIVISORS[kind.element.bits]:
            yield _stored(divide(extreme, divisor), dtype), None
    else:
        for headroom in _FLOAT_HEADROOM:
            yield _stored(divide(amax, kind.element.largest / headroom), dtype), None


def zero_point_scales(kind: Format, low: torch.Tensor, high: torch.Tensor, dtype: torch.dtype) -> Iterator[Candidate]:
    top = 2**kind.element.bits - 1
    for share in (1.0, *_RANGE_SHARES[kind.element.bits]):
        scales = _stored(divide(high / 2 - low / 2, top / share / 2), dtype)  # halved, so that the span stays finite
        zeros = -low * share / torch.where(scales == 0, 1, scales.float())
        yield scales, zeros.round().clamp(0, top)


def e4m3_scales(kind: Format, amax: torch.Tensor, global_scale: torch.Tensor) -> Iterator[Candidate]:
    plain = e4m3_scale(amax, plain_range(kind), global_scale).int()
    steps: tuple[int, ...]
    if kind.rounded_to is None:
        steps, top = (0, 1, -1, 2, -2, 3, 4, 5, 6), E4M3.top_code
    else:
        steps, top = (0, -1, 1, -2, -3, -4), _INT4_FP8_TOP_CODE
    for step in steps:
        yield (plain + step).clamp(1, top).to(torch.uint8), None


def e8m0_scales(kind: Format, amax: torch.Tensor, method: str) -> Iterator[Candidate]:
    plain = (rceil_scale if method == "rceil" else floor_scale)(amax, kind.element).int()
    for step in (0, 1, -1):
        yield (plain + step).clamp(0, 254).to(torch.uint8), None


def _stored(scales: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """Round to `dtype`, without letting a group that has values get a scale of zero or infinity."""
    info = torch.finfo(dtype)
    magnitude = scales.abs().clamp(info.smallest_normal * info.eps, info.max)
    return torch.where(scales == 0, 0, magnitude.copysign(scales)).to(dtype)
