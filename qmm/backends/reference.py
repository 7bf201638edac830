"""The oracle as a backend: it unpacks the weight at every call."""

import torch

from qmm import reference
from qmm.backends import in_torch
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.errors import UnsupportedError
from qmm.layouts.columns import sorted_spec
from qmm.layouts.packing import take_experts, unpack
from qmm.reference.product import widened
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.quantized import Quantized
from qmm.tensors.routing import row_ranges


def unavailable(target: Target) -> str | None:
    return None


def plan(problem: Problem, config: Config) -> Plan:
    if config != Config():
        raise UnsupportedError(f"config must be None, since the reference has no tiles, got {config}")
    return Plan("reference", "torch", emulated=problem.act is not None)


def supported(problem: Problem) -> list[Config]:
    return []


def worth_timing(problem: Problem) -> list[Config]:
    return []


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return True


def precompile(problem: Problem, plan: Plan) -> None:
    """There is nothing to compile."""


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    return True


def launcher(problem: Problem, plan: Plan) -> Launcher:
    key = sorted_spec(problem.spec).key  # `a` arrives gathered

    def multiply(x: torch.Tensor, owners: torch.Tensor | None, args: GemmArgs) -> torch.Tensor:
        weight = args.b_packed._replace(_key=key), args.scales._replace(_key=key, _columns=None)
        dtype = args.out_dtype if args.epilogue is None and args.residual is None else x.dtype
        if owners is None:
            return _product(problem, x, unpack(*weight), args.bias, dtype)
        return _grouped(problem, x, weight, args, owners, dtype)

    return in_torch.launcher(problem, widened, multiply)


def _product(
    problem: Problem, x: torch.Tensor, q: Quantized, bias: torch.Tensor | None, dtype: torch.dtype
) -> torch.Tensor:
    if not problem.invariant:
        return reference.matmul(x, q, bias=bias, act="none", out_dtype=dtype)
    w = reference.dequantize(q, x.dtype)  # torch's order of addition depends on M, and on a row's alignment.
    y = torch.stack([w @ row.clone() for row in x])
    return (y if bias is None else y + bias).to(dtype)


def _grouped(
    problem: Problem,
    x: torch.Tensor,
    weight: tuple[Packed, Scales],
    args: GemmArgs,
    owners: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    def product(expert: int, rows: torch.Tensor) -> torch.Tensor:
        q = unpack(*take_experts(*weight, slice(expert, expert + 1)))[0]
        bias = None if args.bias is None else args.bias[expert]
        return _product(problem, rows, q, bias, dtype)

    y, experts = x.new_zeros((len(x), problem.weight.n), dtype=dtype), range(problem.weight.shape[0])
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # Nothing can be read, so every expert takes every row.
        for expert in experts:
            y = torch.where(owners[:, None] == expert, product(expert, x), y)
        return y
    if args.ends is not None:
        row_ranges(args.ends, len(x))  # This refuses ends that go back.
    for expert in set(owners.tolist()).intersection(experts):
        y[owners == expert] = product(expert, x[owners == expert])
    return y
