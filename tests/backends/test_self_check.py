"""The trial of a kernel on an architecture that it has never run on, with the reference standing in for the kernel."""

import pytest
import torch

import qmm
from qmm.backends import cute, reference, self_check
from qmm.backends.base import Config, Problem, Target
from qmm.backends.cute.runtime import cache, verified
from qmm.layouts.packing import describe
from qmm.ops import checks, operands
from tests.support import BF16, FP16, KINDS, Kind, activations, assert_within_contract, forget_routes, plan_for
from tests.tilings import SM120_PAIRS


class StandIn:
    """An SM120 card whose CuTe kernel is right, or is off by `factor`."""

    def __init__(self, patch, folder):
        self.factor, self.launches, self.card = 1.0, 0, "A card, driver 1"
        patch.setenv("QMM_CACHE_DIR", str(folder))
        plan_for(patch, Target.named("sm_120"))
        patch.setattr(cache, "missing_compiler", lambda: None)
        patch.setattr(verified, "machine", lambda device: self.card)
        patch.setattr(cute, "launcher", self.launcher)
        patch.setattr("qmm.backends.triton.launcher", reference.launcher)
        self.patch = patch
        self.restart()

    def restart(self):
        forget_routes(self.patch)
        for name in ("failures", "_passed"):
            self.patch.setattr(verified, name, type(getattr(verified, name))())
        self.launches = 0

    def launcher(self, problem, plan):
        def launch(args):
            self.launches += 1
            reference.launcher(problem, plan)(args)
            args.out[-1, -1] *= self.factor

        return launch


@pytest.fixture
def card(monkeypatch, tmp_path):
    return StandIn(monkeypatch, tmp_path)


def product(**options):
    q, a = Kind("nvfp4", act="nvfp4").random(64, 256), activations(3, 256)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(operands, "quantize_activations", lambda a, act, *_: qmm.reference.quantize_activations(a, act))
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


def test_a_pass_needs_no_writable_cache(card, monkeypatch, tmp_path):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path / "missing" / "folder"))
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
