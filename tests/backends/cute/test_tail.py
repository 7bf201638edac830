"""A second launch for the features that a product's whole waves leave."""

from dataclasses import replace

import pytest
import torch

import qmm
from bench import cases
from qmm import backends
from qmm.backends import cute
from qmm.backends.candidates import token_ranges
from qmm.backends.cute.runtime import cache
from qmm.formats import BLOCK
from qmm.startup import kernels
from tests.support import BF16, FP16, FP32, Kind, activations, force_tail, guarded_matmul
from tests.tilings import direct, name, wgmma

SMALL, SWIGLU = wgmma(32, 128, 8, 3), qmm.Epilogue("silu", gated=True)
GATE_UP = cases.problem(cases.Cell("int4", 28672, 4096, 352))


@pytest.mark.cute
@pytest.mark.small(first=4)
@pytest.mark.parametrize(
    ("kind", "config", "dtype", "epilogue", "added"),
    [
        (Kind("int4", 64, zeros=True, global_scale="rows"), SMALL, FP16, SWIGLU, FP32),
        (Kind("fp8", BLOCK, FP32, act="fp8"), direct(128, 96, 8, 3), BF16, None, BF16),
        (Kind("mxfp4", global_scale="rows", act="fp8"), SMALL, BF16, None, None),
        (Kind("int8", "channel", FP32, zeros=True), wgmma(80, 128, 8, 5), BF16, SWIGLU, BF16),
        (Kind("int4", sparse=True), SMALL, BF16, None, FP16),
        (Kind("nvfp4", global_scale="rows", act="nvfp4"), wgmma(16, 64, 4, 3, 2), BF16, SWIGLU, None),
        (Kind("int4", 64, group_index="even"), SMALL, BF16, None, None),
    ],
    ids=name,
)
def test_two_launches_give_the_bits_of_one(kind, config, dtype, epilogue, added, monkeypatch):
    """`added` is the dtype of the bias and the residual."""
    packed, a = qmm.pack(kind.random(336, 300)), activations(5, 300, dtype=dtype)
    options = {"backend": "cute", "config": config, "epilogue": epilogue}
    if added:
        options["bias"] = activations(336, dtype=added)
        options["residual"] = activations(5, 168 if epilogue else 336, dtype=added)
    whole = qmm.matmul(a, *packed, **options)
    force_tail(monkeypatch, 256)
    assert "from feature 256" in str(qmm.explain(a, *packed, **options))
    cut = qmm.matmul(a, *packed, **options) if epilogue else guarded_matmul(a, packed, dtype, **options)
    assert torch.equal(cut, whole)


@pytest.fixture
def plan(with_compiler):
    return lambda problem, **config: backends.choose(problem, "cute", qmm.Config(**config))


def test_only_the_planners_own_choice_has_a_tail(plan):
    assert plan(GATE_UP)._tail and cute.worth_timing(GATE_UP)[0] == qmm.Config()
    assert not plan(GATE_UP, kernel="wgmma")._tail and not plan(GATE_UP.with_m(16))._tail


def test_an_invariant_tail_does_not_split_k(plan):
    def splits(problem):
        plans = [plan(problem.with_m(m)) for m in token_ranges(2048)]
        return {own._tail[1].split_k for own in plans if own._tail}

    assert max(splits(GATE_UP)) > 1 and splits(replace(GATE_UP, invariant=True)) == {1}


def test_the_kernels_of_tails_are_compiled_ahead(plan):
    problems = [GATE_UP.with_m(m) for m in token_ranges(2048)]
    ahead = {kernel for planned in kernels.distinct(problems) for kernel in cute._kernels(*planned)}
    assert ahead == {kernel for problem in problems for kernel in cute._kernels(problem, plan(problem))}
    assert ahead > {cute.kernel_of(problem, plan(problem)) for problem in problems}


def test_a_tail_that_is_not_in_the_cache_is_refused(plan, monkeypatch):
    first = cute.kernel_of(GATE_UP, plan(GATE_UP))
    monkeypatch.setattr(cache, "missing_compiler", lambda: "there is no compiler")
    monkeypatch.setattr(cache, "has_held", lambda *kernel: kernel == first)
    with pytest.raises(qmm.UnsupportedError, match="see qmm precompile"):
        plan(GATE_UP)
