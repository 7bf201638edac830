"""The oracle as a backend: it unpacks the weight at every call."""

import torch

from qmm import epilogue, reference
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Slots, Target
from qmm.errors import UnsupportedError
from qmm.layouts.columns import sorted_spec
from qmm.layouts.packing import unpack, unpack_experts
from qmm.reference.product import widened
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.quantized import Quantized
from qmm.tensors.routing import named_experts, row_ranges, sort_by_expert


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

    def launch(args: GemmArgs) -> None:
        assert args.out is not None
        b_packed, scales = args.b_packed._replace(_key=key), args.scales._replace(_key=key, _columns=None)
        x, slots = widened(args.a).reshape(-1, problem.weight.k), args.slots
        dtype = args.out_dtype if args.epilogue is None and args.residual is None else x.dtype
        if not problem.grouped:
            y = _product(problem, x, unpack(b_packed, scales), args.bias, dtype)
        else:
            x, owners = _gathered(x, args, slots) if slots and slots.routing.gathers else (x, args.owners())
            y = _grouped(problem, x, b_packed, scales, args, owners, dtype)
        y = epilogue.apply(problem.epilogue, y, args.residual)
        if slots and not slots.routing.gathers:
            y = _combined(y, slots, b_packed.shape[0])
        args.out.copy_(y.view(args.out.shape))

    return launch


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
    b_packed: Packed,
    scales: Scales,
    args: GemmArgs,
    owners: torch.Tensor,
    dtype: torch.dtype,
) -> torch.Tensor:
    def product(expert: int, rows: torch.Tensor) -> torch.Tensor:
        q = unpack_experts(b_packed, scales, slice(expert, expert + 1))[0]
        bias = None if args.bias is None else args.bias[expert]
        return _product(problem, rows, q, bias, dtype)

    y, experts = x.new_zeros((len(x), b_packed.shape[1]), dtype=dtype), range(b_packed.shape[0])
    if x.is_cuda and torch.cuda.is_current_stream_capturing():  # Nothing can be read, so every expert takes every row.
        for expert in experts:
            y = torch.where(owners[:, None] == expert, product(expert, x), y)
        return y
    if args.ends is not None:
        row_ranges(args.ends, len(x))  # This refuses ends that go back.
    for expert in set(owners.tolist()).intersection(experts):
        y[owners == expert] = product(expert, x[owners == expert])
    return y


def _gathered(x: torch.Tensor, args: GemmArgs, slots: Slots) -> tuple[torch.Tensor, torch.Tensor]:
    """Each row's token and expert. This fills the table."""
    order, top_k = torch.arange(args.m, device=x.device), slots.ids.shape[1]
    if slots.table is not None:
        order, ends, _ = sort_by_expert(slots.ids, args.b_packed.shape[0])
        slots.table.copy_(torch.cat((ends, order // top_k, order.argsort())))
    return x[order // top_k], args.owners()[order]


def _combined(y: torch.Tensor, slots: Slots, experts: int) -> torch.Tensor:
    is_routed = named_experts(slots.ids, experts) < experts
    if slots.table is not None:
        y = y[slots.table[-len(y) :].where(is_routed.flatten(), 0)]
    weighted = y.view(*slots.ids.shape, -1) * slots.weights.float().unsqueeze(-1)
    return weighted.where(is_routed.unsqueeze(-1), 0).sum(1)
