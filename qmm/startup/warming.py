"""Making every call on some packed weights as quick as a repeated one."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from qmm import backends
from qmm.backends.base import Problem, Target
from qmm.backends.candidates import token_ranges
from qmm.epilogue import PLAIN, Epilogue
from qmm.ops import dispatch
from qmm.ops.layer import Projection
from qmm.startup.kernels import Kernel, distinct, layer_problems, problems
from qmm.tensors.packed import Packed, Scales


class Use(NamedTuple):
    """How a layer calls `matmul` or `grouped_matmul`."""

    b_packed: Packed
    scales: Scales
    bias: torch.Tensor | None
    dtype: torch.dtype
    out_dtype: torch.dtype
    most_rows: int
    epilogue: Epilogue = PLAIN

    @property
    def kind(self) -> tuple[object, ...]:
        """Uses of one kind run the same kernels."""
        bias_dtype = None if self.bias is None else self.bias.dtype
        return self.b_packed._key, self.b_packed.device, bias_dtype, *self[3:]

    def problems(self) -> list[Problem]:
        target = Target.of(self.b_packed.device)
        return problems(
            self.b_packed._spec, token_ranges(self.most_rows), self.dtype, self.out_dtype, target, self.epilogue
        )

    def weight_of(self, problem: Problem) -> Projection:
        return Projection(*self[:3])


class LayerUse(NamedTuple):
    """How a layer calls `expert_layer`."""

    first: Projection
    second: Projection
    epilogue: Epilogue
    dtype: torch.dtype
    top_k: int | None  # None for any
    most_tokens: int

    @property
    def kind(self) -> tuple[object, ...]:
        return *(Use(*each, self.dtype, self.dtype, 0).kind for each in (self.first, self.second)), *self[2:]

    def problems(self) -> list[Problem]:
        specs, target = (self.first.b_packed._spec, self.second.b_packed._spec), Target.of(self.first.b_packed.device)
        return layer_problems(*specs, self.epilogue, self.top_k, self.dtype, target, self.most_tokens)

    def weight_of(self, problem: Problem) -> Projection:
        return self.first if problem.routing and problem.routing.gathers else self.second


def warm(uses: Iterable[Use | LayerUse]) -> list[Kernel]:
    """Compile and load each kernel that the uses can need, and keep the route of each range of M."""
    from qmm.startup.compiling import compile_all  # which imports too much for `import qmm`

    work = [(use, use.problems()) for use in {use.kind: use for use in uses}.values()]
    needs = [distinct(ranges) for _, ranges in work]
    kernels = distinct(problem for needed in needs for problem, _ in needed)
    compile_all(kernels)
    backend = backends.requested(None)
    for (use, ranges), needed in zip(work, needs, strict=True):
        device = use.weight_of(ranges[0]).b_packed.device
        for problem in ranges:
            dispatch.route(problem, backend, "", device)
        for problem, _ in needed:  # whose plan is another now, if its kernel failed the check at first use
            route = dispatch.route(problem, backend, "", device)
            if route.plan.config is not None:
                dispatch.launch_once(problem, route, *use.weight_of(problem))
    return kernels
