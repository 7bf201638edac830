"""What is planned for cards and systems that qmm has never run on."""

import dataclasses
import importlib.util
import sys

import pytest
import triton as triton_package

import qmm
from qmm import backends
from qmm.backends import triton
from qmm.backends.base import Config, Problem, Target
from qmm.backends.cute.planning import planner, warp_model
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec
from tests.support import BF16


def problem(arch, m, format="int4", act=None, n=4096, **card):
    like = {"sm_103": "sm_100", "sm_110": "sm_100"}.get(arch, arch)
    spec = Spec.usual(format, n, 4096, None, BF16, act)
    target = dataclasses.replace(Target.named(like), arch=arch, **card)
    return Problem(spec, m, BF16, BF16, target, *resolve_act(spec, None, None))


@pytest.mark.parametrize(
    ("arch", "processors", "cycles"),
    [
        *(("sm_86", 82, 32), ("sm_89", 128, 32), ("sm_120", 170, 32), ("sm_120", 84, 32)),  # RTX 3090 to 5080
        *(("sm_80", 108, 8), ("sm_86", 72, 16), ("sm_89", 142, 16), ("sm_120", 188, 16), ("sm_121", 48, 16)),
    ],
)
def test_geforce_cards_take_32_cycles_over_a_16_bit_mma(arch, processors, cycles):
    assert warp_model.mma_cycles(problem(arch, 1, processors=processors).target, True) == cycles


def test_the_half_rate_slows_16_bit_products_and_not_block_scaled_ones():
    def estimates(format, act):
        geforce, pro = (problem("sm_120", 16384, format, act, processors=count) for count in (187, 188))
        tiling = planner.rank(pro, Config())[0]
        return planner.microseconds(geforce, tiling) / planner.microseconds(pro, tiling)

    assert estimates("int4", None) > 1.5 and estimates("nvfp4", "nvfp4") < 1.1


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_a_decode_kernel_counts_on_no_more_blocks_than_the_card_holds(arch):
    counts = set()
    for m in (2, 8, 16):
        for tiling in planner.rank(call := problem(arch, m), Config(kernel="mma")):
            kernel = planner.variant(call, tiling)
            assert kernel.ctas_per_sm * (kernel.shared_bytes + 1024) <= call.target.shared_bytes + 1024
            counts.add(kernel.ctas_per_sm)
    assert 2 in counts


@pytest.mark.parametrize(
    ("arch", "release", "kernels"),
    [
        ("sm_103", "3.6.0", ("dot_scaled", "dot_scaled")),
        ("sm_110", "3.7.1", ("dot_scaled", "dot_scaled")),
        ("sm_120", "3.6.0", ("dot_scaled", "dot")),
        ("sm_121", "3.7.1", ("dot", "dot")),
        ("sm_121", "3.8.0", ("dot_scaled", "dot")),
        ("sm_121", "3.10.0+git1a2b", ("dot_scaled", "dot")),
    ],
)
def test_triton_uses_the_block_scaled_mma_wherever_it_compiles_to_one(arch, release, kernels, monkeypatch):
    monkeypatch.setattr(triton_package, "__version__", release)
    plans = [triton.plan(problem(arch, 16, *pair), Config()) for pair in (("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"))]
    assert [(plan.kernel, plan.emulated) for plan in plans] == [(kernel, kernel == "dot") for kernel in kernels]


def test_sm_110_is_told_which_triton_it_needs(monkeypatch):
    monkeypatch.setattr(triton, "interpreting", lambda: False)
    monkeypatch.setattr(triton_package, "__version__", "3.6.0")
    with pytest.raises(qmm.UnsupportedError, match=r"sm_110 needs Triton 3\.7 or later"):
        backends.choose(problem("sm_110", 1), "triton", Config())
    monkeypatch.setattr(triton_package, "__version__", "3.7.1")
    assert backends.choose(problem("sm_110", 1), "auto", Config()).backend == "triton"


def test_windows_is_told_that_it_has_no_triton(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    monkeypatch.setattr(sys, "platform", "win32")
    plan = backends.choose(problem("sm_89", 1), "auto", Config())
    assert plan.backend == "reference" and "no official build for Windows" in plan.passed_over["triton"]
