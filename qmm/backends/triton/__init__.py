"""Portable Triton kernels. Nothing here imports Triton until a kernel is compiled or run."""

import contextlib
import functools
import importlib.util
import sys
from collections.abc import Callable, Iterator

import torch

from qmm.backends import disk, self_check, verified
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.triton import activations, planner, slots
from qmm.backends.triton.kernels.variants import Output, Product, Summation, Weight
from qmm.backends.triton.programs import Pointer, Program, interpreting, machine
from qmm.epilogue import PLAIN, width
from qmm.errors import UnsupportedError
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import record_tiles

converter = activations.converter


def unavailable(target: Target) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed" + ", and has no official build for Windows" * (sys.platform == "win32")
    if interpreting():
        return None
    if not target.is_gpu:
        return f"it needs a GPU or TRITON_INTERPRET=1, got {target.arch}"
    if target.capability == 110 and disk.triton_release() < (3, 7):  # Its ptxas knows that chip as sm_101.
        return "sm_110 needs Triton 3.7 or later, got 3.6"
    return f"it needs sm_80 or later, got {target.arch}" if 0 < target.capability < 80 else None


def plan(problem: Problem, config: Config) -> Plan:
    tiling, mma = planner.rank(problem, config)[0], planner.mma(problem)
    kernel = "dot_scaled" if mma == "scaled" else tiling.kernel
    chosen = Plan("triton", kernel, tiling.config, emulated=planner.is_emulated(problem))
    verified.refuse_if_failed(_name, problem, chosen)
    return chosen


def supported(problem: Problem) -> list[Config]:
    return [tiling.tile for tiling in planner.supported(problem)]


def worth_timing(problem: Problem) -> list[Config]:
    return [tiling.config for tiling in planner.worth_timing(problem)]


def product_programs(problem: Problem, tiling: Tiling, bias_dtype: torch.dtype | None, aligned: bool) -> list[Program]:
    """The product and, if it is split along K, the kernel that adds the parts. `aligned` is said of the output."""
    problem = planner.as_run(problem)
    tokens = None if problem.act is None else activations.operand(problem.act, problem.act_group)
    shape, split, target = (tiling.tile_m, tiling.tile_n, tiling.tile_k), tiling.split_k > 1, problem.target
    types = (machine(target), Weight.of(problem.encoding), tokens, planner.mma(problem))
    output = Output(bias_dtype is not None, problem.epilogue, problem.residual_dtype is not None, aligned)
    routing = (True, problem.routing.gathers, problem.by_slot) if problem.routing else (False, False, False)
    own = Output(False, PLAIN, False, True) if split else output
    product = Product(*types, *shape, split, own, problem.grouped, *routing, problem.widened)
    inputs: tuple[Pointer | None, ...] = (
        Pointer(problem.dtype),
        Pointer(torch.float32) if problem.widened else None,
        None,
    )
    if tokens is not None:
        inputs = (Pointer(torch.uint8), Pointer(torch.float32), activations.scale_pointer(tokens))
    inputs += (Pointer(torch.int32), Pointer(torch.uint8), Pointer(torch.float32), Pointer(torch.int32))
    inputs += (slots.WORDS if problem.grouped else None,)
    bias = None if bias_dtype is None else Pointer(bias_dtype, aligned=False)
    residual = None if problem.residual_dtype is None else Pointer(problem.residual_dtype, aligned)
    outputs, options = (bias, Pointer(problem.out_dtype, aligned), residual), (tiling.warps, tiling.stages, target)
    sizes = ("i64",) * 3 + ("i32",) * 7  # Three strides, M, N, K, record tiles, E, an id's words and top_k.
    if not split:
        return [Program("product.product", inputs + outputs + sizes, product, *options)]
    parts, summation = Pointer(torch.float32), Summation(product.machine, output)
    add = Program("product.add_parts", (parts, *outputs, *sizes[1:6]), summation, 4, 1, target)
    return [Program("product.product", (*inputs, None, parts, None, *sizes), product, *options), add]


def _usual_programs(problem: Problem, plan: Plan) -> Iterator[Program]:
    aligned = width(problem.epilogue, problem.weight.n) % 8 == 0
    for bias_dtype in (None, problem.dtype):
        yield from product_programs(problem, Tiling.of(plan.config), bias_dtype, aligned)
    yield from slots.usual_programs(problem)
    yield from activations.programs(problem, plan)


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return all(program.is_compiled() for program in _usual_programs(problem, plan))


@contextlib.contextmanager
def _building(problem: Problem, plan: Plan) -> Iterator[None]:
    """Triton may fail to compile or fit a kernel on a card that qmm has never run on, and another can then serve."""
    from triton.errors import TritonError

    try:
        yield
    except (TritonError, RuntimeError) as error:
        if not isinstance(error, TritonError) and "PassManager" not in str(error):
            raise
        complaint = " ".join(str(error).split())[:300]
        raise UnsupportedError(f"Triton cannot build {plan.config} for {problem.target.arch} ({complaint})") from error


def precompile(problem: Problem, plan: Plan) -> None:
    with _building(problem, plan):
        for program in _usual_programs(problem, plan):
            program.compile()


def _name(problem: Problem, plan: Plan) -> str:
    product = product_programs(problem, Tiling.of(plan.config), None, True)[0]
    parts = (product.variant, product.arguments, product.warps, product.stages, problem.epilogue, problem.out_dtype)
    return f"{disk.revision('triton')} {problem.target.arch} {parts} {problem.residual_dtype}"


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    def trial() -> float:
        with _building(problem, plan):
            return self_check.error(sys.modules[__name__], problem, plan, device)

    return interpreting() or verified.verify(_name, trial, problem, plan, device)


@functools.lru_cache(maxsize=4096)
def _programs_for_any_m(problem: Problem, tiling: Tiling) -> Callable[[torch.dtype | None, bool], list[Program]]:
    """Ranges of M that share a tiling share its loaded programs."""
    return functools.cache(functools.partial(product_programs, problem, tiling))


def launcher(problem: Problem, plan: Plan) -> Launcher:
    tiling, n, k = Tiling.of(plan.config), problem.weight.n, problem.weight.k
    programs, tiles = _programs_for_any_m(problem.with_m(1), tiling), record_tiles(problem.weight)
    experts, columns = problem.spec.experts or 1, width(problem.epilogue, n)

    @functools.lru_cache(maxsize=512)
    def grid(m: int) -> tuple[int, int, int]:
        token_tiles = problem.with_m(m).most_token_tiles(tiling.tile_m)
        token_tiles += problem.grouped and not problem.routing  # The rows of no expert have one.
        return token_tiles * ceil_div(n, tiling.tile_n), tiling.split_k, 1

    def multiply(args: GemmArgs, out: torch.Tensor, out_stride: int, ends: torch.Tensor | None, *choices: int) -> None:
        a, scales, bias, m = args.a, args.scales, args.bias, args.m
        residual, strides = args.residual, (out_stride, 0 if args.residual is None else args.residual.stride(0))
        addresses = out.data_ptr() | (0 if residual is None else residual.data_ptr())
        aligned = (columns | strides[0] | strides[1]) % 8 == 0 and addresses % 16 == 0
        product, *summation = programs(None if bias is None else bias.dtype, aligned)
        tokens = (a, None, None) if isinstance(a, torch.Tensor) else (a._codes, a._token_scales, a._group_scales)
        inputs = (*tokens, args.b_packed._words, scales._groups, scales._rows, scales._foldable, ends)
        stride = args.a_stride * tokens[0].itemsize // 16
        if not summation:
            product(grid(m), *inputs, bias, out, residual, stride, *strides, m, n, k, tiles, experts, *choices)
            return
        padded = round_up(n, 8)  # The weight has that many rows.
        parts = out.new_empty((tiling.split_k, m, padded), dtype=torch.float32)
        product(grid(m), *inputs, None, parts, None, stride, padded, 0, m, padded, k, tiles, experts, *choices)
        pieces = (m * ceil_div(n, Summation.width), 1, 1)
        summation[0](pieces, parts, bias, out, residual, *strides, m, n, tiling.split_k)

    def launch(args: GemmArgs) -> None:
        assert args.out is not None
        if args.slots is None:
            return multiply(args, args.out, args.out_stride, args.ends, 0, 0)
        ids, *choices = slots.id_arguments(args.slots)
        ends = ids if args.slots.table is None else args.slots.table
        if args.slots.routing.gathers:
            if args.slots.table is not None:
                slots.sort(args.slots, experts)
            return multiply(args, args.out, args.out_stride, ends, *choices)
        rows = args.out.new_empty((args.m, round_up(n, 8)))
        multiply(args, rows, rows.shape[1], ends, *choices)
        return slots.combine(args.slots, experts, rows, args.out)

    return launch
