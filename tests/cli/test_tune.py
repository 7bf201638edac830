"""`qmm tune` and its records. Without a GPU, the reference stands in for each kernel, and a formula for its time."""

import dataclasses
import math
import re
import types

import pytest
import torch

import qmm
from qmm import backends
from qmm.backends import cute, disk, numerics, triton, tuned, verified
from qmm.backends.base import Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute.planning import tail
from qmm.backends.cute.runtime import cache
from qmm.cli import main, options, timing
from qmm.ops import operands
from qmm.startup import compiling, kernels
from qmm.tensors.packed import Spec
from tests.support import (
    BF16,
    FP16,
    FP32,
    HAS_GPU,
    activations,
    assert_within_contract,
    forget_routes,
    meta_call,
    reference_launcher,
)

WEIGHT = ["--format", "int4", "--shape", "128x256"]


class Card:
    """Its fastest tiles are 256 features wide, which the planners never pick for so narrow a weight."""

    def __init__(self, patch, folder):
        self.patch, self.name, self.target = patch, "A card", Target.named("sm_90")
        self.launched, self.compiled, self.fault = [], [], lambda config, args: None
        self.time = lambda config, m: (600 if config.tile_n == 256 else 900) + m + config.split_k + config.stages / 8
        patch.setenv("QMM_CACHE_DIR", str(folder))
        patch.setattr(Target, "of", lambda device: self.target)
        patch.setattr(tuned, "card", lambda target: self.name if target == self.target else None)
        patch.setattr(verified, "machine", lambda device: self.name)
        patch.setattr(options, "current_gpu", lambda: torch.device("cpu"))
        patch.setattr(cache, "missing_compiler", lambda: None)
        patch.setattr(compiling, "compile_all", lambda kernels, jobs: self.compiled.extend(kernels))
        patch.setattr(timing, "COLD_BYTES", 1)
        patch.setattr(timing, "capture", self.capture)
        patch.setattr(timing, "replay_us", lambda graph, burst_ms: graph.time)
        for backend in (cute, triton):
            patch.setattr(backend, "launcher", self.launcher)
        self.restart()

    def restart(self):
        forget_routes(self.patch)
        self.patch.setattr(tuned, "_known", {})
        self.patch.setattr(verified, "failures", {})
        self.launched.clear()

    def launcher(self, problem, plan):
        def launch(args):
            self.launched.append((plan.config, args.m))
            reference_launcher(problem, plan)(args)
            self.fault(plan.config, args)

        return launch

    def capture(self, work, warm_up):
        before = len(self.launched)
        work()
        time = sum(self.time(*launch) for launch in self.launched[before:]) or 1800
        return types.SimpleNamespace(replay=work, time=time), None


@pytest.fixture
def card(monkeypatch, tmp_path):
    return Card(monkeypatch, tmp_path)


def tune(*flags):
    return main(["tune", *WEIGHT, *map(str, flags)])


def explain(m, n=128, dtype=BF16, **options):
    a, *packed = meta_call("int4", m, n, 256)
    return qmm.explain(a.to(dtype), *packed, **options)


@pytest.mark.parametrize("backend", ["cute", "triton"])
def test_the_planner_uses_the_fastest_candidate_and_says_so(card, backend, capsys, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", backend)
    before = explain(30)
    assert tune("--m", 30) == 0
    fastest = min(card.launched, key=lambda launch: card.time(*launch))[0]
    assert {(x.tile_m, x.tile_n, x.stages) for x, _ in card.launched} == {
        (plan.config.tile_m, plan.config.tile_n, plan.config.stages) for _, plan in card.compiled
    }
    report = capsys.readouterr().out
    times = (card.time(before.config, 32), card.time(fastest, 32))
    assert "A card; sm_90, 132 SMs" in report and "Tuning changed 1 of 1 plans" in report
    assert re.search(rf"int4 128x256 +32 +{backend} .* {times[0]:.1f} +{times[1]:.1f} +1800.0 +2.8", report)

    card.restart()
    plan = explain(25)
    assert not before.tuned and plan.tuned and plan.config == fastest != before.config and "(tuned)" in str(plan)
    a, q = activations(25, 256).cpu(), qmm.quantize(torch.randn(128, 256, dtype=BF16), "int4")
    assert_within_contract(qmm.matmul(a, *qmm.pack(q)), a, q)
    assert card.launched == [(fastest, 25)]


@pytest.mark.parametrize("wins", [False, True])
def test_a_pick_with_a_tail_is_timed_as_it_runs(card, wins, capsys):
    tiling, launcher = Tiling.of(explain(32).config), card.launcher
    card.patch.setattr(tail, "cut", lambda problem: tail.Cut(tiling, 64, tiling))
    card.time = lambda config, m: 900 if isinstance(config, qmm.Config) else 800 if wins else 1000
    card.patch.setattr(
        cute, "launcher", lambda own, x: launcher(own, dataclasses.replace(x, config=x._tail or x.config))
    )
    assert tune("--m", 32) == 0 and ("two launches" in capsys.readouterr().out) == wins
    card.restart()
    assert explain(32).tuned and bool(explain(32)._tail) == wins


def test_what_a_record_covers(card):
    assert tune("--m", 32) == 0
    residual = torch.empty(32, 64, dtype=FP32, device="meta")
    fused = explain(32, epilogue=qmm.Epilogue("silu", gated=True), residual=residual, out_dtype=FP32)
    assert fused.tuned and fused.config == explain(32).config
    q = qmm.quantize(torch.randn(128, 256, dtype=BF16), "int4", global_scale=2.0, act="none")
    assert qmm.explain(torch.ones(32, 256, dtype=BF16), *qmm.pack(q)).tuned
    others = [explain(33), explain(24), explain(32, n=192), explain(32, dtype=FP16), explain(32, backend="triton")]
    others += [explain(32, arch="sm_120"), explain(32, config=qmm.Config(tile_n=64))]
    assert [plan.tuned for plan in others] == [False] * len(others)
    card.target = dataclasses.replace(card.target, index=1)
    assert explain(32).tuned


@pytest.mark.parametrize("change", ["card", "source", "cut", "altered", "binary", "another's", "folder"])
def test_a_stale_or_damaged_record_is_ignored(card, change, caplog, monkeypatch):
    untuned = explain(2)
    assert tune("--m", 2) == 0 and explain(2).tuned
    (file,) = tuned.folder().iterdir()
    content = file.read_bytes()
    if change == "card":
        card.name = "Another card"
    elif change == "source":
        monkeypatch.setattr(disk, "revision", lambda backend: "another")
    elif change == "folder":
        file.unlink()
        file.mkdir()
    elif change == "another's":
        assert tune("--m", 2, "--dtype", "fp16") == 0
        next(other for other in tuned.folder().iterdir() if other != file).replace(file)
    else:
        file.write_bytes({"cut": content[:40], "altered": content.replace(b"256", b"128"), "binary": b"\xff"}[change])
    card.restart()
    assert explain(2) == explain(1) == untuned
    assert caplog.text.count(f"ignoring {file}") == (change not in ("card", "source"))


def test_a_process_keeps_its_plans_while_another_tunes(card):
    untuned, known = explain(2), dict(tuned._known)
    assert tune("--m", 2) == 0
    tuned._known.update(known)
    assert explain(2) == untuned
    card.restart()
    assert explain(2).tuned


def test_a_winner_that_is_not_in_the_cache_leaves_the_planners_pick(card, monkeypatch):
    untuned = explain(2)
    assert tune("--m", 2) == 0
    monkeypatch.setattr(cache, "missing_compiler", lambda: "there is no DSL")
    monkeypatch.setattr(cache, "has_held", lambda variant, arch: variant.tile_n < 256)
    assert explain(2) == untuned


def test_a_winner_that_fails_its_trial_leaves_the_planners_pick(card, monkeypatch):
    card.target = Target.named("sm_120")
    untuned = explain(32)
    with monkeypatch.context() as patch:
        patch.setattr(verified, "has_passed", lambda *kernel: True)
        assert tune("--m", 32) == 0 and explain(32).config.tile_n == 256
    card.restart()
    card.fault = lambda config, args: config.tile_n == 256 and args.out.neg_()
    a, q = activations(32, 256).cpu(), qmm.quantize(torch.randn(128, 256, dtype=BF16), "int4")
    with pytest.warns(RuntimeWarning, match="uses cute instead of tuned cute"):
        y = qmm.matmul(a, *qmm.pack(q))
    assert_within_contract(y, a, q)
    assert card.launched[-1] == (untuned.config, 32)


def test_the_planners_pick_stays_unless_another_is_clearly_faster(card):
    untuned = explain(2)
    card.time = lambda config, m: 1000 if config == untuned.config else 995
    assert tune("--m", 2) == 0 and explain(2) == dataclasses.replace(untuned, tuned=True)


def test_a_far_slower_candidate_is_skipped_only_until_m_has_grown_by_half(card):
    card.time = lambda config, m: 1000 if config.tile_n < 256 else 2000 if m < 16 else 900
    assert tune("--m", 8, 16) == 0 and [explain(m).config.tile_n == 256 for m in (8, 16)] == [False, True]
    card.restart()
    card.time = lambda config, m: 1000 if config.tile_n < 256 else 2000
    assert tune("--m", 24, 32) == 0 and {m for config, m in card.launched if config.tile_n == 256} == {24}


@pytest.mark.parametrize("spoil", [lambda out: out[-1, -1:].mul_(-9), lambda out: out[0, :1].fill_(torch.nan)])
def test_a_wrong_candidate_is_reported_and_never_wins(card, spoil, capsys):
    card.fault = lambda config, args: config.tile_n == 256 and spoil(args.out)
    assert tune("--m", 2) == 1
    assert re.search(r"FAILED int4 128x256, Config\(.*tile_n=256.*\): off by .* at M=2", capsys.readouterr().out)
    assert explain(2).tuned and explain(2).config.tile_n < 256


def test_a_candidate_that_writes_nothing_does_not_pass_on_anothers_result(card, capsys, monkeypatch):
    launcher = card.launcher
    monkeypatch.setattr(cute, "launcher", lambda *kernel: launcher(*kernel) if kernel[1].config.tile_n < 256 else id)
    assert tune("--m", 2) == 1 and "off by nan" in capsys.readouterr().out


def test_a_crash_names_its_config(card, capsys):
    def fault(config, args):
        if config.tile_n == 256:
            raise RuntimeError("an illegal instruction")

    card.fault = fault
    assert tune("--m", 2) == 1
    assert re.search(r"FAILED .*an illegal instruction while running Config\(.*tile_n=256", capsys.readouterr().out)


def test_an_interrupted_run_goes_on_where_it_stopped(card, capsys):
    def interrupt(config, args):
        if args.m == 8:
            raise KeyboardInterrupt

    card.fault = interrupt
    assert tune("--max-m", 8) == 130 and "a rerun does the rest" in capsys.readouterr().err
    card.restart()
    card.fault = lambda config, args: None
    assert explain(2).tuned and not explain(8).tuned
    for flags, timed in (((), {8}), ((), set()), (("--again",), {2, 4, 8})):
        assert tune("--max-m", 8, *flags) == 0 and "changed 3 of 3 plans" in capsys.readouterr().out
        assert {m for _, m in card.launched} == timed
        card.restart()


@pytest.mark.parametrize(
    ("format", "act", "flags", "experts"), [("nvfp4", None, [], 7), ("fp8", "fp8", ["--sparse", "--act", "fp8"], None)]
)
def test_other_kinds_of_weight(card, format, act, flags, experts, monkeypatch):
    monkeypatch.setattr(operands, "_converter", lambda *kernel: None)
    flags = [*flags, "--experts", str(experts)] if experts else flags
    assert main(["tune", "--format", format, "--shape", "40x200", "--m", "8", *flags]) == 0
    w = torch.randn(experts or 1, 40, 200, dtype=BF16)
    q, ends = qmm.quantize(w.squeeze(0), format, sparse=bool(act), act=act), torch.ones(7).int() if experts else None
    assert qmm.explain(torch.ones(8, 200, dtype=BF16), *qmm.pack(q), ends=ends).tuned


@pytest.mark.parametrize(("m", "act"), [(2, "none"), (256, "fp8")])
def test_the_pair_that_fast_precision_takes_is_the_one_that_is_tuned(card, m, act, monkeypatch):
    monkeypatch.setenv("QMM_PRECISION", "fast")
    monkeypatch.setattr(numerics, "_QUANTIZER_LAUNCH", -math.inf)
    monkeypatch.setattr(operands, "_converter", lambda *kernel: None)
    assert main(["tune", "--format", "nvfp4", "--act", "nvfp4", "--shape", "128x256", "--m", str(m)]) == 0
    packed = qmm.pack(qmm.quantize(torch.randn(128, 256, dtype=BF16), "nvfp4", act="nvfp4"))
    plan = qmm.explain(torch.ones(m, 256, dtype=BF16), *packed)
    assert plan.tuned and plan.act == act and plan.config.tile_n == 256


def test_an_expert_layer_uses_its_stacks_records_once_it_sorts(card):
    assert tune("--m", 2, 8, "--experts", 16) == 0
    spec = Spec.usual("int4", 128, 256, None, BF16, None, experts=16)
    problems = kernels.layer_problems(spec, spec, qmm.Epilogue("silu", gated=True), 2, BF16, card.target, 4)
    found = {(x.by_slot, backends.choose(x, "auto", qmm.Config()).tuned) for x in problems}
    assert found == {(True, False), (False, True)}


def test_a_checkpoint_is_tuned_for_its_own_weights(card, tmp_path):
    q = qmm.quantize(torch.randn(64, 256, dtype=BF16), "nvfp4")
    qmm.save(tmp_path / "model.safetensors", {"layer.weight": q})
    assert main(["tune", str(tmp_path / "model.safetensors"), "--m", "1"]) == 0
    assert qmm.explain(torch.ones(1, 256, dtype=BF16), *qmm.pack(q)).tuned


@pytest.mark.parametrize(
    ("flags", "environment", "message"),
    [
        (["--arch", "sm_120a"], {}, "--arch must be this GPU's, sm_90, got 'sm_120a'"),
        (["--arch", "sm_90a", "--sms", 114], {}, "--sms must be this GPU's, 132, got 114"),
        (["--m", 1, "--max-m", 8], {}, "must not both be given"),
        (["--m", 1], {"QMM_BACKEND": "reference"}, "there is no kernel"),
        (["--m", 1], {"QMM_CACHE_DIR": f"{__file__}/under-a-file"}, "set QMM_CACHE_DIR to a writable folder"),
    ],
)
def test_bad_input_is_refused_before_any_work(card, flags, environment, message, capsys, monkeypatch):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert tune(*flags) == 2 and message in capsys.readouterr().err and not card.compiled


@pytest.mark.skipif(HAS_GPU, reason="is about a machine without a GPU")
def test_it_needs_a_gpu(capsys):
    assert tune() == 2 and "needs a GPU" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [None, 8])
def test_a_real_run_on_triton(experts, capsys, monkeypatch, tmp_path):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("QMM_BACKEND", "triton")
    monkeypatch.setattr(tuned, "_known", {})
    forget_routes(monkeypatch)
    assert tune("--m", 2, *["--experts", experts] * bool(experts)) == 0
    assert torch.cuda.get_device_name() in capsys.readouterr().out
    a, q = activations(2, 256), qmm.quantize(activations(experts or 1, 128, 256).squeeze(0), "int4")
    ends = a.new_full((experts,), 2, dtype=torch.int32) if experts else None
    assert qmm.explain(a, *qmm.pack(q), ends=ends).tuned
    y = qmm.grouped_matmul(a, *qmm.pack(q), ends) if experts else qmm.matmul(a, *qmm.pack(q))
    assert_within_contract(y, a, q[0] if experts else q)
