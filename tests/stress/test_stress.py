"""The stress command's own parts: it keeps to its kernels, and it sees the faults that it is for."""

import contextlib
import dataclasses
import sys

import pytest
import torch

import qmm
from qmm import backends
from qmm.backends import cute, reference, triton
from qmm.layouts.packing import describe
from tests.stress import cases, jobs
from tests.stress.check import check
from tests.stress.kernels import KERNELS
from tests.support import Kind


@pytest.mark.parametrize("small", [False, True])
def test_every_case_plans_its_kernels_one_variant(small, with_compiler):
    for index, kernel in enumerate(KERNELS):
        spec = describe(kernel.kind.random(8, 400, device="cpu"))
        variants = kernel.compiled_as() if kernel.backend == "cute" else None
        for case in (cases.draw(0, number, small) for number in cases.numbers(index, 9)[::4]):
            sizes, m = {"n": case.weight.n, "k": case.weight.k, "experts": case.weight.experts}, max(case.m, 1)
            problems = kernel.problems(dataclasses.replace(spec, **sizes), m)
            plans = [backends.choose(problem, kernel.backend, case.config) for problem in problems]
            if kernel.backend == "cute":
                assert [x for both in zip(problems, plans, strict=True) for x in cute._kernels(*both)] == variants
            else:
                assert {plan.config for plan in plans} == {case.config}


def _beside(x):
    return x.as_strided((1,), (1,), x.storage_offset() + x.shape[1])


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda a, out, call: None, None),
        (lambda a, out, call: out[-1].mul_(1.02), "worst relative error"),
        (lambda a, out, call: _beside(out).fill_(torch.nan), "written outside out"),
        (lambda a, out, call: out[0, :1].add_(_beside(a)), "poison reached the result"),
        (lambda a, out, call: _beside(a).zero_(), "around it, was written"),
        (lambda a, out, call: out.view(torch.int16)[0, 0].add_(call), "a repeat gave other bits"),
    ],
)
def test_a_faulty_kernel_is_caught(spoil, message, monkeypatch):
    calls = iter(range(2))

    def launcher(problem, plan):
        def launch(args):
            reference.launcher(problem, plan)(args)
            spoil(args.a, args.out, next(calls))

        return launch

    monkeypatch.setattr(triton, "launcher", launcher)
    shapes = {"weight": cases.Weight(None, 72, 128, 0), "m": 5, "a_layout": "padded", "out_layout": "padded"}
    case = dataclasses.replace(cases.draw(0, 0), kernel=dataclasses.replace(KERNELS[0], kind=Kind("int4")), **shapes)
    if message is None:
        check(case)
    else:
        with pytest.raises(AssertionError, match=message):
            check(case)


@pytest.mark.parametrize(
    ("on_sums", "on_weights", "message"), [(1, 1, None), (1.02, 1, "error allowed"), (1.02, 1.02, "a weight moved")]
)
@pytest.mark.cute
@pytest.mark.small
def test_a_fast_kernel_may_round_its_weights_and_no_more(on_sums, on_weights, message, monkeypatch, pytestconfig):
    """In one row of this case the products cancel, so that rounding the weights moves it by over a sixteenth."""
    if pytestconfig.getoption("--fill-cache"):  # The reference stands in for the kernel, and rounds no weight.
        on_sums, on_weights, message = 1, 1, None
    kernel = next(x for x in KERNELS if x.use == "fast" and x.kind.offsets)
    weight, matmul = cases.Weight(None, 200, 71, 1804516860), qmm.matmul
    case = cases.Case(kernel, kernel.config, weight, 584, None, "own", "own", None, None, 769382127)
    monkeypatch.setattr(
        qmm, "matmul", lambda a, *x, **y: matmul(a, *x, **y) * (on_sums if a.shape[0] == 584 else on_weights)
    )
    monkeypatch.setattr("tests.stress.check._choose_card", lambda *_: None)  # It is a Hopper, or else simulated.
    with pytest.raises(AssertionError, match=message) if message else contextlib.nullcontext():
        check(case)


_STAND_IN = """
import sys, time
for number in sys.argv[3:]:
    print(f"started {number}: a case", flush=True)
    if number == "1":
        sys.exit("an illegal address")
    if number == "3":
        print("========= Error: Race reported")
    time.sleep(60 * (number == "4"))
    print("failed 2: wrong" if number == "2" else f"passed {number}", flush=True)
"""


def test_a_crash_a_wrong_result_a_report_and_a_hang_each_name_their_case(tmp_path, monkeypatch):
    monkeypatch.setattr(jobs, "WORKER", [sys.executable, "-S", "-c", _STAND_IN])
    outcome = jobs.run("random", 0, [0, 1, 1 + len(KERNELS), 2, 3, 4, 5], tmp_path / "worker", 2)
    assert (outcome.passed, outcome.not_run) == (1, 2)
    assert [number for number, _ in outcome.faults] == [1, 2, 3, 4]
    for (_, what), words in zip(outcome.faults, ["an illegal address", "wrong", "Race", "out of time"], strict=True):
        assert words in what
