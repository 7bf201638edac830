"""CuTe-DSL kernels for Hopper, launched from a disk cache. Nothing here imports the DSL unless it must compile."""

import torch

from qmm.backends.base import Config, Input, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute import cache, planner
from qmm.backends.cute.kernels.variants import BIAS_KINDS
from qmm.errors import UnsupportedError
from qmm.layouts.groups import record_tiles
from qmm.tensors.packed import Packed, Scales

ARCH = "sm_90a"
_BIAS_KINDS = {getattr(torch, name): kind for name, kind in BIAS_KINDS.items()}


def unavailable(target: Target) -> str | None:
    if target.arch != "sm_90":
        return f"it needs a Hopper GPU (sm_90), got {target.arch}"
    if torch.version.cuda is not None and int(torch.version.cuda.split(".")[0]) < 13:
        return f"it needs a torch built for CUDA 13, got one for CUDA {torch.version.cuda}"
    return cache.missing_runtime()


def plan(problem: Problem, config: Config) -> Plan:
    tiling = planner.rank(problem, config)[0]
    if (reason := cache.missing_compiler()) and not cache.holds(planner.variant(problem, tiling), ARCH):
        raise UnsupportedError(f"this kernel is not in {cache.directory()} (see qmm precompile), and {reason}")
    return Plan("cute", tiling.kernel, tiling.config)


def precompile(problem: Problem, plan: Plan) -> None:
    cache.ensure(planner.variant(problem, Tiling.of(plan.config)), ARCH)


def launcher(problem: Problem, plan: Plan) -> Launcher:
    tiling, weight = Tiling.of(plan.config), problem.weight
    kernel, split_k = planner.variant(problem, tiling), tiling.split_k
    function, current_stream = cache.load(kernel, ARCH), torch._C._cuda_getCurrentRawStream
    work = (split_k, planner.grid(problem, kernel, split_k), planner.prefetch_tiles(problem, kernel, split_k))
    sizes = (problem.m, weight.n, weight.k, record_tiles(weight), *work)
    out_size, device = problem.out_dtype.itemsize, problem.target.index

    def launch(
        a: Input,
        a_stride: int,
        b_packed: Packed,
        scales: Scales,
        bias: torch.Tensor | None,
        out: torch.Tensor,
        out_stride: int,
    ) -> None:
        if isinstance(a, torch.Tensor):
            tokens = (a.data_ptr(), 2 * a_stride, 0, 0)
        else:
            tile_scales = 0 if a._group_scales is None else a._group_scales.data_ptr()
            tokens = (a._codes.data_ptr(), a_stride, a._token_scales.data_ptr(), tile_scales)
        function(
            *tokens,
            b_packed._words.data_ptr(),
            scales._groups.data_ptr(),
            scales._rows.data_ptr(),
            scales._foldable.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else _BIAS_KINDS[bias.dtype],
            out.data_ptr(),
            out_size * out_stride,
            *sizes,
            current_stream(device),
        )

    return launch
