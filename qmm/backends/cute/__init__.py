"""CuTe-DSL kernels, launched from a disk cache. Nothing here imports the DSL unless it must compile."""

import functools
import sys

import torch

from qmm.backends import disk, self_check, verified
from qmm.backends.base import Config, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning import pairs, planner
from qmm.backends.cute.runtime import cache, launch
from qmm.errors import UnsupportedError, one_of

ARCHES = {
    "sm_80": "sm_80",
    "sm_86": "sm_86",
    "sm_89": "sm_89",
    "sm_90": "sm_90a",
    "sm_120": "sm_120a",
    "sm_121": "sm_121a",
}


def unavailable(target: Target) -> str | None:
    if target.arch not in ARCHES:
        return f"it needs a GPU of {one_of(ARCHES)}, got {target.arch}".replace("'", "")
    # Kernels call the CUDA runtime that torch has loaded, and 12.8 is the first with `cudaLibraryLoadData`.
    if torch.version.cuda is not None and tuple(map(int, torch.version.cuda.split(".")[:2])) < (12, 8):
        return f"it needs a torch built for CUDA 12.8 or later, got one for CUDA {torch.version.cuda}"
    return cache.missing_runtime()


def kernel_of(problem: Problem, plan: Plan) -> tuple[Variant, str]:
    """What the cache knows a kernel by."""
    return planner.variant(problem, Tiling.of(plan.config)), ARCHES[problem.target.arch]


def _name(problem: Problem, plan: Plan) -> str:
    return cache.path(*kernel_of(problem, plan)).name


def plan(problem: Problem, config: Config) -> Plan:
    tiling = planner.rank(problem, config)[0]
    chosen = Plan("cute", tiling.kernel, tiling.config, gives_up=pairs.given_up(problem))
    verified.refuse_if_failed(_name, problem, chosen)
    if (reason := cache.missing_compiler()) and not cache.has_held(*kernel_of(problem, chosen)):
        raise UnsupportedError(f"this kernel is not in {disk.directory()} (see qmm precompile), and {reason}")
    return chosen


def supported(problem: Problem) -> list[Config]:
    return [tiling.tile for tiling in planner.supported(problem)]


def worth_timing(problem: Problem) -> list[Config]:
    return [tiling.config for tiling in planner.rank(problem, Config())]


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return cache.holds(*kernel_of(problem, plan))


def precompile(problem: Problem, plan: Plan) -> None:
    cache.ensure(*kernel_of(problem, plan))


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    trial = functools.partial(self_check.error, sys.modules[__name__], problem, plan, device)
    return verified.verify(_name, trial, problem, plan, device)


def launcher(problem: Problem, plan: Plan) -> Launcher:
    kernel, arch = kernel_of(problem, plan)
    return launch.bind(cache.load(kernel, arch), problem, kernel, Tiling.of(plan.config).split_k)
