"""Quantizing weights."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F

from qmm.errors import FLOAT_DTYPES, HALF_DTYPES, check_choice, check_finite, check_tensor
from qmm.formats import Format, GroupSize, check_act, group_extent, scale_shape, weight_format
from qmm.quantization import candidates
from qmm.quantization.candidates import Candidate
from qmm.quantization.feedback import round_with_feedback
from qmm.quantization.moments import column_importance
from qmm.quantization.scaling import NVFP4_RANGE, outer_scale, to_code_units
from qmm.tensors.checks import as_global_scale, check_positive, check_weight_shape
from qmm.tensors.chunks import stack_chunks
from qmm.tensors.quantized import Quantized
from qmm.tensors.sparsity import fours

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
    sparse: bool = False,
    act: str | None = None,
    importance: torch.Tensor | None = None,
    hessian: torch.Tensor | None = None,
) -> Quantized:
    """Quantize `w` of shape [N, K], or each expert of [E, N, K] by itself, on its device.

    `method` is "absmax" (the format's plain rule), "rceil" (MX only), or "search" (the least squared error among a
    fixed set of scales that includes absmax's). `symmetric=False` gives integer formats zero points. `sparse=True`
    first prunes `w` by magnitude to two of every four columns, or for FP4 of every four aligned pairs.

    `importance`, [K], is the mean square of each input column, and weights the search and the pruning. `hessian`,
    [K, K], is the inputs' second moments: it does the same, and then feeds each column's error into the rest (GPTQ).
    A stack has one of either for each expert.
    """
    options = (group_size, symmetric, method, scale_dtype, global_scale, sparse, act, importance, hessian)
    return quantize_in_chunks(w, format, *options, large=hessian is not None)


def quantize_in_chunks(
    w: torch.Tensor,
    format: str,
    group_size: GroupSize | None,
    symmetric: bool,
    method: str,
    scale_dtype: torch.dtype | None,
    global_scale: torch.Tensor | float | None,
    sparse: bool,
    act: str | None,
    importance: torch.Tensor | None,
    hessian: torch.Tensor | None,
    *,
    large: bool,
) -> Quantized:
    """`quantize`. With `large`, a GPU gets chunks that outlast their launches, for some 600 MB of temporaries."""
    kind = weight_format(format)
    group = kind.resolve_group_size(group_size, sparse)
    w = check_tensor("w", w, (*FLOAT_DTYPES, torch.float64)).detach()
    check_weight_shape("w", w.shape)
    if global_scale is not None:
        global_scale = as_global_scale(global_scale, w.device, tuple(w.shape[:-1]))
        check_positive("global_scale", global_scale)
    check_choice(f"method for {format}", method, ("search", "absmax", *(["rceil"] if kind.scale == "e8m0" else [])))
    check_choice(f"symmetric for {format}", symmetric, (True, False) if kind.has_zeros else (True,))
    check_choice(f"scale_dtype for {format}", scale_dtype, (None, *FLOAT_DTYPES) if kind.scale == "float" else (None,))
    check_act(act)
    row_amax = torch.stack(w.aminmax(dim=-1)).abs().amax(0).float()
    check_finite("w", row_amax)
    roots = None if importance is None and hessian is None else column_importance(w, importance, hessian).sqrt()
    source = _Source(w if w.ndim == 3 else w[None], kind if sparse else None, roots, large and w.is_cuda)
    if sparse and kind.scale == "e4m3":  # the largest value may be in a pair that is pruned
        tops = [source.read(*chunk).abs().amax(-1).flatten() for chunk in source.chunks()]
        row_amax = torch.cat(tops).view(w.shape[:-1])

    if global_scale is not None:
        if global_scale.numel() > len(source.w) and group_extent(group, *w.shape[-2:])[0] > 1:
            raise ValueError(f"global_scale must be a scalar with group_size={group!r}, got one value a row")
    elif kind.rounded_to is not None:
        global_scale = outer_scale(row_amax, candidates.plain_range(kind) * candidates.INT4_FP8_TOP_SCALE)
    elif kind.scale == "e4m3":
        global_scale = outer_scale(row_amax.amax(-1, keepdim=w.ndim == 3), NVFP4_RANGE)

    default_dtype = (w.dtype if w.dtype in HALF_DTYPES else torch.bfloat16) if isinstance(group, int) else torch.float32
    fit = functools.partial(_fit, source, kind, group, symmetric, method, global_scale)
    codes, scales, zeros = fit(scale_dtype or default_dtype)
    if scales.dtype == torch.float16 and not w.is_meta:
        magnitudes, limits = scales.abs(), torch.finfo(torch.float16)
        overflows = bool(magnitudes.max() == limits.max)
        if scale_dtype is None and (overflows or ((magnitudes > 0) & (magnitudes < limits.smallest_normal)).any()):
            codes, scales, zeros = fit(torch.bfloat16)
        elif overflows:
            raise ValueError(f"scale_dtype must be torch.bfloat16 or torch.float32 for values of {row_amax.max():.3g}")
    if w.ndim == 2:
        codes, scales, zeros = codes[0], scales[0], None if zeros is None else zeros[0]
    fields: dict[str, Any] = {"zeros": zeros, "global_scale": global_scale, "sparse": sparse, "act": act}
    q = Quantized(format, codes, scales, group_size=group, **fields)
    if hessian is None or w.is_meta:
        return q
    hessians = hessian.detach() if w.ndim == 3 else hessian.detach()[None]
    with torch.autocast(w.device.type, enabled=False):
        round_with_feedback(q, source.w, hessians, source.kept() if sparse else None)
    return Quantized(format, q.codes, scales, group_size=group, **fields)


def _pruned(x: torch.Tensor, kind: Format) -> torch.Tensor:
    """A mask of all but the two largest units of every four, and the earlier of equals."""
    units = fours(x, kind)
    sizes = units[..., 0].abs() if kind.sparse_unit == 1 else units.double().square().sum(-1)
    larger_ones = torch.zeros_like(sizes, dtype=torch.uint8)
    for first, second in itertools.combinations(range(4), 2):
        first_wins = sizes[..., first] >= sizes[..., second]
        larger_ones[..., second] += first_wins
        larger_ones[..., first] += ~first_wins
    return (larger_ones[..., None] >= 2).expand(units.shape).flatten(-3)[..., : x.shape[-1]]


@dataclass
class _Source:
    """The stack that is being quantized; a single weight is a stack of one."""

    w: torch.Tensor
    pruned_for: Format | None
    roots: torch.Tensor | None  # of each column's importance, [E, K]
    large: bool

    def read(self, experts: slice, rows: slice) -> torch.Tensor:
        x = self.w[experts, rows].float()
        return x if self.pruned_for is None else x.masked_fill(self._mask(x, experts), 0)

    def chunks(self, multiple: int = 1) -> list[tuple[slice, slice]]:
        count, n, k = self.w.shape
        columns = 2 * k if self.large else k  # This halves `pack`'s large chunks, since these are in fp32.
        return stack_chunks(count, n, columns, multiple, meta=self.w.is_meta, large=self.large)

    def kept(self) -> torch.Tensor:
        masks = [self._mask(self.w[experts, rows].float(), experts).flatten() for experts, rows in self.chunks()]
        return ~torch.cat(masks).view(self.w.shape)

    def _mask(self, x: torch.Tensor, experts: slice) -> torch.Tensor:
        assert self.pruned_for is not None
        return _pruned(x if self.roots is None else x * self.roots[experts, None], self.pruned_for)


@dataclass
class _Groups:
    """Rows as fp32 [experts, scale rows, scale columns, members]: in one part, or several that share one scale."""

    source: _Source
    experts: slice
    parts: list[slice]
    group_rows: int | None  # None if an expert's part is one group
    group_columns: int

    def __iter__(self) -> Iterator[torch.Tensor]:
        return iter([self._only]) if len(self.parts) == 1 else map(self._read, self.parts)

    @functools.cached_property
    def _only(self) -> torch.Tensor:
        return self._read(self.parts[0])

    def _read(self, rows: slice) -> torch.Tensor:
        x = self.source.read(self.experts, rows)
        height, width = self.group_rows or x.shape[1], self.group_columns
        x = F.pad(x, (0, -x.shape[2] % width, 0, -x.shape[1] % height))
        return x.reshape(len(x), x.shape[1] // height, height, -1, width).transpose(2, 3).flatten(3)

    @functools.cached_property
    def _roots(self) -> torch.Tensor:
        assert self.source.roots is not None
        roots = self.source.roots[self.experts]
        return F.pad(roots, (0, -roots.shape[1] % self.group_columns)).view(len(roots), 1, -1, 1, self.group_columns)

    def norm(self, errors: torch.Tensor) -> torch.Tensor:
        """Of each group, with its columns weighted. It overwrites `errors`."""
        if self.source.roots is not None:
            errors.unflatten(3, (-1, self.group_columns)).mul_(self._roots)
        norms: torch.Tensor = torch.linalg.vector_norm(errors, dim=-1, keepdim=True)
        return norms

    def write(self, codes: torch.Tensor, rows: slice, grouped: torch.Tensor) -> None:
        stack = grouped.unflatten(3, (-1, self.group_columns)).transpose(2, 3).flatten(3).flatten(1, 2)
        codes[self.experts, rows] = stack[:, : rows.stop - rows.start, : codes.shape[2]]


def _batches(source: _Source, group: GroupSize) -> Iterator[_Groups]:
    n, k = source.w.shape[1:]
    if group == "tensor":
        for experts, chunks in itertools.groupby(source.chunks(), key=lambda chunk: chunk[0]):
            yield _Groups(source, experts, [rows for _, rows in chunks], None, k)
    else:
        height, width = group_extent(group, n, k)
        for experts, rows in source.chunks(height):
            yield _Groups(source, experts, [rows], height, min(width, k))


def _fit(
    source: _Source,
    kind: Format,
    group: GroupSize,
    symmetric: bool,
    method: str,
    global_scale: torch.Tensor | None,
    scale_dtype: torch.dtype,
) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor | None]:
    w, all_scales, all_zeros = source.w, [], []
    codes = torch.empty(w.shape, dtype=torch.uint8, device=w.device)
    global_scale = w.new_ones((), dtype=torch.float32) if global_scale is None else global_scale
    for groups in _batches(source, group):
        outer = global_scale
        if outer.ndim:
            outer = outer.reshape(len(w), -1, 1, 1)[groups.experts]
            outer = outer[:, groups.parts[0]] if outer.shape[1] > 1 else outer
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
        all_scales.append(scales.flatten())
        if zeros is not None:
            all_zeros.append(zeros.flatten().to(torch.uint8))
    shape = (len(w), *scale_shape(group, *w.shape[1:]))
    return codes, torch.cat(all_scales).view(shape), torch.cat(all_zeros).view(shape) if all_zeros else None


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
            norms.append(groups.norm(kept.sub_(units)))
        # In units of the plain scale, so that squares neither overflow nor vanish.
        error = functools.reduce(torch.hypot, norms) * (scale / plain_scale).abs()
        better = (error < least * _CLEARLY_LESS) & (scale != 0)
        least, best_scales = torch.where(better, error, least), torch.where(better, scales, best_scales)
        if zeros is not None and best_zeros is not None:
            best_zeros = torch.where(better, zeros, best_zeros)
    return best_scales, best_zeros
