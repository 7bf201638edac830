"""The heuristic: which kernel and tiling serve a problem. It knows kernels only by their `KernelSpec`s."""

import dataclasses
import functools
import json
from pathlib import Path
from types import ModuleType
from typing import Any

from qmm.backends import candidates
from qmm.backends.base import Config, Problem
from qmm.backends.candidates import Tiling, TooLarge
from qmm.backends.cute.activations.variant import RowVariant
from qmm.backends.cute.common.variant import RESERVED_SHARED_BYTES, Variant
from qmm.backends.cute.kernels import SPECS
from qmm.backends.cute.planning import hopper_model, pairs, warp_model
from qmm.errors import UnsupportedError, one_of
from qmm.formats import BLOCK, FORMATS, ceil_div
from qmm.tensors.packed import dtype_name

PRICES_FILE = Path(__file__).with_name("prices.json")  # `python -m tools fit` writes it.
PRICES: dict[str, dict[str, float]] = json.loads(PRICES_FILE.read_text())


def kernels(problem: Problem) -> list[str]:
    """The kernels that serve a problem. If none does, the reason is raised."""
    candidates.require_kernel_input(problem)
    pairs.check(problem)
    return [name for name, spec in SPECS.items() if spec.serves(problem)]


@functools.lru_cache(maxsize=256)
def _known(for_any_m: str) -> tuple[dict[Tiling, Variant], dict[Tiling, Tiling | UnsupportedError]]:
    """A weight's variants and what `resolve` said of its tilings. Neither depends on M, so each is found once."""
    return {}, {}


def _has_time_to_quantize(problem: Problem) -> bool:
    """Hopper's memory is too fast to hide the divisions of scales in groups, unless a warp has only a few K tiles."""
    has_groups = problem.unquantized is not None and problem.unquantized[2] is not None
    return problem.target.capability != 90 or problem.by_slot or not has_groups


def variant(problem: Problem, tiling: Tiling) -> Variant:
    if tiling not in (variants := _known(problem.for_any_m)[0]):
        types = (problem.encoding, problem.act or dtype_name(problem.dtype), dtype_name(problem.out_dtype))
        shape = (tiling.tile_m, tiling.tile_n, tiling.tile_k, tiling.warps, tiling.stages, tiling.split_k > 1)
        kind, in_groups = SPECS[tiling.kernel].variant, problem.act_group and FORMATS[str(problem.act)].scale == "float"
        scales_2d = (in_groups or not kind.dequantizes) and problem.spec.group_size == BLOCK
        fusion = (problem.epilogue, None if problem.residual_dtype is None else dtype_name(problem.residual_dtype))
        routing = (problem.routing.gathers, not problem.routing.gathers, problem.by_slot) if problem.routing else ()
        fields: Any = (*types, *shape, problem.grouped, bool(in_groups), bool(scales_2d), *fusion, *routing)
        more: dict[str, Any] = {"unpromoted": pairs.is_unpromoted(problem)}
        more["pairs_gates"] = problem.epilogue.gated and not problem.invariant
        more["widened"], more["reads_codes"] = problem.widened, problem.has_codes and kind.can_read_codes
        if problem.unquantized and tiling.tile_m <= kind.most_quantized_tokens and _has_time_to_quantize(problem):
            more["quantizer"] = RowVariant("quantize", *problem.unquantized, natural=True, widens=True)
        more["sm_shared_bytes"] = problem.target.shared_bytes + RESERVED_SHARED_BYTES
        variants[tiling] = kind(*fields, **more)
    return variants[tiling]


def _stages(problem: Problem, tiling: Tiling) -> int:
    two, three = (variant(problem, dataclasses.replace(tiling, stages=count)) for count in (2, 3))
    if two.partials_over_stages:
        return _stages(problem, dataclasses.replace(tiling, split_k=1))
    room, step = problem.target.shared_bytes, max(1, three.shared_bytes - two.shared_bytes)
    half, whole = (2 + (budget - two.shared_bytes) // step for budget in ((room - RESERVED_SHARED_BYTES) // 2, room))
    return max(2, SPECS[tiling.kernel].stages(tiling, two, half, whole))


def _resolve(problem: Problem, tiling: Tiling) -> Tiling:
    if tiling.kernel not in (names := kernels(problem)):
        where = f"on {problem.target.arch} with act={problem.act or 'none'!r}"
        raise UnsupportedError(f"kernel must be {one_of(names)} {where}, got {tiling.kernel!r}")
    SPECS[tiling.kernel].check(problem, tiling)
    if tiling.stages <= 0:
        tiling = dataclasses.replace(tiling, stages=_stages(problem, tiling))
    candidates.require(tiling, "stages", range(2, 17))
    kernel = variant(problem, tiling)
    candidates.require_shared_memory(tiling, kernel.shared_bytes, problem.target.shared_bytes)
    tile = f"a tile of {tiling.tile_m} tokens by {tiling.tile_n} features on {tiling.warps} warps"
    if (needed := kernel.fewest_registers) > kernel.register_budget:
        raise TooLarge(f"{tile} needs about {needed} registers a thread, and {kernel.register_budget} are available")
    if not 1 <= kernel.warp_strips <= 4:
        raise UnsupportedError(f"{tile} must divide into 16, 32 or 64 features for each warp")
    return tiling


def resolve(problem: Problem, tiling: Tiling) -> Tiling:
    """Fill in the stages, or raise `UnsupportedError`. A tiling that passes compiles, and fits the card."""
    verdicts = _known(problem.for_any_m)[1]
    if (verdict := verdicts.get(tiling)) is None:
        try:
            verdict = verdicts[tiling] = _resolve(problem, tiling)
        except UnsupportedError as refusal:
            verdict = verdicts[tiling] = candidates.bare(refusal)
    if isinstance(verdict, UnsupportedError):
        raise candidates.bare(verdict)
    if experts := problem.weight.experts:  # Ends that go back and forth could give every expert every row.
        tiles = ceil_div(problem.m, tiling.tile_m) * ceil_div(problem.weight.n, tiling.tile_n)
        if max(tiles, problem.weight.n) * experts >= 2**31:
            raise UnsupportedError(f"E times N, and times the tiles of M by N, must be under 2^31, got E={experts}")
    return verdict


def describe(problem: Problem, tiling: Tiling) -> tuple[ModuleType, str, Any, list[str]]:
    """The cost model that rates a tiling, its table of prices, and the tiling's workload and traits."""
    spec, kernel = SPECS[tiling.kernel], variant(problem, tiling)
    model = hopper_model if problem.target.capability == 90 and spec.has_hopper_prices else warp_model
    return model, model.table(problem), model.workload(problem, kernel, tiling.split_k), spec.traits(kernel)


def microseconds(problem: Problem, tiling: Tiling) -> float:
    model, table, work, traits = describe(problem, tiling)
    estimate = float(model.microseconds(work, PRICES[table]))
    for trait in traits:
        estimate *= PRICES[table].get(trait, 1)  # A trait that no timing has had costs nothing yet.
    return estimate


def rank(problem: Problem, config: Config) -> list[Tiling]:
    """The tilings that complete `config`, from the fastest."""
    return _rank(problem.with_m(candidates.planning_tokens(problem.m)), config)


@functools.lru_cache(maxsize=16384)
def _rank(problem: Problem, config: Config) -> list[Tiling]:
    names = kernels(problem)
    if config.kernel in names:
        names = [config.kernel]
    elif problem.target.capability == 90:  # The two models' estimates cannot be compared.
        names = [name for name in names if SPECS[name].has_hopper_prices]
    tilings = (tiling for name in names for tiling in SPECS[name].candidates(problem, config != Config()))
    return candidates.ranked(tilings, config, functools.partial(resolve, problem), lambda x: microseconds(problem, x))


def supported(problem: Problem) -> list[Tiling]:
    everything = (tiling for name in kernels(problem) for tiling in SPECS[name].space)
    return candidates.working(everything, functools.partial(resolve, problem))[0]
