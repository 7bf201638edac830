"""The trial of a kernel on an architecture that it has never run on, with the reference standing in for the kernel."""

import re
from dataclasses import replace

import pytest
import torch
from triton.runtime.errors import OutOfResources, PTXASError

import qmm
from qmm.backends import cute, self_check, triton, verified
from qmm.backends.base import Config, Problem, Target
from qmm.backends.cute.runtime import cache
from qmm.layouts.packing import describe
from qmm.ops import checks, operands
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    KINDS,
    Kind,
    activations,
    assert_within_contract,
    forget_routes,
    plan_for,
    reference_launcher,
)
from tests.tilings import SM120_PAIRS

TRITON_LAUNCHER = triton.launcher


class StandIn:
    """An SM120 card whose CuTe kernel is right, or is off by `factor`. `triton_fault` spoils Triton's."""

    def __init__(self, patch, folder):
        self.factor, self.launches, self.card = 1.0, 0, "A card, driver 1"
        real = Target.of(torch.device(DEVICE))
        patch.setenv("QMM_CACHE_DIR", str(folder))
        plan_for(patch, Target.named("sm_120"))
        patch.setattr(cache, "missing_compiler", lambda: None)
        patch.setattr(verified, "machine", lambda device: self.card)
        patch.setattr(cute, "launcher", self.launcher)
        patch.setattr(triton, "launcher", self.triton_launcher)
        patch.setattr(cute, "converter", lambda conversion, _: triton.converter(conversion, real))
        patch.setattr(triton, "interpreting", lambda: False)
        self.triton_fault = None
        self.patch = patch
        self.restart()

    def restart(self):
        forget_routes(self.patch)
        for name in ("failures", "_passed"):
            self.patch.setattr(verified, name, type(getattr(verified, name))())
        self.launches = self.triton_launches = 0

    def launcher(self, problem, plan):
        def launch(args):
            self.launches += 1
            reference_launcher(problem, plan)(args)
            args.out[-1, -1] *= self.factor

        return launch

    def triton_launcher(self, problem, plan):
        def launch(args):
            self.triton_launches += 1
            if isinstance(self.triton_fault, Exception):
                raise self.triton_fault
            reference_launcher(problem, plan)(args)
            args.out[-1, -1] *= self.triton_fault or 1

        return launch


@pytest.fixture
def card(monkeypatch, tmp_path):
    return StandIn(monkeypatch, tmp_path)


def product(**options):
    q, a = Kind("nvfp4", act="nvfp4").random(64, 256), activations(5, 256)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "_converter", lambda *kernel: None)
        assert_within_contract(qmm.matmul(a, *qmm.pack(q), **options), a, q)
    return qmm.explain(a, *qmm.pack(q))


def test_a_pass_is_kept_for_that_card_and_driver(card):
    assert product().backend == product().backend == "cute" and card.launches == 3
    card.restart()
    product()
    assert card.launches == 1
    card.restart()
    card.card = "A card, driver 2"
    product()
    assert card.launches == 2


def test_triton_is_tried_once_too_except_on_hopper(card, monkeypatch):
    product(backend="triton")
    assert card.triton_launches == 2
    card.restart()
    product(backend="triton")
    assert card.triton_launches == 1
    plan_for(monkeypatch, Target.named("sm_90"))
    product(backend="triton")
    assert card.triton_launches == 2


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (torch.nan, "its dot_scaled kernel was off by nan"),
        (PTXASError("no such\ninstruction"), r"Triton cannot build .* for sm_120 \(PTXAS error: no such instruction"),
        (OutOfResources(2, 1, "shared memory"), "Triton cannot build .*out of resource: shared memory"),
        (RuntimeError("PassManager::run failed"), "Triton cannot build .*PassManager"),
    ],
)
def test_the_fallback_is_not_trusted_either(card, fault, reason):
    card.factor, card.triton_fault = torch.nan, fault
    with pytest.warns(RuntimeWarning) as caught:
        plan = product()
    assert "uses triton instead of cute" in str(caught[0].message)
    assert re.match(f"qmm uses reference instead of triton: {reason}", str(caught[-1].message))
    assert plan.backend == "reference" and re.match(reason, plan.passed_over["triton"])
    with pytest.raises(qmm.UnsupportedError, match=f"triton backend cannot serve this call: {reason}"):
        product(backend="triton")


def test_another_fault_in_a_trial_is_not_hidden(card):
    card.triton_fault = RuntimeError("an illegal memory access")
    with pytest.raises(RuntimeError, match="an illegal memory access"):
        product(backend="triton")


@pytest.mark.parametrize("epilogue", [qmm.Epilogue(), qmm.Epilogue("silu", gated=True)], ids=["plain", "gated"])
def test_a_trial_of_triton_needs_only_what_precompile_builds(card, epilogue, monkeypatch):
    spec, tried = describe(KINDS[0].random(256, 1024)), []
    problem = Problem(spec, 40, FP16, FP16, Target.named("sm_100"), epilogue=epilogue)
    plan = triton.plan(problem, Config())
    monkeypatch.setattr("qmm.backends.triton.programs.Program.__call__", lambda program, *_: tried.append(program))
    monkeypatch.setattr(triton, "launcher", TRITON_LAUNCHER)
    self_check.error(triton, problem, plan, torch.device("cpu"))
    built = list(triton._usual_programs(problem, plan))
    assert len(tried) == 2 and all(replace(program, target=problem.target) in built for program in tried)


def test_a_pass_needs_no_writable_cache(card, monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path / "file" / "folder"))
    product()
    product(out_dtype=BF16, backend="cute")
    assert card.launches == 3


@pytest.mark.parametrize("factor", [-3.0, torch.nan])
def test_on_a_mismatch_auto_warns_once_and_cute_raises(card, factor):
    card.factor = factor
    with pytest.warns(RuntimeWarning, match="uses triton instead of cute: its blockscaled kernel was off by") as caught:
        product()
        plan = product()
    assert len(caught) == card.launches == 1
    assert plan.backend == "triton" and "qmm selftest" in plan.passed_over["cute"]
    card.restart()
    for _ in range(2):
        with pytest.raises(qmm.UnsupportedError, match="cute backend cannot serve this call: its blockscaled kernel"):
            product(backend="cute")


@pytest.mark.gpu
def test_a_trial_waits_until_capture_is_over(card, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
    product()
    assert card.launches == 1
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    product()
    assert card.launches == 3


@pytest.mark.parametrize("kind", KINDS + SM120_PAIRS, ids=str)
def test_a_trial_uses_the_same_kernel_and_leaves_the_random_state_alone(card, kind, monkeypatch):
    spec = describe(kind.random(70, 1000))
    problem = Problem(spec, 40, FP16, FP16, Target.named("sm_120"), *checks.resolve_act(spec, None, None))
    plan, state, tried = cute.plan(problem, Config()), torch.get_rng_state(), []
    monkeypatch.setattr(cute, "launcher", lambda *small: tried.append(cute.kernel_of(*small)) or card.launcher(*small))
    assert self_check.error(cute, problem, plan, torch.device("cpu")) <= self_check.allowed_error(problem)
    assert tried == [cute.kernel_of(problem, plan)] and torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("act_scale", [None, "scalar", "experts"])
def test_a_trial_quantizes_where_the_real_product_does(card, act_scale, monkeypatch):
    spec = replace(describe(SM120_PAIRS[0].stack(8, 70, 256)), act_scale=act_scale)
    problem = Problem(spec, 2, BF16, BF16, Target.named("sm_120"), *checks.resolve_act(spec, None, None))
    plan, tried = cute.plan(problem, Config(kernel="mma", tile_m=2)), []
    monkeypatch.setattr(operands, "_converter", lambda *kernel: None)
    monkeypatch.setattr(cute, "launcher", lambda *small: tried.append(cute.kernel_of(*small)) or card.launcher(*small))
    assert self_check.error(cute, problem, plan, torch.device("cpu")) <= self_check.allowed_error(problem)
    assert tried == [cute.kernel_of(problem, plan)] and plan.quantizes == (act_scale != "experts")
