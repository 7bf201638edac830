"""CuTe-DSL kernels, launched from a disk cache. Nothing here imports the DSL unless it must compile."""

import dataclasses
import functools
import sys

import torch

from qmm.backends import conversions, disk, self_check, verified
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.conversions import Conversion, Converter, Packer
from qmm.backends.cute.activations.variant import RowVariant
from qmm.backends.cute.common.variant import Variant
from qmm.backends.cute.planning import emulation, pairs, planner, tail
from qmm.backends.cute.runtime import cache, launch
from qmm.errors import UnsupportedError, one_of
from qmm.tensors.packed import dtype_name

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
    arch = ARCHES[problem.target.arch]
    return planner.variant(problem.emulation() if plan.emulated else problem, Tiling.of(plan.config)), arch


def _launches(problem: Problem, plan: Plan) -> list[tuple[Plan, range]]:
    """A plan for each of the product's launches, with its features."""
    if plan._tail is None:
        return [(plan, range(problem.weight.n))]
    start, config = plan._tail
    return [(plan, range(start)), (dataclasses.replace(plan, config=config), range(start, problem.weight.n))]


def _row_kernel(conversion: Conversion, target: Target) -> tuple[RowVariant, str]:
    dtype, *layout = conversion
    source = ("widen", None) if dtype is None else ("quantize", dtype_name(dtype))
    return RowVariant(*source, *layout), ARCHES[target.arch]


def _kernels(problem: Problem, plan: Plan) -> list[tuple[Variant | RowVariant, str]]:
    ahead = [_row_kernel(conversion, problem.target)] if (conversion := conversions.of(problem, plan)) else []
    return [*ahead, *(kernel_of(problem, own) for own, _ in _launches(problem, plan))]


def _name(problem: Problem, plan: Plan) -> str:
    return " ".join(cache.path(*kernel).name for kernel in _kernels(problem, plan))


def _cut(problem: Problem, pick: Tiling) -> tail.Cut | None:
    return tail.cut(problem.emulation() if emulation.applies(problem, pick.kernel) else problem)


def plan(problem: Problem, config: Config) -> Plan:
    tiling = emulation.rank(problem, config)[0]
    emulated = emulation.applies(problem, tiling.kernel)
    chosen = Plan("cute", tiling.kernel, tiling.config, emulated, gives_up=() if emulated else pairs.given_up(problem))
    if config == Config() and (cut := _cut(problem, tiling)):
        two = {"kernel": cut.tiling.kernel, "config": cut.tiling.config, "_tail": (cut.start, cut.tail.config)}
        chosen = dataclasses.replace(chosen, **two)  # type: ignore[arg-type]
    kernel, products = kernel_of(problem, chosen)[0], (kernel_of(problem, x) for x, _ in _launches(problem, chosen))
    chosen = dataclasses.replace(chosen, quantizes=kernel.quantizer is not None, _reads_codes=kernel.reads_codes)
    verified.refuse_if_failed(_name, problem, chosen)
    if (reason := cache.missing_compiler()) and not all(cache.has_held(*product) for product in products):
        raise UnsupportedError(f"this kernel is not in {disk.directory()} (see qmm precompile), and {reason}")
    return chosen


def supported(problem: Problem) -> list[Config]:
    return [tiling.tile for tiling in emulation.supported(problem)]


def worth_timing(problem: Problem) -> list[Config]:
    tilings = emulation.rank(problem, Config())
    return [Config()] * bool(_cut(problem, tilings[0])) + [tiling.config for tiling in tilings]


def is_compiled(problem: Problem, plan: Plan) -> bool:
    return all(cache.holds(*kernel) for kernel in _kernels(problem, plan))


def precompile(problem: Problem, plan: Plan) -> None:
    for kernel in _kernels(problem, plan):
        cache.ensure(*kernel)


def verify(problem: Problem, plan: Plan, device: torch.device) -> bool:
    def trial() -> float:
        if (conversion := conversions.of(problem, plan)) and device.type == "cuda":
            self_check.check_converter(converter(conversion, problem.target), conversion, device)
        return self_check.error(sys.modules[__name__], problem, plan, device)

    return verified.verify(_name, trial, problem, plan, device)


def _bind(problem: Problem, plan: Plan, features: range) -> Launcher:
    kernel, arch = kernel_of(problem, plan)
    return launch.bind(cache.load(kernel, arch), problem, kernel, Tiling.of(plan.config).split_k, features)


def launcher(problem: Problem, plan: Plan) -> Launcher:
    launchers = [_bind(problem, *own) for own in _launches(problem, plan)]

    def in_turn(args: GemmArgs) -> None:
        for each in launchers:
            each(args)

    return in_turn if plan._tail else launchers[0]


def converter(conversion: Conversion, target: Target) -> Converter:
    kernel, arch = _row_kernel(conversion, target)
    return launch.bind_rows(cache.load(kernel, arch), kernel, target)


def packer(format: str, group: int | None, natural: bool, scale_dtype: torch.dtype | None, target: Target) -> Packer:
    """The kernel of `Activations.from_codes`. `scale_dtype` is None for scales of one byte, and for none."""
    kernel = RowVariant("pack", None if scale_dtype is None else dtype_name(scale_dtype), format, group, natural, False)
    return functools.partial(launch.pack, cache.load(kernel, ARCHES[target.arch]), kernel, target)
