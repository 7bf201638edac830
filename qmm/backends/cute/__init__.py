"""CuTe-DSL kernels, launched from a disk cache. Nothing here imports the DSL unless it must compile."""

import functools
import sys

import torch

from qmm.backends import self_check
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute import planner, tilings
from qmm.backends.cute.kernels.variants import BIAS_KINDS, PARTIAL_FEATURES, Variant, WarpTiled
from qmm.backends.cute.runtime import cache, verified
from qmm.errors import UnsupportedError, one_of
from qmm.formats import round_up
from qmm.layouts.groups import record_tiles
from qmm.tensors.torch_compat import current_stream

ARCHES = {
    "sm_80": "sm_80",
    "sm_86": "sm_86",
    "sm_89": "sm_89",
    "sm_90": "sm_90a",
    "sm_120": "sm_120a",
    "sm_121": "sm_121a",
}
_TESTED_ARCH = "sm_90a"
_BIAS_KINDS = {getattr(torch, name): kind for name, kind in BIAS_KINDS.items()}


def unavailable(target: Target) -> str | None:
    if target.arch not in ARCHES:
        return f"it needs a GPU of {one_of(ARCHES)}, got {target.arch}".replace("'", "")
    # Kernels call the CUDA runtime that torch has loaded, and 12.8 is the first with `cudaLibraryLoadData`.
    if torch.version.cuda is not None and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 8):
        return f"it needs a torch built for CUDA 12.8 or later, got one for CUDA {torch.version.cuda}"
    return cache.missing_runtime()


def kernel_of(problem: Problem, plan: Plan) -> tuple[Variant, str]:
    """What the cache knows a kernel by."""
    return tilings.variant(problem, Tiling.of(plan.config)), ARCHES[problem.target.arch]


def plan(problem: Problem, config: Config) -> Plan:
    tiling = planner.rank(problem, config)[0]
    chosen = Plan("cute", tiling.kernel, tiling.config)
    if reason := verified.failures.get(kernel_of(problem, chosen)):
        raise UnsupportedError(reason)
    if (reason := cache.missing_compiler()) and not cache.has_held(*kernel_of(problem, chosen)):
        raise UnsupportedError(f"this kernel is not in {cache.directory()} (see qmm precompile), and {reason}")
    return chosen


def supported(problem: Problem) -> list[Config]:
    return [tiling.tile for tiling in planner.supported(problem)]


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return cache.holds(*kernel_of(problem, plan))


def precompile(problem: Problem, plan: Plan) -> None:
    cache.ensure(*kernel_of(problem, plan))


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    kernel, arch = kernel_of(problem, plan)
    if arch == _TESTED_ARCH or verified.has_passed(kernel, arch, device):
        return True
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return False
    error, allowed = self_check.error(sys.modules[__name__], problem, plan, device), self_check.allowed_error(problem)
    if not error <= allowed:
        reason = verified.failures[kernel, arch] = (
            f"its {plan.kernel} kernel was off by {error:.2g} on a trial input where {allowed:.2g} is allowed; "
            "please report the output of qmm selftest"
        )
        raise UnsupportedError(reason)
    verified.record(kernel, arch, device)
    return True


def launcher(problem: Problem, plan: Plan) -> Launcher:
    (kernel, arch), split_k, weight = kernel_of(problem, plan), Tiling.of(plan.config).split_k, problem.weight
    function, out_size, device = cache.load(kernel, arch), problem.out_dtype.itemsize, problem.target.index
    has_partials, tiles = isinstance(kernel, WarpTiled) and kernel.split, record_tiles(weight)

    @functools.lru_cache(maxsize=512)
    def sizes(m: int) -> tuple[int, ...]:
        return weight.experts or 0, m, weight.n, weight.k, tiles, *planner.work(problem.with_m(m), kernel, split_k)

    def launch(args: GemmArgs) -> None:
        a, scales, bias, out = args.a, args.scales, args.bias, args.out
        assert out is not None
        if isinstance(a, torch.Tensor):
            tokens = (a.data_ptr(), 2 * args.a_stride, 0, 0)
        else:
            tile_scales = 0 if a._group_scales is None else a._group_scales.data_ptr()
            tokens = (a._codes.data_ptr(), args.a_stride, a._token_scales.data_ptr(), tile_scales)
        partials = None
        if has_partials:
            partials = out.new_empty((split_k, args.m, round_up(weight.n, PARTIAL_FEATURES)), dtype=torch.float32)
        function(
            *tokens,
            args.b_packed._words.data_ptr(),
            scales._groups.data_ptr(),
            scales._rows.data_ptr(),
            scales._foldable.data_ptr(),
            0 if bias is None else bias.data_ptr(),
            0 if bias is None else _BIAS_KINDS[bias.dtype],
            out.data_ptr(),
            out_size * args.out_stride,
            0 if partials is None else partials.data_ptr(),
            0 if args.ends is None else args.ends.data_ptr(),
            *sizes(args.m),
            current_stream(device),
        )

    return launch
