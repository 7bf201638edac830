"""One product on real tensors: check the arguments, find the launcher, and bring the operands into its form."""

import functools
import math
import os
from typing import NamedTuple

import torch

from qmm import backends, reference
from qmm.backends.base import Launcher, Problem, Target, parse_config
from qmm.errors import FLOAT_DTYPES, UnsupportedError, check_tensor
from qmm.formats import FORMATS, activation_group, check_act, round_up
from qmm.layouts.columns import gather_columns
from qmm.tensors.activations import Activations, empty_activations
from qmm.tensors.packed import Packed, Scales, Spec

Input = torch.Tensor | Activations


def check_operands(a: Input, spec: Spec, device: torch.device, bias: torch.Tensor | None) -> None:
    if not isinstance(a, Activations):
        check_tensor("a", a, FLOAT_DTYPES)
    if a.device != device:
        raise ValueError(f"a must be on {device} like the weight, got {a.device}")
    if len(a.shape) == 0 or a.shape[-1] != spec.k:
        raise ValueError(
            f"a must have shape [..., {spec.k}] to match a weight of [{spec.n}, {spec.k}], got {list(a.shape)}"
        )
    if bias is not None:
        check_tensor("bias", bias, FLOAT_DTYPES, shape=(spec.n,), device=device)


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
    name, group = given or (str(act), activation_group(str(act), spec.group_size))
    if group is not None and spec.group_index is not None:
        raise UnsupportedError(
            f"a weight with group_index takes activations with one scale a token, got {name} in groups of {group}"
        )
    return name, group


def quantize_activations(
    a: torch.Tensor, format: str, group: int | None, scale: torch.Tensor | None, backend: str
) -> Activations:
    """One Triton kernel, unless the reference is asked for or is all that runs here."""
    target = Target.of(a.device)
    wanted = backend == "triton" or (backend != "reference" and target.is_gpu)
    if wanted and (reason := backends.get("triton").unavailable(target)) is None:
        from qmm.backends.triton.activations import quantize

        result = empty_activations(a, format, group)
        if a.numel() > 0:
            with torch.cuda.device(a.get_device()):
                quantize(aligned_rows(a, a.shape[-1]), scale, result, target)
        return result
    if wanted and backend != "auto":
        raise UnsupportedError(f"the triton backend cannot quantize activations: {reason}")
    return reference.quantize_activations(a, format, group_size=group, global_scale=scale)


def aligned_rows(a: torch.Tensor, k: int) -> torch.Tensor:
    """`a` as the matrix that a `Launcher` takes, copied only if it is not that already."""
    if a.is_contiguous() and k % 8 == 0 and a.data_ptr() % 16 == 0:
        return a if a.ndim == 2 else a.view(-1, k)
    if (
        a.ndim == 2
        and k % 8 == 0
        and a.data_ptr() % 16 == 0
        and a.stride(1) == 1
        and a.stride(0) % 8 == 0
        and a.stride(0) >= k
    ):
        return a
    padded = a.new_empty((*a.shape[:-1], round_up(k, 8)))
    padded[..., :k] = a
    if k % 8:
        padded[..., k:] = 0
    return padded.view(-1, padded.shape[-1])[:, :k]


def _gather_activations(a: Activations, columns: torch.Tensor) -> Activations:
    kind = FORMATS[a.format]
    codes = gather_columns(a._to_plain()[0], columns, kind.element.zero_code)
    return Activations._from_plain(kind, codes, None, a._token_scales, None, a.dtype)


def _writable_rows(out: torch.Tensor, m: int, n: int, a: Input, bias: torch.Tensor | None) -> torch.Tensor | None:
    """`out` as the matrix that a `Launcher` takes, if it is one and no input lives in the same memory."""
    if any(stride == 0 and size > 1 for size, stride in zip(out.shape, out.stride(), strict=True)):
        raise ValueError(f"out must not be an expanded tensor, got strides {list(out.stride())}")
    start, stop = _span(out)
    for other in (a, bias):
        if isinstance(other, torch.Tensor) and _span(other)[0] < stop and start < _span(other)[1]:
            return None
    if out.is_contiguous():
        return out.view(m, n)
    return out if out.ndim == 2 and out.stride(1) == 1 and out.stride(0) >= n else None


def _span(x: torch.Tensor) -> tuple[int, int]:
    last = (
        x.numel() - 1
        if x.is_contiguous()
        else sum((size - 1) * step for size, step in zip(x.shape, x.stride(), strict=True))
    )
    return x.data_ptr(), x.data_ptr() + (last + 1) * x.itemsize


class Call(NamedTuple):
    """Everything about a product that decides how it runs."""

    key: str
    m: int
    dtype: torch.dtype
    out_dtype: torch.dtype
    act: str | None
    given: tuple[str, int | None] | None

    def problem(self, target: Target) -> Problem:
        spec = Spec.parse(self.key)
        return Problem(
            spec, max(self.m, 1), self.dtype, self.out_dtype, target, *resolve_act(spec, self.act, self.given)
        )


def describe_call(a: Input, key: str, act: str | None, out_dtype: torch.dtype) -> Call:
    given = (a.format, a.group_size) if isinstance(a, Activations) else None
    return Call(key, math.prod(a.shape[:-1]), a.dtype, out_dtype, act, given)


@functools.lru_cache(maxsize=4096)
def _prepare(
    call: Call, device: torch.device, backend: str | None, variable: str | None, config: str
) -> tuple[Problem, str, Launcher]:
    """`variable` is QMM_BACKEND, here so that a change to it misses this cache."""
    problem = call.problem(Target.of(device))
    plan = backends.choose(problem, backends.requested(backend), parse_config(config))
    return problem, plan.backend, backends.get(plan.backend).launcher(problem, plan)


def run(
    a: Input,
    b_packed: Packed,
    scales: Scales,
    bias: torch.Tensor | None,
    act: str | None,
    out: torch.Tensor | None,
    out_dtype: torch.dtype,
    backend: str | None,
    config: str,
) -> torch.Tensor:
    """The arguments have been checked."""
    words = b_packed._words
    if words.is_cuda and words.get_device() != torch._C._cuda_getDevice():
        with torch.cuda.device(words.device):
            return run(a, b_packed, scales, bias, act, out, out_dtype, backend, config)
    call = describe_call(a, b_packed._key, act, out_dtype)
    problem, chosen, launch = _prepare(call, words.device, backend, os.environ.get("QMM_BACKEND"), config)
    spec, m, shape = problem.spec, call.m, a.shape
    rows = None if out is None or m == 0 else _writable_rows(out, m, spec.n, a, bias)
    copy_back = rows is None
    if rows is None:
        rows = words.new_empty((m, spec.n), dtype=out_dtype)

    if m > 0:
        if isinstance(a, torch.Tensor) and problem.act is not None:
            calibrated = scales._act_scale if spec.act in (None, problem.act) else None
            a = quantize_activations(a, problem.act, problem.act_group, calibrated, chosen)
        if isinstance(a, Activations):
            a = a if scales._columns is None else _gather_activations(a, scales._columns)
        elif scales._columns is None:
            a = aligned_rows(a, spec.k)
        else:
            a = aligned_rows(gather_columns(a.reshape(m, spec.k), scales._columns), problem.weight.k)
        launch(a, b_packed, scales, bias if bias is None else bias.contiguous(), rows)

    if out is None:
        return rows if len(shape) == 2 else rows.view(*shape[:-1], spec.n)
    if copy_back:
        return out.copy_(rows.view(out.shape))
    torch.autograd.graph.increment_version(out)
    return out
