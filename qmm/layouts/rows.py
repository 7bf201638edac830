"""Per-row factors that keep decoded weights inside the range of a 16-bit float.

A mainloop multiplies a row's group scales by `pre`, a power of two, and the fp32 epilogue multiplies the sum by
`post`, which undoes that and applies the channel and global scales. Rows are fp32 [3, padded N, 2]: (pre, post) for
bf16, the same for fp16, and the (channel, global) scales as they were given. A stack has a leading E.

A decoder saves a multiplication if it folds the element's exponent bias into the scale, which only moderate scales
have room for. Whether a weight's are is a flag on the device, so that a captured graph survives reloading it.
A stack has one flag for all its experts. A foldable weight has the constant `pre` of `fold_factor`.

NVFP4 has one such constant for both dtypes, so both read the first plane. The `pre` of its second takes a row's largest
scale as high as the folded decoder allows, for a kernel that goes on to round the weights to FP8.

The flag is `NARROW` for a foldable MXFP4 weight whose rows each span few enough binades to be exact in E5M2.
"""

import torch

from qmm.elements import floor_log2, power_of_two
from qmm.layouts.groups import Encoding

PLANES = {torch.bfloat16: 0, torch.float16: 1}
GIVEN_PLANE = 2
NVFP4_FOLD = 2.0**-7  # every E4M3 scale is moderate, for both dtypes
BF16_FOLD_EXPONENT = -16
NARROW = 3

_FOLDABLE_SCALES = (2.0**-90, 2.0**10)
_E5M2_BINADES = 16  # Those from a row's largest value down to its smallest scale.


def fold_factor(encoding: Encoding, dtype: torch.dtype) -> float | None:
    """The `pre` of a foldable weight, or None if this encoding is never folded."""
    kind = encoding.kind
    if encoding.scale_dtype is None or encoding.offset_dtype is not None or kind.rounded_to is not None:
        return None
    if kind.scale == "e4m3":
        return NVFP4_FOLD
    return 2.0**BF16_FOLD_EXPONENT if dtype == torch.bfloat16 else None


def always_foldable(encoding: Encoding) -> bool:
    return encoding.kind.scale == "e4m3"


def extreme_nibbles(pairs: torch.Tensor, encoding: Encoding) -> torch.Tensor:
    """From codes that are two to a byte, a few for each group, among which `measure` finds the group's largest."""
    groups = pairs.view(len(pairs), -1, encoding.group // 2)
    if not encoding.kind.element.is_integer:
        groups = groups & 0x77
    ends = (*(groups & 15).aminmax(dim=-1), *(end >> 4 for end in groups.aminmax(dim=-1)))
    return torch.stack(ends, dim=-1)


def measure(codes: torch.Tensor, sections: dict[str, torch.Tensor], encoding: Encoding) -> torch.Tensor:
    """For each row: the exponent of its largest value before the global scale, and its flag."""
    kind, element = encoding.kind, encoding.kind.element
    scales = kind.decode_scales(sections["scales"]).abs()
    if always_foldable(encoding):  # Then the exponent is that of the largest scale.
        return torch.stack((top := floor_log2(scales.amax(1)), torch.ones_like(top)))
    groups = codes.view(*scales.shape, -1)
    if element.is_integer:
        low, high = (element.decode(end, sections.get("zeros")).abs() for end in groups.aminmax(dim=-1))
        largest = torch.maximum(low, high)
    else:
        largest = element.decode((groups & (element.high_bit - 1)).amax(-1))
    # Exponents are added rather than values multiplied, because the product may be beyond fp32.
    (scale_fraction, scale_exponent), used = torch.frexp(scales), (largest > 0) & (scales > 0)
    exponents = floor_log2(scale_fraction * torch.where(used, largest.clamp_min(1), 0)) + scale_exponent
    if "offsets" in sections:
        exponents = torch.maximum(exponents, floor_log2(sections["offsets"].float().abs())) + 1
    moderate = (scales < _FOLDABLE_SCALES[1]) & (~used | (scales >= _FOLDABLE_SCALES[0]))
    flags = moderate.int()
    if kind.name == "mxfp4":
        flags *= torch.where(~used | (scale_exponent > exponents.amax(1, keepdim=True) - _E5M2_BINADES), NARROW, 1)
    return torch.stack((exponents.amax(1), flags.amin(1)))


def pack_rows(
    encoding: Encoding, channel: torch.Tensor, global_scale: torch.Tensor, measured: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The row factors and the foldable flag. `measured` is None if the mainloop applies no scales."""
    foldable = torch.ones(1, dtype=torch.int32, device=channel.device)
    pre = dict.fromkeys(PLANES, torch.ones_like(channel))
    if measured is not None and encoding.kind.rounded_to is None:
        exponent, moderate = measured
        if not always_foldable(encoding):
            has_room = (channel * global_scale).abs() < 2.0 ** (127 + BF16_FOLD_EXPONENT)  # or `post` would overflow
            foldable = (moderate * has_room).amin().reshape(1)
        # bf16 has fp32's range, so it is shifted only where a small global scale hides huge values, or at the very top.
        hidden = torch.minimum(exponent - 64, -floor_log2(global_scale.abs()))
        shifts = {torch.bfloat16: torch.maximum(hidden, exponent - 126).clamp_min(0), torch.float16: exponent - 14}
        for dtype, shift in shifts.items():
            pre[dtype], folded = power_of_two(-shift.clamp(-126, 126)), fold_factor(encoding, dtype)
            if folded is not None:
                pre[dtype] = torch.where(foldable.bool(), folded, pre[dtype])
        if always_foldable(encoding):  # A row whose `post` would be subnormal keeps the constant.
            is_tiny = (channel * global_scale).abs() < 2.0**-118
            pre[torch.float16] = torch.where(is_tiny, NVFP4_FOLD, power_of_two(1 - exponent.clamp(-7, 8)))
    planes = [torch.stack((factor, channel * global_scale / factor), dim=-1) for factor in pre.values()]
    return torch.stack((*planes, torch.stack((channel, global_scale), dim=-1)), dim=-3), foldable
