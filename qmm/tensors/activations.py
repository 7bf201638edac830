"""Quantized activations, and the layout that the kernels read them in.

Codes are [M, K rounded up to 32], with each run of 16 reordered so that the four columns which a lane holds of a
16-bit weight fragment are adjacent. That makes the one packed weight layout an 8-bit MMA operand too.
FP4 codes then go two to a byte: four in the low nibbles of a word, the next four in the high ones. Float group scales
are [groups, M rounded up to 4], so that a tile's are one aligned copy. E4M3 and E8M0 ones are in the 128x4 tiles of
`swizzle`, with zeros up to a multiple of 128 tokens and of 128 columns.

A sparse MMA picks among neighbouring columns, so for a sparse weight the codes stay in their natural order, with an
even FP4 column in the low nibble of its byte. In groups of 64, every 128 columns still take a whole tile of scales,
whose last two slots are zeros.
"""

import math
from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple

import torch
import torch.nn.functional as F

from qmm.errors import FLOAT_DTYPES, check_choice, check_tensor
from qmm.formats import FORMATS, Format, activation_format, ceil_div, round_up
from qmm.tensors.bundle import Bundle
from qmm.tensors.checks import as_codes, as_multiplier, as_scales
from qmm.tensors.swizzle import swizzle_scales, unswizzle_scales
from qmm.tensors.torch_compat import is_observed

K_MULTIPLE = 32
TOKEN_MULTIPLE = 4
SCALE_TILE = 128  # tokens, and columns of K, that tiled scales are padded to


class GivenCodes(NamedTuple):
    """The checked arguments of `from_codes`. A kernel takes matrices, with contiguous rows in `codes`."""

    codes: torch.Tensor
    scales: torch.Tensor | None
    multiplier: torch.Tensor | float


class Activations(Bundle):
    """Activations of shape [..., K], quantized row by row; made by `quantize_activations` or `from_codes`."""

    _tensor_fields = ("_codes", "_token_scales", "_group_scales")
    _static_fields = ("format", "group_size", "dtype", "_k", "_natural")
    _codes: torch.Tensor
    _token_scales: torch.Tensor  # fp32, in the shape of the leading dimensions; NaN marks a spoiled row
    _group_scales: torch.Tensor | None
    _k: int
    _natural: bool = False
    format: str
    group_size: int | None
    dtype: torch.dtype
    # `ops.operands` sets this, since the kernels are above this module. It gives None where there is none.
    _by_kernel: ClassVar[Callable[[GivenCodes, str, int | None, bool], "Activations | None"]]

    @classmethod
    def from_codes(
        cls,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        *,
        group_size: int | str | None = None,
        global_scale: torch.Tensor | float | None = None,
        dtype: torch.dtype = torch.bfloat16,
        sparse: bool = False,
    ) -> "Activations":
        """Take another kernel's output: `codes` [..., K], one to a byte, and `scales` [..., groups].

        `global_scale` is a scalar or one value a token, and `dtype` is the default dtype of products.
        `sparse` is as in `quantize_activations`. The values are not looked at, since that would wait for the device.
        """
        kind = activation_format(format)
        group, natural = resolve_layout(kind, group_size, sparse)
        check_choice("dtype", dtype, FLOAT_DTYPES)
        check_tensor("codes", codes, dict.fromkeys((torch.uint8, kind.element.dtype)))
        if codes.ndim == 0 or codes.shape[-1] == 0:
            raise ValueError(f"codes must have shape [..., K] with K at least 1, got {list(codes.shape)}")
        tokens, k, device = tuple(codes.shape[:-1]), codes.shape[-1], codes.device
        multiplier: Any = 1.0 if global_scale is None else global_scale
        if type(multiplier) not in (int, float) or not abs(multiplier) <= torch.finfo(torch.float32).max:
            multiplier = as_multiplier("global_scale", multiplier, device, tokens)  # A plain number needs no tensor.
        if scales is not None:
            scales = as_scales(scales, kind, (*tokens, ceil_div(k, group or k)), device, check_values=False)
        elif group is not None:
            raise ValueError(f"scales must be given for {format} in groups of {group}, got None")
        if not is_observed(codes) and (
            done := cls._by_kernel(GivenCodes(codes, scales, multiplier), format, group, natural)
        ):
            return done._replace(dtype=dtype)
        codes = as_codes(codes, kind.element, check_values=False)
        token_scales = torch.ones(tokens, dtype=torch.float32, device=device) * multiplier
        if group is None and scales is not None:
            token_scales, scales = token_scales * scales[..., 0], None
        return cls._from_plain(kind, codes, scales, _spoil(token_scales, kind, codes, scales), group, dtype, natural)

    @classmethod
    def _from_plain(
        cls,
        kind: Format,
        codes: torch.Tensor,
        group_scales: torch.Tensor | None,
        token_scales: torch.Tensor,
        group_size: int | None,
        dtype: torch.dtype,
        natural: bool,
    ) -> "Activations":
        m, k = token_scales.numel(), codes.shape[-1]
        width = round_up(k, K_MULTIPLE)
        codes = F.pad(codes.reshape(m, k) ^ kind.element.zero_code, (0, width - k))  # int8 becomes two's complement
        if not natural:
            codes = codes.reshape(m, width // 16, 2, 8).transpose(2, 3).reshape(m, width)
        if kind.element.bits == 4:
            run = 1 if natural else 4
            low, high = codes.reshape(m, width // (2 * run), 2, run).unbind(2)
            codes = (low | high << 4).reshape(m, width // 2)
        if group_scales is not None:
            group_scales = group_scales.reshape(m, group_scales.shape[-1])
            if kind.scale == "float":
                group_scales = F.pad(group_scales.float().T, (0, -m % TOKEN_MULTIPLE))
                group_scales = group_scales.clone(memory_format=torch.contiguous_format)
            else:
                tiles, used, slots = _scale_slots(k, group_size)
                by_tile = F.pad(group_scales, (0, tiles * used - group_scales.shape[1])).reshape(m, tiles, used)
                group_scales = swizzle_scales(F.pad(by_tile, (0, slots - used)).flatten(1))
        tensors = {"_token_scales": token_scales.contiguous(), "_group_scales": group_scales}
        static = {"format": kind.name, "group_size": group_size, "dtype": dtype, "_k": k, "_natural": natural}
        return cls._build(_codes=codes.contiguous(), **tensors, **static)

    def _to_plain(self) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Codes [M, K] and group scales [M, groups]."""
        kind, codes, scales = FORMATS[self.format], self._codes, self._group_scales
        m, width = self._token_scales.numel(), round_up(self._k, K_MULTIPLE)
        if kind.element.bits == 4:
            run = 1 if self._natural else 4
            runs = codes.reshape(m, width // (2 * run), run)
            codes = torch.stack((runs & 15, runs >> 4), dim=2)
        if not self._natural:
            codes = codes.reshape(m, width // 16, 8, 2).transpose(2, 3)
        if scales is not None and kind.scale == "float":
            scales = scales[:, :m].T
        elif scales is not None and self.group_size is not None:
            tiles, used, slots = _scale_slots(self._k, self.group_size)
            by_tile = unswizzle_scales(scales, m, tiles * slots).reshape(m, tiles, slots)
            scales = by_tile[..., :used].flatten(1)[:, : ceil_div(self._k, self.group_size)]
        return codes.reshape(m, width)[:, : self._k] ^ kind.element.zero_code, scales

    def _group_values(self, dtype: torch.dtype) -> torch.Tensor:
        """[M, K] values, before the tokens' scales."""
        kind, (codes, scales) = FORMATS[self.format], self._to_plain()
        x = kind.element.decode(codes).to(dtype)
        if scales is None or self.group_size is None:
            return x
        return x * kind.decode_scales(scales)[:, torch.arange(self._k, device=self.device) // self.group_size]

    @property
    def shape(self) -> torch.Size:
        return torch.Size((*self._token_scales.shape, self._k))

    def _summary(self) -> dict[str, object]:
        return {"format": self.format, "shape": list(self.shape), "group_size": self.group_size, "dtype": self.dtype}


class Widened(Activations):
    """Quantized activations for a 16-bit MMA. `_codes` holds each element times its group's scale, in bf16.

    They are in their natural order, with no `_group_scales`. A row is also spoiled if it has eight aligned NaNs.
    """

    @classmethod
    def _empty(cls, a: torch.Tensor | Activations, format: str) -> "Widened":
        if isinstance(a, Activations):
            token_scales, k = a._token_scales, a._k
        else:
            token_scales, k = a.new_empty(a.shape[:-1], dtype=torch.float32), a.shape[-1]
        values = token_scales.new_empty((token_scales.numel(), round_up(k, K_MULTIPLE)), dtype=torch.bfloat16)
        return cls._build(_codes=values, _token_scales=token_scales, format=format, dtype=a.dtype, _k=k, _natural=True)

    @classmethod
    def _of(cls, a: Activations) -> "Widened":
        """What the kernels that widen must give."""
        wide = cls._empty(a, a.format)
        wide._codes.copy_(F.pad(a._group_values(torch.float32), (0, -a._k % K_MULTIPLE)))
        return wide

    def _group_values(self, dtype: torch.dtype) -> torch.Tensor:
        return self._codes[:, : self._k].to(dtype)


def resolve_layout(kind: Format, group_size: object, sparse: bool) -> tuple[int | None, bool]:
    """The group, and whether the codes are in natural order. Only a sparse MMA takes a doubled group."""
    group = kind.resolve_activation_group(group_size, sparse)
    return group, sparse or (kind.scale != "float" and group != kind.group_size)


def _scale_slots(k: int, group_size: int | None) -> tuple[int, int, int]:
    """The K tiles of one-byte scales, and a token's scales and slots in each."""
    assert group_size is not None
    return ceil_div(k, SCALE_TILE), SCALE_TILE // group_size, max(4, SCALE_TILE // group_size)


def _spoil(token_scales: torch.Tensor, kind: Format, codes: torch.Tensor, scales: torch.Tensor | None) -> torch.Tensor:
    """Turn the scale of a row with an invalid code into NaN, so that no kernel has to know such codes."""
    element = kind.element
    if element.bits < 8:
        token_scales = token_scales.masked_fill(codes.amax(-1) >= 2 * element.high_bit, math.nan)
    elif not element.is_integer:
        token_scales = token_scales.masked_fill((codes & 0x7F).amax(-1) > element.top_code, math.nan)
    if scales is not None and kind.scale != "float":
        token_scales = token_scales.masked_fill(scales.amax(-1) > (0x7E if kind.scale == "e4m3" else 254), math.nan)
    return token_scales


def empty_activations(a: torch.Tensor, format: str, group_size: int | None, natural: bool) -> Activations:
    """Room for `a`, quantized."""
    kind, m, k = FORMATS[format], math.prod(a.shape[:-1]), a.shape[-1]
    width = round_up(k, K_MULTIPLE) // (2 if kind.element.bits == 4 else 1)
    group_scales = None
    if group_size is not None and kind.scale == "float":
        group_scales = a.new_empty((ceil_div(k, group_size), round_up(m, TOKEN_MULTIPLE)), dtype=torch.float32)
    elif group_size is not None:
        tiles, _, slots = _scale_slots(k, group_size)
        group_scales = a.new_empty(round_up(m, SCALE_TILE) * tiles * slots, dtype=torch.uint8)
    codes, scales = a.new_empty((m, width), dtype=torch.uint8), a.new_empty(a.shape[:-1], dtype=torch.float32)
    static = {"format": format, "group_size": group_size, "dtype": a.dtype, "_k": k, "_natural": natural}
    return Activations._build(_codes=codes, _token_scales=scales, _group_scales=group_scales, **static)
