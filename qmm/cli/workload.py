"""Random operands for a weight of some kind and shape, and CUDA graphs of their product."""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch

import qmm
from qmm.backends import self_check
from qmm.backends.base import Config, Problem
from qmm.cli import timing
from qmm.formats import ceil_div
from qmm.layouts.packing import take_experts
from qmm.tensors.routing import row_experts

# Tokens and experts repeat, so the reference has little to compute and every output is still checked. No tile's size
# divides these periods, so a result in the wrong place shows.
_TOKEN_PERIOD, _EXPERT_PERIOD = 127, 3
_CHECKED_AT_ONCE = 1 << 25  # Outputs, each with two fp32 temporaries.


class Workload:
    """It serves every M up to `problem.m`, after `resize`."""

    def __init__(self, problem: Problem, device: torch.device) -> None:
        self.problem, self.generator = problem, torch.Generator(device).manual_seed(0)
        spec, tokens = problem.weight, self_check.values(self.generator, _TOKEN_PERIOD, problem.weight.k)
        tokens, experts = tokens.to(problem.dtype), spec.experts and min(spec.experts, _EXPERT_PERIOD)
        q = self_check.weight(self.generator, dataclasses.replace(spec, experts=experts))
        self.act, batch = problem.act or "none", tokens.expand(*q.shape[:-2], -1, -1)
        self.exact = qmm.reference.matmul(batch, q, act=self.act, out_dtype=torch.float32).flatten(0, -2)
        self.sizes = self.exact.norm(dim=1)
        if spec.n < 64:  # The contract's bound is for longer rows, since a short one can cancel by chance.
            self.sizes[:] = self.sizes.max()
        packed, each = qmm.pack(q), torch.arange(spec.experts or 0, device=device) % _EXPERT_PERIOD
        self.weights = timing.cold_copies(take_experts(*packed, each) if experts else packed)
        self.dense_weights = [] if experts else timing.cold_copies(qmm.dequantize(q, problem.dtype))
        self.a = tokens[torch.arange(problem.m, device=device) % _TOKEN_PERIOD]
        self.out = self.a.new_empty((problem.m, spec.n), dtype=problem.out_dtype)

    def resize(self, m: int, calls: int) -> None:
        """A graph will hold that many calls. With a stack, each has its own routing, so that other experts are read."""
        self.m, self.calls, self.routings = m, calls, list[torch.Tensor]()
        self.places = torch.arange(m, device=self.a.device) % _TOKEN_PERIOD  # Each row's among the exact results.
        if experts := self.problem.spec.experts:
            ids = torch.randint(experts, (calls, m), generator=self.generator, device=self.a.device)
            counts = ids.new_zeros((calls, experts)).scatter_add_(1, ids, torch.ones_like(ids))
            self.routings = list(counts.cumsum(1).int())
            self.places += row_experts(self.routings[-1], m) % _EXPERT_PERIOD * _TOKEN_PERIOD

    def timer(self, backend: str, config: Config) -> tuple[Callable[[], float], float]:
        """A function that times a whole call, and the error of the worst row, which is NaN if any value is."""
        a, out = self.a[: self.m], self.out[: self.m]
        product = functools.partial(qmm.grouped_matmul if self.routings else qmm.matmul, a)
        weights = itertools.islice(itertools.cycle(self.weights), self.calls)
        options: dict[str, Any] = {"act": self.act, "out": out, "backend": backend, "config": config}
        graph = self._graph(
            [functools.partial(product, *b, *self.routings[i : i + 1], **options) for i, b in enumerate(weights)]
        )
        out.fill_(torch.nan)
        graph.replay()
        pieces = zip(*(x.split(ceil_div(_CHECKED_AT_ONCE, out.shape[1])) for x in (out, self.places)), strict=True)
        errors = [((y - self.exact[places]).norm(dim=1) / self.sizes[places]).max() for y, places in pieces]
        return functools.partial(self._microseconds, graph), float(torch.stack(errors).max())

    def dense_time(self) -> float | None:
        """That of torch's product on the unquantized weight, except for a stack."""
        a, weights = self.a[: self.m], itertools.islice(itertools.cycle(self.dense_weights), self.calls)
        out = self.out[: self.m].to(a.dtype)
        calls = [functools.partial(torch.mm, a, w.T, out=out) for w in weights]
        return self._microseconds(self._graph(calls)) if calls else None

    def _graph(self, calls: list[functools.partial[Any]]) -> torch.cuda.CUDAGraph:
        return timing.capture(lambda: [call() for call in calls], calls[0])[0]

    def _microseconds(self, graph: torch.cuda.CUDAGraph) -> float:
        return timing.replay_us(graph, burst_ms=2) / self.calls
