"""The oracle as a backend: it unpacks the weight at every call."""

import torch

from qmm import epilogue, reference
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.errors import UnsupportedError
from qmm.layouts.columns import sorted_spec
from qmm.layouts.packing import unpack, unpack_experts
from qmm.reference.product import widened
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import row_experts, row_ranges


def unavailable(target: Target) -> str | None:
    return None


def plan(problem: Problem, config: Config) -> Plan:
    if config != Config():
        raise UnsupportedError(f"config must be None, since the reference has no tiles, got {config}")
    return Plan("reference", "torch", emulated=problem.act is not None)


def supported(problem: Problem) -> list[Config]:
    return []


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return True


def precompile(problem: Problem, plan: Plan) -> None:
    """There is nothing to compile."""


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    return True


def launcher(problem: Problem, plan: Plan) -> Launcher:
    key = sorted_spec(problem.spec).key  # `a` arrives gathered

    def launch(args: GemmArgs) -> None:
        assert args.out is not None
        b_packed, scales = args.b_packed._replace(_key=key), args.scales._replace(_key=key, _columns=None)
        x = widened(args.a).reshape(args.m, -1)
        dtype = args.out_dtype if args.epilogue is None and args.residual is None else x.dtype
        if args.ends is None:
            y = reference.matmul(x, unpack(b_packed, scales), bias=args.bias, act="none", out_dtype=dtype)
        else:
            y = _grouped(x, b_packed, scales, args.bias, args.ends, dtype)
        args.out.copy_(epilogue.apply(problem.epilogue, y, args.residual).view(args.out.shape))

    return launch


def _grouped(
    x: torch.Tensor, b_packed: Packed, scales: Scales, bias: torch.Tensor | None, ends: torch.Tensor, dtype: torch.dtype
) -> torch.Tensor:
    def product(expert: int, rows: slice) -> torch.Tensor:
        q = unpack_experts(b_packed, scales, slice(expert, expert + 1))[0]
        return reference.matmul(x[rows], q, bias=None if bias is None else bias[expert], act="none", out_dtype=dtype)

    y = x.new_zeros((len(x), b_packed.shape[1]), dtype=dtype)
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # `ends` cannot be read, so every expert takes every row
        owners = row_experts(ends, len(x))[:, None]
        for expert in range(len(ends)):
            y = torch.where(owners == expert, product(expert, slice(None)), y)
        return y
    for expert, rows in enumerate(row_ranges(ends, len(x))):
        if rows.stop > rows.start:
            y[rows] = product(expert, rows)
    return y
