"""Running one product on real tensors. Checks are made once for each kind of call, and plans for each range of M."""

import ctypes
import functools
import math
import os
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from qmm import backends
from qmm.backends import numerics
from qmm.backends.base import GemmArgs, Launcher, Plan, Problem, Slots, Target, parse_config
from qmm.backends.candidates import planning_tokens
from qmm.epilogue import width
from qmm.layouts.packing import check_pair
from qmm.ops import checks, operands
from qmm.tensors import torch_compat
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import check_rows


class Route(NamedTuple):
    """How one range of M is multiplied."""

    plan: Plan
    problem: Problem  # With the `act` that the plan takes.
    launch: Launcher


class _Checked(NamedTuple):
    """What holds for every M of a kind of call."""

    problem: Problem
    backend: str
    routes: dict[int, Route]  # by the end of the range
    n: int  # The result's width.
    gpu: int | None


_routes: dict[tuple[str, str, str], dict[int, Route]] = {}  # by problem, backend and config
_checked: dict[tuple[object, ...], _Checked] = {}


def _variable(name: str) -> Callable[[], object]:
    """Each call reads some variables, and `os.environ` takes a microsecond where C takes a tenth."""
    if os.name != "posix":
        return functools.partial(os.getenv, name)
    getenv = ctypes.PyDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    return functools.partial(getenv, name.encode())


_backend, _precision, _invariance = map(_variable, ("QMM_BACKEND", "QMM_PRECISION", "QMM_BATCH_INVARIANT"))


def route(problem: Problem, backend: str, config: str, device: torch.device) -> Route:
    """The route of the problem's range of M. It is kept, unless its kernel still has to pass a self-check."""
    routes, end = _routes.setdefault((problem.for_any_m, backend, config), {}), planning_tokens(problem.m)
    if (found := routes.get(end)) is None:
        plan, is_final = backends.choose_verified(problem, backend, parse_config(config), device)
        planned = numerics.as_planned(problem, plan)
        found = Route(plan, planned, backends.get(plan.backend).launcher(planned, plan))
        if is_final:
            routes[end] = found
    return found


def _check(args: GemmArgs) -> _Checked:
    spec, device, backend = args.b_packed._spec, args.b_packed.device, backends.requested(args.backend)
    check_pair(args.b_packed, args.scales)
    checks.check_operands(args.a, spec, device, args.bias, args.ends, args.slots is not None)
    n, problem = checks.check_fusion(args, spec.n), checks.describe(args, Target.of(device))
    routes = _routes.setdefault((problem.for_any_m, backend, args.config), {})
    return _Checked(problem, backend, routes, n, device.index if device.type == "cuda" else None)


@functools.lru_cache(maxsize=4096)
def _sizes(shape: tuple[int, ...], n: int) -> tuple[int, int, tuple[int, ...], tuple[int, ...]]:
    """For activations of `shape`: M, the end of its range, and the result's shape and strides."""
    *rows, _ = shape
    strides = [1]
    for size in reversed((*rows, n)[1:]):
        strides.insert(0, strides[0] * max(size, 1))
    return math.prod(rows), planning_tokens(math.prod(rows)), (*rows, n), tuple(strides)


def run(args: GemmArgs) -> torch.Tensor:
    """Compute the product. This lowers `args` in place into the form that a launcher takes."""
    a, out, bias, ends, residual, scales = args.a, args.out, args.bias, args.ends, args.residual, args.scales
    shape, device = a.shape, args.b_packed._words.device
    # This is one flat tuple, since every call builds and hashes it.
    kind = (
        a.layout if isinstance(a, Tensor) else (a.format, a.group_size), a.dtype, a.device, len(shape),
        shape and shape[-1], args.b_packed._key, scales._key, device, scales._rows.get_device(),
        bias is None or (bias.layout, bias.shape, bias.dtype, bias.device),
        ends is None or (ends.layout, ends.shape, ends.dtype, ends.device),
        residual is None or residual.dtype,
        args.act, args.out_dtype, args.backend or _backend(), args.config, args.epilogue,
        args.batch_invariant, _invariance(),
    )  # fmt: skip
    problem, backend, routes, n, gpu = _checked.get(kind) or _checked.setdefault(kind, _check(args))
    if problem.act is not None:  # Only then is the precision worth the time to read.
        longer = (kind, args.precision or _precision())
        problem, backend, routes, n, gpu = _checked.get(longer) or _checked.setdefault(longer, _check(args))
    if gpu is not None and gpu != torch_compat.current_device():
        with torch.cuda.device(gpu):
            return run(args)

    m, end, result_shape, result_strides = _sizes(shape, n)
    if ends is not None:
        args.ends = ends.contiguous()
    elif (experts := problem.spec.experts) is not None:  # a batch, whose first size is no part of `kind`
        check_rows(shape, problem.spec.shape, None, device)
        args.ends = torch.arange(m // experts, m + 1, max(m // experts, 1), dtype=torch.int32, device=device)
    found = routes.get(end) or route(problem.with_m(end), backend, args.config, device)
    if out is not None:
        checks.check_out(out, a, n)
    if residual is not None:
        checks.check_out(residual, a, n, "residual")
    rows = None if out is None or m == 0 else operands.writable_rows(out, m, n, a, bias)
    if rows is not None:
        y, args.out_stride = rows, rows.stride(0)
    elif gpu is None:
        y, args.out_stride = torch.empty(result_shape, dtype=args.out_dtype, device=device), n
    else:
        y, args.out_stride = torch_compat.empty_on_current_gpu(result_shape, result_strides, args.out_dtype), n
    if m > 0:
        args.m, args.out, args.bias = m, y, bias if bias is None else bias.contiguous()
        args.a, args.a_stride = operands.kernel_input(args, found.problem, found.plan)
        if residual is not None:
            args.residual = operands.residual_rows(residual, m, n, rows)
        found.launch(args)
    if out is None:
        return y
    if rows is None:
        return out.copy_(y)
    torch.autograd.graph.increment_version(out)
    return out


def run_routed(args: GemmArgs) -> None:
    """One of an expert layer's products, on the current device. `a` and `out` are contiguous matrices."""
    a, bias, scales, slots = args.a, args.bias, args.scales, args.slots
    assert isinstance(a, torch.Tensor) and slots is not None and args.out is not None
    kind = (
        a.dtype, a.device, a.shape[1], args.b_packed._key, scales._key, args.b_packed._words.device,
        scales._rows.get_device(), bias is None or (bias.layout, bias.shape, bias.dtype, bias.device),
        args.backend or _backend(), args.config, args.epilogue, slots.routing,
        args.precision or _precision(), args.batch_invariant, _invariance(),
    )  # fmt: skip
    problem, backend, routes, args.out_stride, _ = _checked.get(kind) or _checked.setdefault(kind, _check(args))
    end = planning_tokens(slots.ids.numel())
    plan, planned, launch = routes.get(end) or route(problem.with_m(end), backend, args.config, a.device)
    args.m, args.bias = slots.ids.numel(), bias if bias is None else bias.contiguous()
    args.a, args.a_stride = operands.kernel_input(args, planned, plan)
    launch(args)


def launch_once(problem: Problem, route: Route, b_packed: Packed, scales: Scales, bias: torch.Tensor | None) -> None:
    """Run a route's kernels on one row of zeros, which makes the driver load them."""
    spec, routing = problem.spec, problem.routing
    m = routing.top_k or 1 if routing else 1
    a = torch.zeros(m, spec.k, dtype=problem.dtype, device=b_packed.device)
    out = a.new_empty((1, width(problem.epilogue, spec.n)), dtype=problem.out_dtype)
    args = GemmArgs(
        a, b_packed, scales, None, bias, out, out.dtype, epilogue=problem.epilogue, m=m, out_stride=out.numel()
    )
    if routing:  # One token chooses the first expert, and the table says the same.
        ids = a.new_zeros((1, m), dtype=torch.int32)
        table = None if routing.by_slot else torch.nn.functional.pad(ids.new_ones(spec.shape[0]), (0, 2))
        args.slots = Slots(routing, ids, ids.float(), table)
    elif spec.experts:
        args.ends = a.new_ones(spec.experts, dtype=torch.int32)
    with torch.cuda.device(a.get_device()):
        args.a, args.a_stride = operands.kernel_input(args, route.problem, route.plan)
        route.launch(args)
