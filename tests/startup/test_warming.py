"""Planning, compiling and loading ahead of the first call."""

import contextlib
import itertools
import logging
import multiprocessing
import time

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import qmm
from bench import checkpoints
from qmm import backends
from qmm.backends import cute
from qmm.backends.base import Config, Problem, Target
from qmm.backends.candidates import planning_tokens, token_ranges
from qmm.backends.cute.runtime import cache
from qmm.backends.triton import programs
from qmm.cli import main
from qmm.ops import dispatch, operands
from qmm.startup import compiling, kernels
from qmm.startup.checkpoints import loaded_specs
from qmm.tensors.packed import Spec
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    TINY_LLAMA,
    Kind,
    activations,
    assert_within_contract,
    forget_routes,
    needs_compiler,
)

HOPPER = Target.named("sm_90")


@given(st.integers(1, 2**30))
def test_ranges_of_m_are_few_and_narrow(m):
    end = planning_tokens(m)
    assert m <= end == planning_tokens(end) <= 2**30 and end in token_ranges(m)
    assert end - m < max(64, m / 32 if m <= 32768 else m / 4)
    assert len(list(token_ranges(m))) < 250


class Card:
    """Plans as for an H100, with the reference in place of each kernel."""

    def __init__(self, patch):
        self.compiled, self.launched, self.plans = set(), set(), 0
        choose = backends.choose

        def counted(*arguments):
            self.plans += 1
            return choose(*arguments)

        def launcher(problem, plan):
            self.launched.add(cute.kernel_of(problem, plan))
            return lambda args: args.out.zero_()

        patch.setattr(Target, "of", lambda device: HOPPER)
        patch.setattr(cache, "missing_compiler", lambda: None)
        patch.setattr(compiling, "compile_all", lambda work, *_: self.compiled.update(cute.kernel_of(*x) for x in work))
        patch.setattr(cute, "launcher", launcher)
        patch.setattr(backends, "choose", counted)
        patch.setattr(operands, "_converter", lambda *kernel: None)
        forget_routes(patch)


@pytest.fixture
def card(monkeypatch):
    return Card(monkeypatch)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_after_warm_up_no_call_plans_or_meets_a_new_kernel(card, dtype):
    stacks = [Kind("mxfp4").stack(4, n, k) for n, k in ((256, 128), (128, 128))]
    layers = [qmm.nn.Linear(kind.random(640, 128)) for kind in (Kind("int4"), Kind("fp8", act="fp8"))]
    model = torch.nn.ModuleList([*layers, qmm.nn.Experts(*stacks)]).to(dtype)
    qmm.nn.warm_up(model, max_tokens=300)
    plans, warmed = card.plans, set(card.launched)
    assert card.compiled == warmed and len(warmed) > 8
    for m in range(1, 301, 7):
        x = activations(m, 128, dtype=BF16 if dtype == FP32 else dtype)
        for layer in layers:
            layer(x)
        model[2](x, torch.randint(4, (m, 3), device=DEVICE), activations(m, 3))
    assert card.plans == plans and card.launched == warmed


def test_warm_up_checks_its_arguments_and_has_nothing_to_do_on_a_cpu(monkeypatch):
    layer = qmm.nn.Linear(Kind("int4").random(64, 128, device="cpu"))
    monkeypatch.setattr(compiling, "_compile_elsewhere", lambda work, jobs: pytest.fail(f"it compiles {work}"))
    qmm.nn.warm_up(layer)
    qmm.nn.warm_up(torch.nn.ReLU())
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module"):
        qmm.nn.warm_up("a path")
    with pytest.raises(ValueError, match="max_tokens must be an integer from 1"):
        qmm.nn.warm_up(layer, max_tokens=0)
    with pytest.raises(ValueError, match="the meta device"):
        qmm.nn.warm_up(layer.to("meta"))


@pytest.mark.cute
@pytest.mark.parametrize("kind", [Kind("int4"), Kind("fp8", scales=FP32, act="fp8")], ids=str)
def test_warmed_kernels_are_right_and_nothing_more_is_loaded(kind):
    q = kind.random(192, 256)
    layer = qmm.nn.Linear(q).bfloat16()
    qmm.nn.warm_up(layer, max_tokens=40)

    def prepared():
        return cache.load.cache_info().misses, len(programs._compiled), sum(map(len, dispatch._routes.values()))

    loaded = prepared()
    for m in (1, 5, 17, 33, 40):
        assert_within_contract(layer(a := activations(m, 256)), a, q)
    assert prepared() == loaded


def test_a_call_that_compiles_says_so_in_one_line(tmp_path, instant_compiler, monkeypatch, caplog):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    problem = Problem(Spec.usual("int4", 64, 128, None, BF16, None), 1, BF16, BF16, HOPPER)
    for _ in range(2):
        with pytest.raises(OSError, match="cannot load"):
            cache.load.__wrapped__(*cute.kernel_of(problem, backends.choose(problem, "cute", Config())))
    (record,) = caplog.records
    assert record.levelno == logging.WARNING and "\n" not in record.message
    assert "compiling a CuTe mma kernel for int4" in record.message and "warm_up" in record.message


def some_kernels():
    spec = Spec.usual("int4", 64, 128, None, BF16, None)
    return kernels.distinct(kernels.problems(spec, [1, 8], BF16, BF16, HOPPER))


def test_ranks_do_not_repeat_each_others_work(tmp_path, instant_compiler, monkeypatch):
    def compile_here(work, jobs):
        for kernel in work:
            time.sleep(0.1)
            with (tmp_path / "compiled").open("a") as log:
                log.write("kernel\n")
            cute.precompile(*kernel)

    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(compiling, "_compile_elsewhere", compile_here)
    work = some_kernels()
    ranks = [multiprocessing.get_context("fork").Process(target=compiling.compile_all, args=[work]) for _ in range(4)]
    for step, rank in itertools.product(("start", "join"), ranks):
        getattr(rank, step)()
    assert [rank.exitcode for rank in ranks] == [0] * 4
    assert (tmp_path / "compiled").read_text().count("kernel") == len(work) == 2


@needs_compiler
def test_a_daemon_can_compile_and_hears_of_a_compilers_error(tmp_path, monkeypatch):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "cc -lno-such-library")
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    with pytest.raises(OSError, match=r"could not link .*set CC"):
        compiling.compile_all(some_kernels()[:1])


def _refuse_the_largest(problem, plan):
    if problem.m > 1:
        raise qmm.UnsupportedError("it cannot be built")
    time.sleep(0.05)
    (cache.directory() / str(problem.spec.n)).touch()


def test_a_kernel_that_the_compiler_refuses_does_not_stop_the_others(tmp_path, monkeypatch):
    @contextlib.contextmanager
    def forked(command, env, pass_fds):
        (server := multiprocessing.get_context("fork").Process(target=compiling._serve, args=pass_fds)).start()
        yield
        server.join()

    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr("subprocess.Popen", forked)
    monkeypatch.setattr(compiling, "_compile", _refuse_the_largest)
    monkeypatch.setattr(compiling, "_is_compiled", lambda problem, plan: True)
    specs = [Spec.usual("int4", 64 * i, 256, None, BF16, None) for i in range(1, 8)]
    problems = [Problem(spec, 4096 if spec.n == 64 else 1, BF16, BF16, HOPPER) for spec in specs]
    with pytest.raises(qmm.UnsupportedError, match="it cannot be built"):
        compiling._compile_elsewhere([(x, backends.choose(x, "triton", Config())) for x in problems], 1)
    assert len(list(tmp_path.iterdir())) == 6


@pytest.fixture
def model(tmp_path):
    def write(scheme, **changes):
        config = TINY_LLAMA | {"num_hidden_layers": 1, "num_key_value_heads": 1} | changes
        checkpoints.write(tmp_path, config, checkpoints.SCHEMES[scheme])
        return str(tmp_path)

    return write


@pytest.mark.parametrize("scheme", ["gptq", "awq", "ct-fp8", "qmm-nvfp4"])
def test_precompile_covers_what_load_model_needs(scheme, model, card):
    folder = model(scheme)
    assert main(["precompile", folder, "--arch", "sm_90a", "--m", *map(str, token_ranges(100))]) == 0
    precompiled = set(card.compiled)
    qmm.nn.warm_up(qmm.nn.load_model(folder), max_tokens=100)
    assert card.launched and card.launched <= precompiled


@pytest.mark.parametrize("scheme", ["ct-nvfp4", "ct-fp8-blocks"])
def test_precompile_covers_a_loaded_expert_layer(scheme, model, card):
    sizes = {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "hidden_act": "silu"}
    folder = model(scheme, **checkpoints.QWEN3_MOE | sizes)
    assert main(["precompile", folder, "--arch", "sm_90a", "--m", "1", "2"]) == 0
    precompiled = set(card.compiled)
    qmm.nn.warm_up(qmm.nn.load_model(folder), max_tokens=2)
    assert card.launched and card.launched <= precompiled


@pytest.mark.parametrize(
    ("ranks", "shapes"),
    [(1, {(384, 256), (256, 256), (1024, 256), (256, 512)}), (2, {(256, 256), (256, 128), (512, 256)})],
)
def test_precompile_fuses_and_splits_as_vllm_does(ranks, shapes, model, card, monkeypatch):
    specs, problems = [], kernels.problems
    monkeypatch.setattr(kernels, "problems", lambda spec, *rest: specs.append(spec) or problems(spec, *rest))
    assert main(["precompile", model("ct-nvfp4"), "--arch", "sm_90a", "--tp", str(ranks), "--m", "1"]) == 0
    assert {spec.shape for spec in specs} == shapes and {spec.act for spec in specs} == {None}


@pytest.mark.parametrize(
    ("flags", "stacks"), [([], {(2, 128, 256), (2, 256, 64)}), (["--expert-parallel"], {(1, 256, 256), (1, 256, 128)})]
)
def test_precompile_shares_out_experts_as_vllm_does(flags, stacks, model, card, monkeypatch):
    work, sizes = [], {"num_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 128, "hidden_act": "silu"}
    monkeypatch.setattr(compiling, "compile_all", lambda kernels, jobs: work.extend(kernels))
    folder = model("ct-mxfp4", **checkpoints.QWEN3_MOE | sizes)
    assert main(["precompile", folder, "--arch", "sm_90a", "--tp", "2", "--m", "1", *flags]) == 0
    routed = [problem for problem, _ in work if problem.grouped]
    assert {x.spec.shape for x in routed} == stacks and all(x.routing.gathers == x.epilogue.gated for x in routed)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["MODEL", "--expert-parallel"], "--expert-parallel needs --tp"),
        (["MODEL", "--format", "int4"], "--format must not be given with MODEL"),
        (["MODEL", "--tp", "3"], "--tp must divide the features of model.layers.0."),
        (["--format", "int4"], "it needs MODEL, or both --format and --shape"),
        (["--format", "int4", "--shape", "64x64", "--tp", "2"], "--tp is for MODEL"),
    ],
)
def test_precompile_refuses_in_a_sentence(arguments, message, model, capsys):
    folder = model("gptq")
    assert main(["precompile", "--arch", "sm_90a", *(folder if x == "MODEL" else x for x in arguments)]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("names", "n"),
    [
        (("{}.gate_proj", "{}.up_proj"), 128),
        (("{}.w1", "{}.w3"), 128),
        (("{}.up_proj",), 64),
        (("gate_up_projs.{}",), 64),
    ],
)
def test_the_stacks_of_a_checkpoints_experts(names, n):
    spec = Spec.usual("int4", 64, 128, None, BF16, None)
    layers = {f"mlp.experts.{name.format(expert)}": spec for name in names for expert in range(3)}
    assert [[x.shape for x in own] for own in loaded_specs(layers)] == [[(3, n, 128)]]
