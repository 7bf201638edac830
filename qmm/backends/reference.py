"""The oracle as a backend: it unpacks the weight at every call."""

import torch

from qmm import reference
from qmm.backends.base import Config, Input, Launcher, Plan, Problem, Target
from qmm.errors import UnsupportedError
from qmm.layouts.columns import sorted_spec
from qmm.layouts.packing import unpack
from qmm.tensors.packed import Packed, Scales


def unavailable(target: Target) -> str | None:
    return None


def plan(problem: Problem, config: Config) -> Plan:
    if config != Config():
        raise UnsupportedError(f"config must be None, since the reference has no tiles, got {config}")
    return Plan("reference", "torch", emulated=problem.act is not None)


def supported(problem: Problem) -> list[Config]:
    return []


def precompile(problem: Problem, plan: Plan) -> None:
    """There is nothing to compile."""


def vouch(problem: Problem, plan: Plan, device: torch.device) -> bool:
    return True


def launcher(problem: Problem, plan: Plan) -> Launcher:
    key = sorted_spec(problem.spec).key  # `a` arrives gathered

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
        q = unpack(b_packed._replace(_key=key), scales._replace(_key=key, _columns=None))
        out.copy_(reference.matmul(a, q, bias=bias, act="none", out_dtype=out.dtype).view(out.shape))

    return launch
