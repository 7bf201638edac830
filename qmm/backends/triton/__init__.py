"""Portable Triton kernels. Nothing here imports Triton until a kernel is compiled or run."""

import dataclasses
import functools
import importlib.util

import torch

from qmm.backends.base import Config, Input, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.triton import activations, planner
from qmm.backends.triton.kernels.variants import Product, Summation, Weight
from qmm.backends.triton.programs import Pointer, Program, interpreting, machine
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import Encoding, record_tiles
from qmm.tensors.packed import Packed, Scales


def unavailable(target: Target) -> str | None:
    if importlib.util.find_spec("triton") is None:
        return "Triton is not installed"
    if interpreting():
        return None
    if not target.is_gpu:
        return f"it needs a GPU or TRITON_INTERPRET=1, got {target.arch}"
    return f"it needs sm_80 or later, got {target.arch}" if 0 < target.capability < 80 else None


def plan(problem: Problem, config: Config) -> Plan:
    tiling, mma = planner.rank(problem, config)[0], planner.mma(problem)
    kernel = "dot_scaled" if mma == "scaled" else tiling.kernel
    return Plan("triton", kernel, tiling.config, emulated=problem.act is not None and mma == "bfloat16")


def supported(problem: Problem) -> list[Config]:
    return [tiling.tile for tiling in planner.supported(problem)]


def _weight(encoding: Encoding) -> Weight:
    kind, starts = encoding.kind, {name: start for name, (start, _) in encoding.sections.items()}
    scale = kind.scale if encoding.scale_dtype == "uint8" else encoding.scale_dtype
    places = (encoding.offset_dtype, starts.get("offsets", 0), starts.get("zeros"), encoding.record_bytes)
    words = (kind.sparse_unit if encoding.sparse else None, encoding.chunk_bytes // 4, encoding.tile_bytes // 4)
    return Weight(kind.element, scale, encoding.group, kind.rounded_to, *places, encoding.block_scaled, *words)


def product_programs(
    problem: Problem, tiling: Tiling, bias_dtype: torch.dtype | None, aligned_out: bool
) -> list[Program]:
    """The product and, if it is split along K, the kernel that adds the parts."""
    tokens = None if problem.act is None else activations.operand(problem.act, problem.act_group)
    shape, split, target = (tiling.tile_m, tiling.tile_n, tiling.tile_k), tiling.split_k > 1, problem.target
    mma = planner.mma(problem)
    whole = Product(
        machine(problem.target),
        _weight(problem.encoding),
        tokens,
        mma,
        *shape,
        split,
        bias_dtype is not None,
        aligned_out,
        problem.grouped,
    )
    inputs: tuple[Pointer | None, ...] = (Pointer(problem.dtype), None, None)
    if tokens is not None:
        inputs = (Pointer(torch.uint8), Pointer(torch.float32), activations.scale_pointer(tokens))
    inputs += (Pointer(torch.int32), Pointer(torch.uint8), Pointer(torch.float32), Pointer(torch.int32))
    inputs += (Pointer(torch.int32, aligned=False) if problem.grouped else None,)
    outputs = (
        None if bias_dtype is None else Pointer(bias_dtype, aligned=False),
        Pointer(problem.out_dtype, aligned_out),
    )
    sizes = ("i64", "i64", "i32", "i32", "i32", "i32", "i32")  # two strides, M, N, K, record tiles, E
    if not split:
        return [Program("product.product", inputs + outputs + sizes, whole, tiling.warps, tiling.stages, target)]
    part, parts = dataclasses.replace(whole, bias=False, aligned_out=True), Pointer(torch.float32)
    return [
        Program("product.product", (*inputs, None, parts, *sizes), part, tiling.warps, tiling.stages, target),
        Program(
            "product.add_parts", (parts, *outputs, *sizes[1:5]), Summation(whole.machine, whole.bias), 4, 1, target
        ),
    ]


def precompile(problem: Problem, plan: Plan) -> None:
    for bias_dtype in (None, problem.dtype):
        for program in product_programs(problem, Tiling.of(plan.config), bias_dtype, problem.weight.n % 8 == 0):
            program.compile()


def vouch(problem: Problem, plan: Plan, device: torch.device) -> bool:
    return True


def launcher(problem: Problem, plan: Plan) -> Launcher:
    tiling, (m, n, k) = Tiling.of(plan.config), (problem.m, problem.weight.n, problem.weight.k)
    # The rows of no expert start a tile too.
    token_tiles, experts = problem.most_token_tiles(tiling.tile_m) + problem.grouped, problem.spec.experts or 1
    grid = (token_tiles * ceil_div(n, tiling.tile_n), tiling.split_k, 1)
    programs = functools.cache(functools.partial(product_programs, problem, tiling))
    tiles = record_tiles(problem.weight)

    def launch(
        a: Input,
        a_stride: int,
        b_packed: Packed,
        scales: Scales,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        out_stride: int,
        ends: torch.Tensor | None,
    ) -> None:
        aligned = n % 8 == 0 and out_stride % 8 == 0 and out.data_ptr() % 16 == 0
        product, *summation = programs(None if bias is None else bias.dtype, aligned)
        tokens = (a, None, None) if isinstance(a, torch.Tensor) else (a._codes, a._token_scales, a._group_scales)
        inputs = (*tokens, b_packed._words, scales._groups, scales._rows, scales._foldable, ends)
        stride = a_stride * tokens[0].itemsize // 16
        if not summation:
            product(grid, *inputs, bias, out, stride, out_stride, m, n, k, tiles, experts)
            return
        width = round_up(n, 8)  # the weight is padded that far
        parts = out.new_empty((tiling.split_k, m, width), dtype=torch.float32)
        product(grid, *inputs, None, parts, stride, width, m, width, k, tiles, experts)
        summation[0]((m * ceil_div(n, Summation.width), 1, 1), parts, bias, out, out_stride, m, n, tiling.split_k)

    return launch
