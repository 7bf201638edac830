"""Bringing `a` and `out` into the form that a launcher takes, with a copy only where it is needed."""

import contextlib
import functools
import itertools
from typing import Any, cast

import torch
from torch import Tensor

from qmm import backends
from qmm.backends import conversions
from qmm.backends.base import GemmArgs, Input, Plan, Problem, Target
from qmm.backends.conversions import Conversion, Converter, Packer
from qmm.errors import UnsupportedError
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.columns import gather_columns
from qmm.quantization import activations
from qmm.tensors.activations import Activations, GivenCodes, Widened, empty_activations
from qmm.tensors.packed import Scales


@functools.cache
def _converter(conversion: Conversion, backend: str, target: Target) -> Converter | None:
    """The first kernel that is at hand, from `backend` on, since all give the same bits. None is the reference."""
    if backend == "reference" or not (target.is_gpu or backend == "triton"):
        return None
    reasons = []
    for name in ("triton",) if backend == "triton" else ("cute", "triton"):
        try:
            if (reason := backends.get(name).unavailable(target)) is None:
                return backends.get(name).converter(conversion, target)  # type: ignore[attr-defined, no-any-return]
        except UnsupportedError as refusal:
            reason = str(refusal)
        reasons.append(reason)
    if backend != "auto":
        raise UnsupportedError(f"the {backend} backend cannot quantize activations: {reasons[0]}")
    return None


def convert(a: Input, conversion: Conversion, scale: Tensor | None, backend: str, live_rows: int = 0) -> Activations:
    """Quantize or widen `a`, which is on the current device. See `Converter` for `scale` and `live_rows`."""
    _, format, group, natural, widens = conversion
    if (kernel := _converter(conversion, backend, Target.of(a.device))) is None:
        if isinstance(a, Tensor):
            a = activations.quantize_activations(a, format, group_size=group, global_scale=scale, sparse=natural)
        return Widened._of(a) if widens else a
    result = Widened._empty(a, format) if widens else empty_activations(cast(Tensor, a), format, group, natural)
    if m := len(result._codes):
        a, stride = aligned_rows(a, m, result._k) if isinstance(a, Tensor) else (a, a._codes.shape[1])
        kernel(a, stride, None if scale is None else scale.contiguous(), result, live_rows)
    return result


def quantize_activations(
    a: Tensor, format: str, group: int | None, natural: bool, scale: Tensor | None, backend: str
) -> Activations:
    with torch.cuda.device(a.get_device()):
        return convert(a, Conversion(a.dtype, format, group, natural, False), scale, backend)


@functools.cache
def _packer(format: str, group: int | None, natural: bool, dtype: torch.dtype | None, target: Target) -> Packer | None:
    cute: Any = backends.get("cute")
    with contextlib.suppress(UnsupportedError):  # It is not in the cache, and cannot be compiled.
        if cute.unavailable(target) is None:
            return cute.packer(format, group, natural, dtype, target)  # type: ignore[no-any-return]
    return None


def _from_codes(given: GivenCodes, format: str, group: int | None, natural: bool) -> Activations | None:
    codes, scales, multiplier = given
    if backends.requested(None) not in ("auto", "cute") or codes.numel() == 0:
        return None
    dtype = scales.dtype if scales is not None and scales.is_floating_point() else None
    with torch.cuda.device(codes.get_device()):
        if (kernel := _packer(format, group, natural, dtype, Target.of(codes.device))) is None:
            return None
        result, rows = empty_activations(codes, format, group, natural), codes.reshape(-1, codes.shape[-1])
        scales = None if scales is None else scales.reshape(len(rows), -1)
        multiplier = multiplier.contiguous() if isinstance(multiplier, Tensor) else multiplier
        kernel(GivenCodes(rows if rows.stride(1) == 1 else rows.contiguous(), scales, multiplier), result)
    return result


Activations._by_kernel = staticmethod(_from_codes)


def aligned_rows(a: torch.Tensor, m: int, k: int) -> tuple[torch.Tensor, int]:
    """`a` as a `Launcher` takes it, copied only if it is not that already, and its row stride."""
    if k % 8 == 0 and a.data_ptr() % 16 == 0:
        if a.is_contiguous():
            return a, k
        if (rows := _as_rows(a, m, k)) is not None and rows.stride(0) % 8 == 0:
            return rows, rows.stride(0)
    padded = a.new_empty((*a.shape[:-1], round_up(k, 8)))
    padded[..., :k] = a
    if k % 8:
        padded[..., k:] = 0
    return padded[..., :k], padded.shape[-1]


def _as_rows(x: torch.Tensor, m: int, width: int) -> torch.Tensor | None:
    """`x` as a matrix with contiguous rows that do not overlap, if its strides allow."""
    axes = [(size, stride) for size, stride in zip(x.shape[:-1], x.stride()[:-1], strict=True) if size > 1]
    stride = axes[-1][1] if axes else width
    even = all(outer == size * inner for (_, outer), (size, inner) in itertools.pairwise(axes))
    return x.as_strided((m, width), (stride, 1)) if even and stride >= width and x.stride(-1) == 1 else None


def _rearranged(a: Activations, columns: torch.Tensor | None, problem: Problem) -> Activations:
    """A copy in the order and the groups that the kernel reads."""
    kind, group, (codes, scales) = FORMATS[a.format], problem.act_group, a._to_plain()
    if columns is not None:
        codes = gather_columns(codes, columns, kind.element.zero_code)
    if scales is not None and group is not None and group != a.group_size:
        scales = scales.repeat_interleave(2, 1)[:, : ceil_div(a._k, group)]
    return Activations._from_plain(kind, codes, scales, a._token_scales, group, a.dtype, problem.spec.sparse)


def writable_rows(out: torch.Tensor, m: int, n: int, a: Input, bias: torch.Tensor | None) -> torch.Tensor | None:
    """`out` as the matrix that a `Launcher` takes, if it is one and no input lives in the same memory."""
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out must not be an expanded tensor, got strides {list(out.stride())}")
    if any(isinstance(other, torch.Tensor) and _overlap(out, other) for other in (a, bias)):
        return None
    return out.view(m, n) if out.is_contiguous() else _as_rows(out, m, n)


def residual_rows(residual: torch.Tensor, m: int, n: int, out: torch.Tensor | None) -> torch.Tensor:
    """`residual` as the matrix that a `Launcher` takes. A thread reads what it then writes, so it may be `out`."""
    rows = residual.view(m, n) if residual.is_contiguous() else _as_rows(residual, m, n)
    if rows is not None and (out is None or not _overlap(rows, out)):
        return rows
    places = {(x.data_ptr(), x.stride(0), x.dtype) for x in (rows, out) if x is not None}
    return (
        rows
        if rows is not None and len(places) == 1
        else residual.clone(memory_format=torch.contiguous_format).view(m, n)
    )


def _overlap(one: torch.Tensor, other: torch.Tensor) -> bool:
    (start, stop), (other_start, other_stop) = _span(one), _span(other)
    return other_start < stop and start < other_stop


def _span(x: torch.Tensor) -> tuple[int, int]:
    steps = zip(x.shape, x.stride(), strict=True)
    last = x.numel() - 1 if x.is_contiguous() else sum((size - 1) * step for size, step in steps)
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def _by_row(values: torch.Tensor, args: GemmArgs) -> torch.Tensor:
    """For each row, its expert's entry of `values`. A row of no expert takes some other's."""
    return values.index_select(0, args.owners().clamp_max_(len(values) - 1))


def differs_by_expert(scales: Scales) -> bool:
    """Whether each expert needs the activations in an order or at a scale of its own."""
    return scales._columns is not None or (scales._act_scale is not None and scales._act_scale.ndim > 0)


def _live_rows(args: GemmArgs) -> int:
    """The address of the last expert's end, if `a` is an expert layer's sorted rows. Nothing reads those past it."""
    if args.slots is None or args.slots.table is None or args.slots.routing.gathers:
        return 0
    return args.slots.table.data_ptr() + 4 * (args.b_packed.shape[0] - 1)


def kernel_input(args: GemmArgs, problem: Problem, plan: Plan) -> tuple[Input, int]:
    """`args.a` gathered, quantized and aligned as `problem` says, and its row stride."""
    a, scales = args.a, args.scales
    m, columns = args.m if args.slots is None else a.shape[0], scales._columns
    if problem.act is None and columns is None:  # Most calls end here, and host time limits an eager model.
        return aligned_rows(a, m, problem.weight.k)  # type: ignore[arg-type]
    if columns is not None and problem.grouped:
        columns = _by_row(columns.long(), args)
    conversion, calibrated = conversions.of(problem, plan), None
    if isinstance(a, Tensor):
        a = a if columns is None else gather_columns(a.reshape(m, -1), columns)
        if conversion is None:
            return aligned_rows(a, m, problem.weight.k)
        calibrated = scales._act_scale if problem.spec.act in (None, problem.act) else None
        if problem.grouped and calibrated is not None and calibrated.ndim:
            calibrated = _by_row(calibrated, args).view(a.shape[:-1])
    elif columns is not None or a._natural != problem.spec.sparse:
        a = _rearranged(a, columns, problem)
    if conversion is not None:
        a = convert(a, conversion, calibrated, plan.backend, _live_rows(args))
    assert isinstance(a, Activations)
    return a, a._codes.shape[1]
