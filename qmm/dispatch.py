"""One product on real tensors: check the arguments, find the launcher, and bring the operands into its form."""

import functools
import itertools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch

from qmm import backends, reference
from qmm.backends.base import Input, Launcher, Problem, Target, parse_config
from qmm.errors import FLOAT_DTYPES, UnsupportedError, check_tensor
from qmm.formats import FORMATS, activation_group, ceil_div, check_act, round_up
from qmm.layouts.columns import gather_columns
from qmm.layouts.packing import check_pair
from qmm.tensors.activations import Activations, empty_activations
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.routing import check_rows, row_experts


def check_operands(
    a: Input, spec: Spec, device: torch.device, bias: torch.Tensor | None, ends: torch.Tensor | None
) -> None:
    if not isinstance(a, Activations):
        check_tensor("a", a, FLOAT_DTYPES)
    if a.device != device:
        raise ValueError(f"a must be on {device} like the weight, got {a.device}")
    if len(a.shape) == 0 or a.shape[-1] != spec.k:
        raise ValueError(
            f"a must have shape [..., {spec.k}] to match a weight of {list(spec.shape)}, got {list(a.shape)}"
        )
    check_rows(a.shape, spec.shape, ends, device)
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, shape=spec.shape[:-1], device=device)


def check_out(out: torch.Tensor, a: Input, n: int) -> None:
    check_tensor("out", out, FLOAT_DTYPES, shape=(*a.shape[:-1], n), device=a.device)


def check_given_act(act: str | None, format: str) -> None:
    if act not in (None, format):
        raise ValueError(f"act must be None or {format!r}, the format that a is in already, got {act!r}")


def resolve_act(spec: Spec, act: str | None, given: tuple[str, int | None] | None) -> tuple[str | None, int | None]:
    """The format and group size that activations reach the kernel in; `given` is theirs if they come quantized."""
    check_act(act)
    if given is not None:
        check_given_act(act, given[0])
    act = act or spec.act
    if given is None and (act is None or act == "none"):
        return None, None
    name, group = given or (str(act), activation_group(str(act), spec.group_size, spec.format if spec.sparse else None))
    if FORMATS[name].scale != "float" and not spec.sparse:  # a doubled group is split, which is exact
        group = FORMATS[name].resolve_activation_group(None)
    if group is not None and spec.group_index is not None:
        raise UnsupportedError(
            f"a weight with group_index takes activations with one scale a token, got {name} in groups of {group}"
        )
    return name, group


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
    return reference.quantize_activations(a, format, group_size=group, global_scale=scale, sparse=natural)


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


def _writable_rows(out: torch.Tensor, m: int, n: int, a: Input, bias: torch.Tensor | None) -> torch.Tensor | None:
    """`out` as the matrix that a `Launcher` takes, if it is one and no input lives in the same memory."""
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out must not be an expanded tensor, got strides {list(out.stride())}")
    start, stop = _span(out)
    for other in (a, bias):
        if isinstance(other, torch.Tensor) and _span(other)[0] < stop and start < _span(other)[1]:
            return None
    return out.view(m, n) if out.is_contiguous() else _as_rows(out, m, n)


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = (
        x.numel() - 1
        if x.is_contiguous()
        else sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    )
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


def describe(a: Input, spec: Spec, act: str | None, out_dtype: torch.dtype, target: Target) -> Problem:
    given = (a.format, a.group_size) if isinstance(a, Activations) else None
    return Problem(spec, max(math.prod(a.shape[:-1]), 1), a.dtype, out_dtype, target, *resolve_act(spec, act, given))


class _Prepared(NamedTuple):
    problem: Problem
    backend: str
    launch: Launcher
    new_result: Callable[[], torch.Tensor]
    m: int
    n: int
    gpu: int | None
    experts: int | None


_prepared: dict[tuple[object, ...], _Prepared] = {}
_MOST_PREPARED = 8192
# `os.environ.get` takes a microsecond to find that a variable is not set.
_environment, _BACKEND_VARIABLE = os.environ._data, os.environ.encodekey("QMM_BACKEND")  # type: ignore[attr-defined]


def _allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], torch.Tensor]:
    if device.type != "cuda":
        return functools.partial(torch.empty, shape, dtype=dtype, device=device)
    # What torch.compile's code calls. It takes the current device, and half the host time of `torch.empty`.
    strides = tuple(math.prod(max(size, 1) for size in shape[i + 1 :]) for i in range(len(shape)))
    return functools.partial(torch._C._dynamo.guards._empty_strided_cuda, shape, strides, dtype)  # type: ignore[attr-defined]


def _prepare(
    a: Input,
    b_packed: Packed,
    scales: Scales,
    ends: torch.Tensor | None,
    bias: torch.Tensor | None,
    act: str | None,
    out_dtype: torch.dtype,
    backend: str | None,
    config: str,
) -> tuple[_Prepared, bool]:
    """Also whether it may be kept for later calls."""
    spec, device = b_packed._spec, b_packed.device
    check_pair(b_packed, scales)
    check_operands(a, spec, device, bias, ends)
    problem = describe(a, spec, act, out_dtype, Target.of(device))
    plan, final = backends.choose_and_try(problem, backends.requested(backend), parse_config(config), device)
    launch, gpu = backends.get(plan.backend).launcher(problem, plan), device.index if device.type == "cuda" else None
    m, new_result = math.prod(a.shape[:-1]), _allocator((*a.shape[:-1], spec.n), out_dtype, device)
    return _Prepared(problem, plan.backend, launch, new_result, m, spec.n, gpu, spec.experts), final


def _by_row(values: torch.Tensor, ends: torch.Tensor, m: int) -> torch.Tensor:
    """For each row, its expert's entry of `values`. Rows of no expert take the last one's."""
    return values.index_select(0, row_experts(ends, m).clamp_max_(len(ends) - 1))


def _kernel_input(a: Input, scales: Scales, ends: torch.Tensor | None, prepared: _Prepared) -> tuple[Input, int]:
    problem, columns = prepared.problem, scales._columns
    if columns is not None and ends is not None:
        columns = _by_row(columns.long(), ends, problem.m)
    if problem.act is None and isinstance(a, torch.Tensor):
        a = a if columns is None else gather_columns(a.reshape(problem.m, -1), columns)
        return aligned_rows(a, problem.m, problem.weight.k)
    if isinstance(a, torch.Tensor):
        calibrated = scales._act_scale if problem.spec.act in (None, problem.act) else None
        if ends is not None and calibrated is not None and calibrated.ndim:
            calibrated = _by_row(calibrated, ends, problem.m).view(a.shape[:-1])
        natural = problem.spec.sparse
        a = quantize_activations(a, str(problem.act), problem.act_group, natural, calibrated, prepared.backend)
    if columns is not None or a._natural != problem.spec.sparse:
        a = _rearranged(a, columns, problem)
    return a, a._codes.shape[1]


def run(
    a: Input,
    b_packed: Packed,
    scales: Scales,
    ends: torch.Tensor | None,
    bias: torch.Tensor | None,
    act: str | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    config: str,
) -> torch.Tensor:
    """Checking and planning depend on `signature` alone, so a call like an earlier one skips both."""
    words = b_packed._words
    signature = (
        (a.layout if isinstance(a, torch.Tensor) else (a.format, a.group_size), a.shape, a.dtype, a.device),
        (b_packed._key, scales._key, words.device, scales._rows.device),
        bias is None or (bias.layout, bias.shape, bias.dtype, bias.device),
        ends is None or (ends.layout, ends.shape, ends.dtype, ends.device),
        (act, out_dtype, backend, _environment.get(_BACKEND_VARIABLE), config),
    )
    if (prepared := _prepared.get(signature)) is None:
        if len(_prepared) >= _MOST_PREPARED:
            _prepared.clear()
        prepared, final = _prepare(a, b_packed, scales, ends, bias, act, out_dtype, backend, config)
        if final:
            _prepared[signature] = prepared
    _, _, launch, new_result, m, n, gpu, experts = prepared
    if gpu is not None and gpu != torch._C._cuda_getDevice():
        with torch.cuda.device(gpu):
            return run(a, b_packed, scales, ends, bias, act, out, out_dtype, backend, config)

    if out is not None:
        check_out(out, a, n)
    rows = None if out is None or m == 0 else _writable_rows(out, m, n, a, bias)
    y, stride = (new_result(), n) if rows is None else (rows, rows.stride(0))
    if m > 0:
        if ends is not None:
            ends = ends.contiguous()
        elif experts is not None:  # a batch
            ends = torch.arange(m // experts, m + 1, m // experts, dtype=torch.int32, device=words.device)
        x, x_stride = _kernel_input(a, scales, ends, prepared)
        launch(x, x_stride, b_packed, scales, bias if bias is None else bias.contiguous(), y, stride, ends)
    if out is None:
        return y
    if rows is None:
        return out.copy_(y)
    torch.autograd.graph.increment_version(out)
    return out
