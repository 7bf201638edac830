"""Trying a planned kernel on a small input, against the reference."""

import dataclasses
import math

import torch

from qmm import epilogue, reference
from qmm.backends.base import Backend, GemmArgs, Input, Plan, Problem
from qmm.backends.candidates import Tiling
from qmm.layouts.packing import describe, pack
from qmm.tensors.packed import Spec
from qmm.tensors.quantized import Quantized

_EXPERTS = 4


def allowed_error(problem: Problem) -> float:
    """The contract's bound on a row's relative norm."""
    return 2.0**-7 if problem.act or torch.bfloat16 in (problem.dtype, problem.out_dtype) else 2.0**-10


def _values(generator: torch.Generator, rows: int, columns: int) -> torch.Tensor:
    """Gaussian, in runs of different sizes, so that a scale in the wrong place shows."""
    sizes = torch.randint(-3, 1, (rows, columns // 16, 1), generator=generator, device="cpu").float().exp2()
    values = torch.randn(rows, columns // 16, 16, generator=generator, dtype=torch.float32, device="cpu")
    return (values * sizes).flatten(1)


def _weight(generator: torch.Generator, like: Spec, n: int, k: int) -> Quantized:
    """A weight that the same kernel serves."""
    float_scales = like.kind.scale == "float" and like.scale_dtype is not None
    experts = () if like.experts is None else (_EXPERTS,)
    q = reference.quantize(
        _values(generator, math.prod(experts) * n, k).view(*experts, n, k),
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
        q = q._replace(scales=None, global_scale=torch.tensor(1 / like.kind.element.largest, device="cpu").float())
    return q


def error(backend: Backend, problem: Problem, plan: Plan, device: torch.device) -> float:
    """The worst row's, or NaN. The input has ragged edges, more tiles than blocks and more steps than stages.

    A stack has an expert with two tiles, an empty one, two small ones, and rows of NaN past the last.
    """
    tiling, generator = Tiling.of(plan.config), torch.Generator().manual_seed(0)
    tiling = dataclasses.replace(tiling, split_k=min(tiling.split_k, 2))  # how many ways is a run-time value
    steps = (tiling.stages + 1) * tiling.split_k * (tiling.warps if tiling.tile_m <= 32 else 1)  # They may share K.
    m, n, k = tiling.tile_m + 3, max(tiling.tile_n, 64) + 24, max(steps * tiling.tile_k, 256) + 32
    q, ends = _weight(generator, problem.weight, n, k), None
    bias = _values(generator, 1, 16 * n)[0, : math.prod(q.shape[:-1])].reshape(q.shape[:-1]).clone()
    if problem.grouped:
        ends, m = torch.tensor([m, m, m + 1, m + 6], dtype=torch.int32, device="cpu"), m + 8
    x = _values(generator, m, k).to(problem.dtype)
    if ends is not None:
        x[ends[-1] :] = torch.nan
    a: Input = x
    if problem.act is not None:
        a = reference.quantize_activations(x, problem.act, group_size=problem.act_group, sparse=q.sparse)
    if ends is None:
        exact = reference.matmul(a, q, bias=bias, act="none", out_dtype=torch.float64)
    else:
        exact = reference.grouped_matmul(a, q, ends, bias=bias, act="none", out_dtype=torch.float64)
        ends = ends.to(device)

    one_sm = dataclasses.replace(problem.target, processors=1)
    small = dataclasses.replace(problem, spec=describe(q), m=m, target=one_sm)
    width, residual = epilogue.width(problem.epilogue, n), None
    if problem.residual_dtype is not None:
        residual = _values(generator, m, 16 * width)[:, :width].to(problem.residual_dtype).contiguous()
    out = torch.full((m, width), torch.nan, dtype=problem.out_dtype, device=device)
    b_packed, scales = pack(q)
    with torch.cuda.device(out.get_device()):
        launch = backend.launcher(small, dataclasses.replace(plan, config=tiling.config))
        stride = k if isinstance(a, torch.Tensor) else a._codes.shape[1]
        tensors = (a.to(device), b_packed.to(device), scales.to(device), ends, bias.to(device), out)
        args = GemmArgs(*tensors, out.dtype, epilogue=problem.epilogue, m=m, a_stride=stride, out_stride=width)
        args.residual = None if residual is None else residual.to(device)
        launch(args)
    wanted = epilogue.apply(problem.epilogue, exact, residual)
    sizes = wanted.norm(dim=1) + _magnified(problem, exact)
    # Rows of no expert must be exactly zero.
    return float(((out.cpu() - wanted).norm(dim=1) / sizes.clamp_min(torch.finfo(torch.float64).tiny)).max())


def _magnified(problem: Problem, sums: torch.Tensor) -> torch.Tensor | float:
    """What an activation makes of the error that the contract allows its sums, in each row, over that bound."""
    if problem.epilogue == epilogue.PLAIN:
        return 0.0
    step = allowed_error(problem) * sums.square().mean(1, keepdim=True).sqrt()
    above, below = (epilogue.apply(problem.epilogue, sums + sign * step, None) for sign in (1, -1))
    moved: torch.Tensor = (above - below).norm(dim=1) / 2
    return moved / allowed_error(problem)
