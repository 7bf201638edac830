"""An expert layer on every kernel: sorting, gathering and the weighted sum."""

import dataclasses

import pytest
import torch

import qmm
from qmm.backends import self_check
from qmm.backends.base import Problem, Routing, Target
from qmm.layouts.packing import describe
from qmm.ops.checks import resolve_act
from tests import model
from tests.layer import check_layer, choices
from tests.support import BF16, DEVICE, FP16, FP32, Kind, activations, plan_for, quantize_on_the_reference
from tests.tilings import LAYERS, name, wgmma

SWIGLU = qmm.Epilogue("silu", gated=True)
KERNELS = [pytest.param(*x, marks=[pytest.mark.cute] * (x[2].kernel != "dot")) for x in LAYERS]


def stacks(kind, experts, hidden, inner, gated=True):
    return kind.stack(experts, inner * (1 + gated), hidden), kind.stack(experts, hidden, inner, experts)


@pytest.mark.parametrize(("arch", "kind", "config", "is_sorted"), KERNELS, ids=name)
@pytest.mark.small(first=7)
def test_every_kernel(arch, kind, config, is_sorted, monkeypatch):
    """One expert has two tiles and one none, tokens repeat an expert, and both sizes are ragged."""
    if arch != "sm_90":
        model.install(monkeypatch, arch)
        monkeypatch.setattr(qmm.backends.verified, "has_passed", lambda *kernel: True)
    quantize_on_the_reference(monkeypatch)
    ids, weights = choices((config.tile_m + 1 if is_sorted else 2, 0, 2), 3)
    both, x = stacks(kind, 3, 136, 132), activations(len(ids), 136)
    biases = [activations(*q.shape[:2]) for q in both]
    check_layer(x, ids, weights, both, biases, SWIGLU, config, is_sorted)


@pytest.mark.parametrize(("arch", "kind", "config", "is_sorted"), [KERNELS[i] for i in (0, 2, 3)], ids=name)
@pytest.mark.parametrize(("top_k", "dtype"), [(1, FP16), (7, BF16), (19, FP32)], ids=name)
@pytest.mark.small(every=4)
def test_any_count_of_choices_with_narrow_ids_and_no_gate(arch, kind, config, is_sorted, top_k, dtype):
    ids, weights = choices((2, 300 if is_sorted else 5), top_k, torch.int32)
    both, x = stacks(kind, 2, 35, 16, gated=False), activations(len(ids), 35, dtype=FP16)
    check_layer(x, ids, weights.to(dtype), both, [None] * 2, qmm.Epilogue("relu"), config, is_sorted or top_k > 8)


@pytest.mark.cute
@pytest.mark.parametrize("config", [wgmma(8, 64, 4, 4), wgmma(32, 192, 12, 5), wgmma(64, 256, 8, 3)], ids=name)
@pytest.mark.parametrize("inner", [64, 520])
@pytest.mark.small(every=3)
def test_a_ctas_tiles_cross_from_expert_to_expert(config, inner, monkeypatch):
    """A CTA's tiles are neighbours if K is short, and otherwise a stride apart."""
    plan_for(monkeypatch, dataclasses.replace(Target.named("sm_90"), processors=2))
    ids, weights = choices((1, 0, config.tile_m + 1, 3, 0), 2)
    both, x = stacks(Kind("int4"), 5, 264, inner, gated=False), activations(len(ids), 264)
    check_layer(x, ids, weights, both, [None] * 2, qmm.Epilogue("relu"), config, True)


@pytest.mark.gpu
@pytest.mark.parametrize(("arch", "kind", "config", "is_sorted"), [KERNELS[i] for i in (0, 4)], ids=name)
@pytest.mark.parametrize("experts", [1, 300])
def test_many_slots(arch, kind, config, is_sorted, experts):
    ids, both = torch.randint(-1, experts + 1, (5000, 9), device=DEVICE), stacks(kind, experts, 128, 64)
    inputs = activations(5000, 128), ids, torch.rand(ids.shape, device=DEVICE)
    again, y = check_layer(*inputs, both, [None] * 2, SWIGLU, config, True)
    assert torch.equal(again(), y)


@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize("by_slot", [True, False])
def test_the_first_use_check_sees_a_wrong_row(gathers, by_slot):
    spec, routing = describe(Kind("int4").stack(2, 64, 128)), Routing(gathers, by_slot, 2 * (by_slot and not gathers))
    act, own = resolve_act(spec, None, None), SWIGLU if gathers else qmm.Epilogue()
    problem = Problem(spec, 4, BF16, BF16, Target.of(DEVICE), *act, own, None, routing)
    plan, oracle = qmm.Plan("triton", "dot", LAYERS[0][2]), qmm.backends.get("reference")

    class Reversing:
        def launcher(problem, plan):
            return lambda args: (oracle.launcher(problem, plan)(args), args.out.copy_(args.out.flip(0)))

    assert self_check.error(oracle, problem, plan, DEVICE) < self_check.allowed_error(problem)
    assert self_check.error(Reversing, problem, plan, DEVICE) > 0.5
