"""The backends, and the choice between them."""

import dataclasses
import importlib
import os
from typing import cast

from qmm.backends.base import Backend, Config, Plan, Problem
from qmm.errors import UnsupportedError, one_of

NAMES = ("cute", "triton", "reference")  # fastest first


def get(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"qmm.backends.{name}"))


def requested(backend: str | None) -> str:
    """`backend`, else QMM_BACKEND, else "auto"."""
    source, value = (
        ("backend", backend) if backend is not None else ("QMM_BACKEND", os.environ.get("QMM_BACKEND") or "auto")
    )
    name = value.strip().lower() if isinstance(value, str) else value
    if name != "auto" and name not in NAMES:
        raise ValueError(f"{source} must be {one_of(('auto', *NAMES))}, got {value!r}")
    return name


def _plan_on(name: str, problem: Problem, config: Config) -> Plan | str:
    """A plan, or the reason that there is none."""
    try:
        return get(name).unavailable(problem.target) or get(name).plan(problem, config)
    except UnsupportedError as refusal:
        return str(refusal)


def choose(problem: Problem, backend: str, config: Config) -> Plan:
    passed_over = {}
    for name in NAMES if backend == "auto" else (backend,):
        if backend == "auto" and name == "triton" and not problem.target.is_gpu:
            passed_over[name] = f"it needs a GPU to be fast, got {problem.target.arch}"
            continue
        plan = _plan_on(name, problem, config)
        if isinstance(plan, Plan):
            return dataclasses.replace(plan, passed_over=passed_over)
        # A config is forced on the backend that would serve the call; it never selects another.
        if backend != "auto" or (config != Config() and isinstance(_plan_on(name, problem, Config()), Plan)):
            raise UnsupportedError(f"the {name} backend cannot serve this call: {plan}")
        passed_over[name] = plan
    raise AssertionError("the reference serves every valid call")
