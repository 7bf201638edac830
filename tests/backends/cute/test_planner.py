"""The planner's picks, replayed against the committed timings."""

import gc
import statistics
import weakref

import pytest

import qmm
from bench import cases
from qmm.backends.base import Config
from qmm.backends.cute.common.variant import RESERVED_SHARED_BYTES
from qmm.backends.cute.planning import grid, planner
from qmm.formats import ceil_div
from tests.support import meta_call
from tools import timings

TIMINGS = timings.read()
HELD_OUT = {cell: times for cell, times in TIMINGS.items() if cell.is_held_out}


def regrets(case):
    return [timings.regret(cell, times) for cell, times in HELD_OUT.items() if cell.case == case and not cell.only]


@pytest.mark.parametrize("case", sorted({cell.case for cell in HELD_OUT}))
def test_regret_on_shapes_that_the_fit_never_saw(case):
    assert len(regrets(case)) >= 20
    assert statistics.geometric_mean(regrets(case)) < 1.03
    assert max(regrets(case)) < 1.2


def test_a_wrong_price_shows_as_regret(monkeypatch):
    monkeypatch.setitem(planner.PRICES["hopper"], "tensor", planner.PRICES["hopper"]["tensor"] / 10)
    assert statistics.geometric_mean(regrets("int4")) > 1.03


def test_the_picks_are_among_the_timed_tilings():
    """Or the regret would be that of other picks than users get. If this fails, run `python -m tools tune`."""
    picks = {cell: planner.rank(cell.problem, qmm.Config(kernel=cell.only or None))[0] for cell in TIMINGS}
    assert sum(pick in TIMINGS[cell] for cell, pick in picks.items()) >= 0.98 * len(picks)


@pytest.mark.parametrize(("n", "k", "m"), [(4096, 14336, 1), (5120, 13824, 8), (8192, 28672, 2), (2048, 8192, 4)])
def test_a_down_projection_cannot_pile_up_on_one_sm(n, k, m):
    problem = cases.problem(cases.Cell("int4", n, k, m))
    tiling = planner.rank(problem, Config())[0]
    kernel = planner.variant(problem, tiling)
    launch = grid.of(problem, kernel, tiling.split_k)
    room = kernel.sm_shared_bytes // (launch.shared_bytes + RESERVED_SHARED_BYTES)
    assert (kernel.ctas_per_sm if tiling.kernel == "mma" else room) == ceil_div(launch.grid, problem.target.processors)


@pytest.mark.parametrize(("case", "n", "k"), [("fp8", 4096, 4096), ("int8", 4096, 4096), ("int4", 576, 1536)])
def test_weights_unlike_the_fitted_ones_keep_mma_at_decode(case, n, k):
    assert planner.rank(cases.problem(cases.Cell(case, n, k, 16)), Config())[0].kernel == "mma"


@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_planning_keeps_nothing_of_its_caller_alive(backend, with_compiler):
    """A refusal that was kept with its traceback would hold every frame above it, and so a model's activations."""

    def forward():
        a, *weight = meta_call("int8", 3000, 4224, 1152)
        qmm.explain(a, *weight, arch="sm_90", backend=backend)
        return weakref.ref(a)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()
