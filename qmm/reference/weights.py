"""Quantizing weights."""

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
import torch.nn.functional as F

from qmm.chunks import row_chunks
from qmm.errors import FLOAT_DTYPES, HALF_DTYPES, check_choice, check_finite, check_tensor
from qmm.formats import Format, GroupSize, check_act, group_extent, weight_format
from qmm.reference import candidates
from qmm.reference.candidates import Candidate
from qmm.reference.scaling import NVFP4_RANGE, outer_scale, to_code_units
from qmm.tensors.checks import as_global_scale, check_positive, check_weight_shape
from qmm.tensors.quantized import Quantized

_CLEARLY_LESS = 1 - 2.0**-16  # more than the rounding of an fp32 sum, so that search never loses to the plain rule


def quantize(
    w: torch.Tensor,
    format: str,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    method: str = "search",
    scale_dtype: torch.dtype | None = None,
    global_scale: torch.Tensor | float | None = None,
    act: str | None = None,
) -> Quantized:
    """Quantize `w` of shape [N, K], or each expert of [E, N, K] by itself, on its device.

    `method` is "absmax" (the format's plain rule), "rceil" (MX only), or "search" (the least squared error among a
    fixed set of scales that includes absmax's). `symmetric=False` gives integer formats zero points.
    """
    kind = weight_format(format)
    group = kind.resolve_group_size(group_size)
    w = check_tensor("w", w, (*FLOAT_DTYPES, torch.float64)).detach()
    check_weight_shape("w", w.shape)
    if global_scale is not None:
        global_scale = as_global_scale(global_scale, w.device, tuple(w.shape[:-1]))
        check_positive("global_scale", global_scale)
    if w.ndim == 3:
        one = functools.partial(quantize, format=format, group_size=group, symmetric=symmetric, method=method, act=act)
        return _quantize_experts(one, w, scale_dtype, global_scale)
    check_choice(f"method for {format}", method, ("search", "absmax", *(["rceil"] if kind.scale == "e8m0" else [])))
    has_zeros = kind.element.is_integer and kind.scale == "float"
    check_choice(f"symmetric for {format}", symmetric, (True, False) if has_zeros else (True,))
    check_choice(f"scale_dtype for {format}", scale_dtype, (None, *FLOAT_DTYPES) if kind.scale == "float" else (None,))
    check_act(act)
    row_amax = torch.stack(w.aminmax(dim=1)).abs().amax(0).float()
    check_finite("w", row_amax)

    if global_scale is not None:
        if global_scale.ndim and group_extent(group, *w.shape)[0] > 1:
            raise ValueError(f"global_scale must be a scalar with group_size={group!r}, got one value a row")
    elif kind.rounded_to is not None:
        global_scale = outer_scale(row_amax, candidates.plain_range(kind) * candidates.INT4_FP8_TOP_SCALE)
    elif kind.scale == "e4m3":
        global_scale = outer_scale(row_amax.max(), NVFP4_RANGE)

    default_dtype = (w.dtype if w.dtype in HALF_DTYPES else torch.bfloat16) if isinstance(group, int) else torch.float32
    fit = functools.partial(_fit, w, kind, group, symmetric, method, global_scale)
    codes, scales, zeros = fit(scale_dtype or default_dtype)
    if scales.dtype == torch.float16 and not w.is_meta:
        magnitudes, limits = scales.abs(), torch.finfo(torch.float16)
        overflows = bool(magnitudes.max() == limits.max)
        if scale_dtype is None and (overflows or ((magnitudes > 0) & (magnitudes < limits.smallest_normal)).any()):
            codes, scales, zeros = fit(torch.bfloat16)
        elif overflows:
            raise ValueError(f"scale_dtype must be torch.bfloat16 or torch.float32 for values of {row_amax.max():.3g}")
    return Quantized(format, codes, scales, group_size=group, zeros=zeros, global_scale=global_scale, act=act)


def _quantize_experts(
    one: Callable[..., Quantized], w: torch.Tensor, scale_dtype: torch.dtype | None, global_scale: torch.Tensor | None
) -> Quantized:
    given = global_scale if global_scale is not None and global_scale.ndim else [global_scale] * len(w)
    experts = [one(matrix, scale_dtype=scale_dtype, global_scale=scale) for matrix, scale in zip(w, given, strict=True)]
    if len({q.scales.dtype for q in experts if q.scales is not None}) > 1:  # fp16 cannot hold some expert's scales
        return _quantize_experts(one, w, torch.bfloat16, global_scale)
    fields = {name: torch.stack([getattr(q, name) for q in experts]) for name in experts[0]._tensors()}
    if "global_scale" in fields:
        fields["global_scale"] = fields["global_scale"].reshape(len(w), -1) if global_scale is None else global_scale
    return experts[0]._replace(_shape=tuple(w.shape), **fields)


@dataclass
class _Groups:
    """Rows of a weight as fp32 [scale rows, scale columns, members]: in one part, or several that share one scale."""

    w: torch.Tensor
    parts: list[slice]
    group_rows: int | None  # None if a part is one group
    group_columns: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([self._only]) if len(self.parts) == 1 else map(self._read, self.parts)

    @functools.cached_property
    def _only(self) -> torch.Tensor:
        return self._read(self.parts[0])

    def _read(self, rows: slice) -> torch.Tensor:
        x = self.w[rows].float()
        height, width = self.group_rows or len(x), self.group_columns
        x = F.pad(x, (0, -x.shape[1] % width, 0, -x.shape[0] % height))
        return x.reshape(len(x) // height, height, -1, width).transpose(1, 2).flatten(2)

    def write(self, codes: torch.Tensor, rows: slice, grouped: torch.Tensor) -> None:
        matrix = grouped.unflatten(2, (-1, self.group_columns)).transpose(1, 2).flatten(2).flatten(0, 1)
        codes[rows] = matrix[: rows.stop - rows.start, : codes.shape[1]]


def _fit(
    w: torch.Tensor,
    kind: Format,
    group: GroupSize,
    symmetric: bool,
    method: str,
    global_scale: torch.Tensor | None,
    scale_dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    (n, k), (height, width) = w.shape, group_extent(group, *w.shape)
    if group == "tensor":
        batches = [_Groups(w, row_chunks(n, k), None, k)]
    else:
        batches = [_Groups(w, [rows], height, min(width, k)) for rows in row_chunks(n, k, height, meta=w.is_meta)]
    codes = torch.empty((n, k), dtype=torch.uint8, device=w.device)
    all_scales, all_zeros = [], []
    while batches:
        groups = batches.pop(0)  # so that its fp32 copy is freed with it
        outer = w.new_ones((), dtype=torch.float32) if global_scale is None else global_scale
        outer = outer[groups.parts[0], None, None] if outer.ndim else outer
        ends = torch.stack([end for x in groups for end in x.aminmax(dim=-1, keepdim=True)])
        low, high = ends.amin(0).clamp_max(0), ends.amax(0).clamp_min(0)
        if kind.scale == "e4m3":
            tries = candidates.e4m3_scales(kind, torch.maximum(-low, high).abs(), outer)
        elif kind.scale == "e8m0":
            tries = candidates.e8m0_scales(kind, torch.maximum(-low, high) / outer, method)
        else:
            rule = candidates.float_scales if symmetric else candidates.zero_point_scales
            tries = rule(kind, low / outer, high / outer, scale_dtype)
        scales, zeros = _least_error(groups, kind, outer, tries) if method == "search" else next(tries)
        for rows, x in zip(groups.parts, groups, strict=True):
            groups.write(codes, rows, kind.element.encode(to_code_units(x, kind, scales, outer), zeros))
        all_scales.append(scales[..., 0])
        if zeros is not None:
            all_zeros.append(zeros[..., 0].to(torch.uint8))
    return codes, torch.cat(all_scales), torch.cat(all_zeros) if all_zeros else None


def _least_error(groups: _Groups, kind: Format, outer: torch.Tensor, tries: Iterator[Candidate]) -> Candidate:
    best_scales, best_zeros = plain = next(tries)
    plain_scale = kind.decode_scales(best_scales)
    least = torch.full_like(plain_scale, torch.inf)
    for scales, zeros in itertools.chain([plain], tries):
        scale, norms = kind.decode_scales(scales), []
        for x in groups:
            units = to_code_units(x, kind, scales, outer)
            kept = kind.element.nearest(units, zeros)
            if kind.rounded_to is not None:
                kept = kind.rounded_to.nearest(kept.mul_(scale)).div_(scale)
            norms.append(torch.linalg.vector_norm(kept.sub_(units), dim=-1, keepdim=True))
        # In units of the plain scale, so that squares neither overflow nor vanish.
        error = functools.reduce(torch.hypot, norms) * (scale / plain_scale).abs()
        better = (error < least * _CLEARLY_LESS) & (scale != 0)
        least, best_scales = torch.where(better, error, least), torch.where(better, scales, best_scales)
        if zeros is not None and best_zeros is not None:
            best_zeros = torch.where(better, zeros, best_zeros)
    return best_scales, best_zeros
