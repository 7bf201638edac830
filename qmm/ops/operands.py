"""Bringing `a` and `out` into the form that a launcher takes, with a copy only where it is needed."""

import itertools

import torch
from torch import Tensor

from qmm import backends
from qmm.backends.base import GemmArgs, Input, Plan, Problem, Target
from qmm.errors import UnsupportedError
from qmm.formats import FORMATS, ceil_div, round_up
from qmm.layouts.columns import gather_columns
from qmm.quantization import activations
from qmm.tensors.activations import Activations, empty_activations
from qmm.tensors.packed import Scales


def quantize_activations(
    a: torch.Tensor, format: str, group: int | None, natural: bool, scale: torch.Tensor | None, backend: str
) -> Activations:
    """One Triton kernel, unless the reference is asked for or is all that runs here."""
    target = Target.of(a.device)
    wanted = backend == "triton" or (backend != "reference" and target.is_gpu)
    if wanted and (reason := backends.get("triton").unavailable(target)) is None:
        from qmm.backends.triton.activations import quantize

        result = empty_activations(a, format, group, natural)
        if a.numel() > 0:
            with torch.cuda.device(a.get_device()):
                quantize(*aligned_rows(a, a.numel() // a.shape[-1], a.shape[-1]), scale, result, target)
        return result
    if wanted and backend != "auto":
        raise UnsupportedError(f"the triton backend cannot quantize activations: {reason}")
    return activations.quantize_activations(a, format, group_size=group, global_scale=scale, sparse=natural)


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


def kernel_input(args: GemmArgs, problem: Problem, plan: Plan) -> tuple[Input, int]:
    """`args.a` gathered, quantized and aligned as `problem` says, and its row stride."""
    a, scales = args.a, args.scales
    m, columns = args.m if args.slots is None else a.shape[0], scales._columns
    if columns is not None and problem.grouped:
        columns = _by_row(columns.long(), args)
    if problem.act is None and isinstance(a, Tensor):
        a = a if columns is None else gather_columns(a.reshape(m, -1), columns)
        return aligned_rows(a, m, problem.weight.k)
    if isinstance(a, torch.Tensor):
        calibrated = scales._act_scale if problem.spec.act in (None, problem.act) else None
        if problem.grouped and calibrated is not None and calibrated.ndim:
            calibrated = _by_row(calibrated, args).view(a.shape[:-1])
        natural = problem.spec.sparse
        a = quantize_activations(a, str(problem.act), problem.act_group, natural, calibrated, plan.backend)
    if columns is not None or a._natural != problem.spec.sparse:
        a = _rearranged(a, columns, problem)
    return a, a._codes.shape[1]
