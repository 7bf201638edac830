"""Trying a planned kernel on a small input, against the reference."""

import dataclasses
import math

import torch

from qmm import epilogue, reference
from qmm.backends import reference as oracle
from qmm.backends.base import Backend, GemmArgs, Input, Launcher, Plan, Problem, Slots
from qmm.backends.candidates import Tiling
from qmm.backends.conversions import Conversion, Converter
from qmm.errors import UnsupportedError
from qmm.formats import ceil_div
from qmm.layouts.packing import describe, pack
from qmm.tensors.activations import Widened, empty_activations
from qmm.tensors.packed import Spec
from qmm.tensors.quantized import Quantized
from qmm.tensors.routing import sort_by_expert

_EXPERTS = 4


def bound(fast: bool, is_fp16: bool) -> float:
    """The contract's bound on a row's relative norm. A `fast` product may round its weight to FP8."""
    return 2.0**-4 if fast else 2.0**-10 if is_fp16 else 2.0**-7


def allowed_error(problem: Problem) -> float:
    return bound(problem.fast, problem.act is None and torch.bfloat16 not in (problem.dtype, problem.out_dtype))


def values(generator: torch.Generator, rows: int, columns: int) -> torch.Tensor:
    """Gaussian, in runs of different sizes, so that a scale in the wrong place shows."""
    runs, device = (rows, ceil_div(columns, 16)), generator.device
    sizes = torch.randint(-3, 1, (*runs, 1), generator=generator, device=device).float().exp2()
    gaussian = torch.randn(*runs, 16, generator=generator, dtype=torch.float32, device=device)
    return gaussian.mul_(sizes).flatten(1)[:, :columns].contiguous()


def weight(generator: torch.Generator, like: Spec) -> Quantized:
    """A random weight of that shape, which the same kernels serve."""
    float_scales = like.kind.scale == "float" and like.scale_dtype is not None
    q = reference.quantize(
        values(generator, math.prod(like.shape[:-1]), like.k).view(like.shape),
        like.format,
        group_size=like.group_size,
        symmetric=not like.zeros,
        method="absmax",
        scale_dtype=getattr(torch, str(like.scale_dtype)) if float_scales else None,
        sparse=like.sparse,
        act=like.act,
    )
    assert q.scales is not None
    if like.offset_dtype is not None:
        q = q._replace(offsets=(-2 * q.scales).to(getattr(torch, like.offset_dtype)))
    if like.scale_dtype is None:
        q = q._replace(scales=None, global_scale=torch.tensor(1 / like.kind.element.largest, device=q.device).float())
    return q


def _stride(a: Input) -> int:
    return (a if isinstance(a, torch.Tensor) else a._codes).shape[1]


def check_converter(convert: Converter, conversion: Conversion, device: torch.device) -> None:
    """Raise `UnsupportedError` unless a kernel for activations gives the reference's values."""
    dtype, format, group, natural, widens = conversion
    x = values(torch.Generator().manual_seed(0), 2, 2208).to(dtype or torch.float32)
    a = reference.quantize_activations(x, format, group_size=group, sparse=natural)
    wanted = Widened._of(a) if widens else a
    source = (a if dtype is None else x).to(device)
    out = Widened._empty(source, format) if widens else empty_activations(x.to(device), format, group, natural)
    with torch.cuda.device(out._codes.get_device()):
        convert(source, _stride(source), None, out, 0)
    if not torch.equal(reference.dequantize(out.to("cpu")), reference.dequantize(wanted)):
        raise UnsupportedError(
            f"its kernel for {format} activations was wrong on a trial input; please report the output of qmm selftest"
        )


def _operand(problem: Problem, plan: Plan, x: torch.Tensor) -> Input:
    if problem.act is None:
        return x
    a = reference.quantize_activations(x, problem.act, group_size=problem.act_group, sparse=problem.spec.sparse)
    return Widened._of(a) if plan.emulated and not plan._reads_codes else a


def _small(problem: Problem, q: Quantized, m: int) -> Problem:
    """A trial is not calibrated, but must get the kernel that a scale for each expert calls for."""
    spec = dataclasses.replace(describe(q), act_scale="experts" if problem.spec.act_scale == "experts" else None)
    return dataclasses.replace(problem, spec=spec, m=m, target=dataclasses.replace(problem.target, processors=1))


def error(backend: Backend, problem: Problem, plan: Plan, device: torch.device) -> float:
    """The worst row's, or NaN. The input has ragged edges, more tiles than blocks and more steps than stages.

    A stack has an expert with two tiles, an empty one, two small ones, and rows of NaN past the last.
    """
    tiling, generator = Tiling.of(plan.config).compiled, torch.Generator().manual_seed(0)
    sharers = tiling.warps if tiling.tile_m <= 32 and plan.backend == "cute" else 1  # Such warps may share out K.
    steps = (tiling.stages + 1) * tiling.split_k * sharers
    # Triton compiles for the bias's dtype and the result's alignment, so both are those of a usual call.
    m, n = tiling.tile_m + 3, max(tiling.tile_n, 64) + 24 * (1 + problem.epilogue.gated)
    k, experts = max(steps * tiling.tile_k, 256) + 32, _EXPERTS if problem.grouped else None
    q, ends = weight(generator, dataclasses.replace(problem.weight, n=n, k=k, experts=experts)), None
    bias = values(generator, experts or 1, n).view(q.shape[:-1]).to(problem.dtype)
    if problem.routing is not None:
        return _routed_error(backend, problem, dataclasses.replace(plan, config=tiling.config), q, bias, device)
    if problem.grouped:
        ends, m = torch.tensor([m, m, m + 1, m + 6], dtype=torch.int32, device="cpu"), m + 8
    x = values(generator, m, k).to(problem.dtype)
    if ends is not None:
        x[ends[-1] :] = torch.nan
    a = _operand(problem, plan, x)
    if ends is None:
        exact = reference.matmul(a, q, bias=bias, act="none", out_dtype=torch.float64)
    else:
        exact = reference.grouped_matmul(a, q, ends, bias=bias, act="none", out_dtype=torch.float64)
        ends = ends.to(device)

    small = _small(problem, q, m)
    width, residual = epilogue.width(problem.epilogue, n), None
    if problem.residual_dtype is not None:
        residual = values(generator, m, width).to(problem.residual_dtype)
    out = torch.full((m, width), torch.nan, dtype=problem.out_dtype, device=device)
    b_packed, scales = pack(q)
    with torch.cuda.device(out.get_device()):
        launch = backend.launcher(small, dataclasses.replace(plan, config=tiling.config))
        a = x if plan.quantizes else a
        tensors = (a.to(device), b_packed.to(device), scales.to(device), ends, bias.to(device), out)
        args = GemmArgs(*tensors, out.dtype, epilogue=problem.epilogue, m=m, a_stride=_stride(a), out_stride=width)
        args.residual = None if residual is None else residual.to(device)
        launch(args)
    return _worst_row(problem, out.cpu(), exact, residual)


def _routed_error(
    backend: Backend, problem: Problem, plan: Plan, q: Quantized, bias: torch.Tensor, device: torch.device
) -> float:
    """`error` for an expert layer's product. One expert is crowded, one is empty, and some ids are out of range."""
    assert problem.routing is not None
    tiling, generator = Tiling.of(plan.config), torch.Generator().manual_seed(0)
    gathers, top_k = problem.routing.gathers, min(2, tiling.warps)
    owners = torch.tensor([0] * (3 if problem.by_slot else tiling.tile_m + 3) + [2, 3, 3, -1, _EXPERTS], device="cpu")
    ids, m = owners[torch.randperm(len(owners), generator=generator, device="cpu")].view(-1, top_k), len(owners)
    order, ends, is_routed = sort_by_expert(ids, _EXPERTS)
    table = None if problem.by_slot else torch.cat((ends, order // top_k, order.argsort())).int()
    routing = dataclasses.replace(problem.routing, top_k=problem.routing.top_k and top_k)
    weights, x = values(generator, len(ids), top_k), values(generator, m, q.shape[-1])
    x = x[: len(ids) if gathers else m].to(problem.dtype)
    a = _operand(problem, plan, x)
    small = dataclasses.replace(_small(problem, q, m), routing=routing)

    def run(
        launch: Launcher, a: Input, own: epilogue.Epilogue, dtype: torch.dtype, device: torch.device
    ) -> torch.Tensor:
        width, stride = epilogue.width(own, q.shape[1]), _stride(a)
        out = torch.full((m if gathers else len(ids), width), torch.nan, dtype=dtype, device=device)
        slots = Slots(routing, ids.to(device), weights.to(device), None if table is None else table.to(device))
        tensors = (a.to(device), *pack(q.to(device)), None, bias.to(device), out)
        launch(GemmArgs(*tensors, dtype, epilogue=own, slots=slots, m=m, a_stride=stride, out_stride=width))
        has_expert = is_routed.flatten() if problem.by_slot else is_routed.flatten()[order]
        return out.cpu()[has_expert] if gathers else out.cpu()

    plain = dataclasses.replace(small, epilogue=epilogue.PLAIN)
    exact = run(oracle.launcher(plain, plan), a, plain.epilogue, torch.float64, x.device)
    with torch.cuda.device(device if device.type == "cuda" else -1):
        got = run(
            backend.launcher(small, plan), x if plan.quantizes else a, problem.epilogue, problem.out_dtype, device
        )
    return _worst_row(problem, got, exact, None)


def _worst_row(problem: Problem, out: torch.Tensor, exact: torch.Tensor, residual: torch.Tensor | None) -> float:
    wanted = epilogue.apply(problem.epilogue, exact, residual)
    sizes = wanted.norm(dim=1) + _magnified(problem, exact)
    # Rows of no expert must be exactly zero.
    return float(((out - wanted).norm(dim=1) / sizes.clamp_min(torch.finfo(torch.float64).tiny)).max())


def _magnified(problem: Problem, sums: torch.Tensor) -> torch.Tensor | float:
    """What an activation makes of the error that the contract allows its sums, in each row, over that bound."""
    if problem.epilogue == epilogue.PLAIN:
        return 0.0
    step = allowed_error(problem) * sums.square().mean(1, keepdim=True).sqrt()
    above, below = (epilogue.apply(problem.epilogue, sums + sign * step, None) for sign in (1, -1))
    moved: torch.Tensor = (above - below).norm(dim=1) / 2
    return moved / allowed_error(problem)
