"""Making every call on some packed weights as quick as a repeated one."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from qmm import backends
from qmm.backends.base import Problem, Target
from qmm.backends.candidates import token_ranges
from qmm.ops import dispatch
from qmm.startup.kernels import Kernel, distinct, problems
from qmm.tensors.packed import Packed, Scales


class Use(NamedTuple):
    """How a layer calls `matmul` or `grouped_matmul`."""

    b_packed: Packed
    scales: Scales
    bias: torch.Tensor | None
    dtype: torch.dtype
    out_dtype: torch.dtype
    most_rows: int

    @property
    def kind(self) -> tuple[object, ...]:
        """Uses of one kind run the same kernels."""
        bias_dtype = None if self.bias is None else self.bias.dtype
        return self.b_packed._key, self.b_packed.device, bias_dtype, self.dtype, self.out_dtype, self.most_rows

    def problems(self) -> list[Problem]:
        target = Target.of(self.b_packed.device)
        return problems(self.b_packed._spec, token_ranges(self.most_rows), self.dtype, self.out_dtype, target)


def warm(uses: Iterable[Use]) -> list[Kernel]:
    """Compile and load each kernel that the uses can need, and keep the route of each range of M."""
    from qmm.startup.compiling import compile_all  # which imports too much for `import qmm`

    work = [(use, use.problems()) for use in {use.kind: use for use in uses}.values()]
    needs = [distinct(ranges) for _, ranges in work]
    kernels = distinct(problem for needed in needs for problem, _ in needed)
    compile_all(kernels)
    backend = backends.requested(None)
    for (use, ranges), needed in zip(work, needs, strict=True):
        device = use.b_packed.device
        for problem in ranges:
            dispatch.route(problem, backend, "", device)
        for problem, _ in needed:  # whose plan is another now, if its kernel failed the check at first use
            route = dispatch.route(problem, backend, "", device)
            if route.plan.config is not None:
                dispatch.launch_once(problem, route, use.b_packed, use.scales, use.bias)
    return kernels
