"""The backends, and the choice between them."""

import contextlib
import dataclasses
import functools
import importlib
import math
import os
import warnings
from typing import cast

import torch

from qmm.backends import numerics, tuned
from qmm.backends.base import Backend, Config, Plan, Problem, Target
from qmm.backends.candidates import planning_tokens
from qmm.errors import UnsupportedError, one_of

NAMES = ("cute", "triton", "reference")  # fastest first
_FOR_FP32 = "dequantize"  # which `auto` tries before the reference, on a GPU
_MOST_SUGGESTIONS = 10

_warned: list[str] = []


@functools.cache
def get(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"qmm.backends.{name}"))


def requested(backend: str | None) -> str:
    """`backend`, else QMM_BACKEND, else "auto"."""
    source = "QMM_BACKEND" if backend is None else "backend"
    value = (os.environ.get(source) or "auto") if backend is None else backend
    name = value.strip().lower() if isinstance(value, str) else value
    if name not in ("auto", *NAMES, _FOR_FP32):
        raise ValueError(f"{source} must be {one_of(('auto', *NAMES))}, got {value!r}")
    return name


def _plan_on(name: str, problem: Problem, config: Config) -> Plan | str:
    """A plan, or the reason that there is none."""
    for act in numerics.alternatives(problem) if name != "reference" else ():
        plan = _plan_as_given(name, numerics.with_act(problem, act), config)
        if isinstance(plan, Plan) and not plan.emulated:
            return dataclasses.replace(plan, act=act)
    return _plan_as_given(name, problem, config)


def _plan_as_given(name: str, problem: Problem, config: Config) -> Plan | str:
    if reason := get(name).unavailable(problem.target):
        return reason
    if config == Config() and (winner := tuned.winner(name, problem)):
        with contextlib.suppress(UnsupportedError):  # With an epilogue it may not fit, or not be in the cache.
            return dataclasses.replace(get(name).plan(problem, winner), tuned=True)
    try:
        return get(name).plan(problem, config)
    except UnsupportedError as refusal:
        return str(refusal)


def choose(problem: Problem, backend: str, config: Config) -> Plan:
    problem, passed_over = problem.with_m(planning_tokens(problem.m)), {}
    is_fp32 = problem.dtype == torch.float32 and problem.act is None and problem.target.is_gpu
    for name in (*NAMES[:-1], *[_FOR_FP32] * is_fp32, NAMES[-1]) if backend == "auto" else (backend,):
        if backend == "auto" and name == "triton" and not problem.target.is_gpu:
            passed_over[name] = f"it needs a GPU to be fast, got {problem.target.arch}"
            continue
        plan = _plan_on(name, problem, config)
        if isinstance(plan, Plan):
            return dataclasses.replace(plan, passed_over=passed_over)
        # A config is forced on the backend that would serve the call; it never selects another.
        misfits = config != Config() and isinstance(_plan_on(name, problem, Config()), Plan)
        if misfits or backend != "auto":
            hint = _suggest(name, problem, config) if misfits else ""
            raise UnsupportedError(f"the {name} backend cannot serve this call: {plan}{hint}")
        passed_over[name] = plan
    raise AssertionError("the reference serves every valid call")


def _suggest(name: str, problem: Problem, wanted: Config) -> str:
    """The tiles that work, or the nearest of them, as the end of a sentence."""
    configs, depths = get(name).supported(problem), dict[tuple[int, int], set[int]]()
    for config in [config for config in configs if config.kernel == wanted.kernel] or configs:
        depths.setdefault((config.tile_m or 0, config.tile_n or 0), set()).add(config.tile_k or 0)

    def distance(tile: tuple[int, int]) -> float:
        sizes = zip(tile, (wanted.tile_m, wanted.tile_n), strict=True)
        return sum(abs(math.log(has / (wants or has))) for has, wants in sizes)

    nearest = sorted(sorted(depths, key=distance)[:_MOST_SUGGESTIONS])
    tiles = ", ".join(f"{m}x{n}x{'/'.join(map(str, sorted(depths[m, n])))}" for m, n in nearest)
    more = ", and others in qmm.supported_configs" * (len(depths) > len(nearest))
    return f"; as tile_m x tile_n x tile_k, these work: {tiles}{more}" if tiles else ""


def warn_of_reference(target: Target, reason: str) -> None:
    """Once in a process, and never on a CPU, where there is nothing faster."""
    if target.arch != "cpu" and not _warned:
        _warned.append(reason)
        warnings.warn(f"qmm runs on its slow reference on {target.arch} ({reason})", RuntimeWarning, stacklevel=6)


def choose_verified(problem: Problem, backend: str, config: Config, device: torch.device) -> tuple[Plan, bool]:
    """A plan, and whether it is final: its kernel has passed any trial that it needs."""
    plan = choose(problem, backend, config)
    if backend == "auto" and plan.backend == "reference":
        warn_of_reference(problem.target, "; ".join(f"not {name}: {why}" for name, why in plan.passed_over.items()))
    while True:
        try:
            return plan, get(plan.backend).verify(numerics.as_planned(problem, plan), plan, device)
        except UnsupportedError as mismatch:
            failed, plan = plan, choose(problem, backend, config)  # This now passes that kernel over, or raises.
            passed = "tuned " * failed.tuned + failed.backend
            warnings.warn(f"qmm uses {plan.backend} instead of {passed}: {mismatch}", RuntimeWarning, stacklevel=5)
