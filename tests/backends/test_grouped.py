"""Products with a stack of experts: ragged rows, and batches."""

import dataclasses
import math

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend

import qmm
from qmm import backends
from qmm.backends import dequantize, self_check
from qmm.backends.base import Problem, Target
from qmm.formats import FORMATS
from qmm.ops import library
from qmm.ops.checks import resolve_act
from qmm.tensors.packed import Spec
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    HAS_GPU,
    KINDS,
    PAIRS,
    Kind,
    Routing,
    activations,
    assert_grouped_within_contract,
    assert_within_contract,
    check_grouped,
    constant_weight,
    guarded_grouped_matmul,
    kinds,
    meta_call,
    meta_ends,
    never_waiting,
    ones,
    quantize_on_the_reference,
    routings,
    seeds,
    stacked,
)
from tests.tilings import MAIN_LOOPS, name

INT4 = Kind("int4")
RAGGED = Routing((3, 0, 6), tail=2)
PORTABLE = ["reference", "triton"]
every_kernel = pytest.mark.parametrize(("backend", "config"), MAIN_LOOPS, ids=name)
every_backend = pytest.mark.parametrize(("backend", "config"), [("reference", None), *MAIN_LOOPS], ids=name)
# `--fill-cache` computes on the reference, which refuses bad ends, and leaves out tests that are marked for a GPU.
_REAL_KERNELS = [MAIN_LOOPS[0], *(pytest.param(*x.values, marks=[*x.marks, pytest.mark.gpu]) for x in MAIN_LOOPS[1:])]
every_real_kernel = pytest.mark.parametrize(("backend", "config"), _REAL_KERNELS, ids=name)


def as_ends(*values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


@every_backend
@settings(max_examples=40 if HAS_GPU else 8)
@given(routing=routings(32), n=st.sampled_from([1, 64, 100]), k=st.integers(1, 200), seed=seeds)
@example(routing=Routing((0, 0, 0)), n=64, k=16, seed=0)
@example(routing=Routing((0, 0), tail=33), n=64, k=16, seed=0)
@example(routing=Routing((0, 65, 0)), n=64, k=16, seed=0)
@example(routing=Routing((33, 1, 1), tail=1), n=64, k=16, seed=0)  # the most tiles that 36 rows can take
def test_any_routing(backend, config, routing, n, k, seed):
    check_grouped(INT4, routing, n, k, seed, backend=backend, config=config)


@every_kernel
@pytest.mark.parametrize("experts", [256, 600])
def test_hundreds_of_experts(backend, config, experts):
    counts = [2 * (expert in (0, 255, 256, 599)) for expert in range(experts)]
    q, routing = qmm.quantize(activations(experts, 8, 128), "int4", method="absmax"), Routing(tuple(counts), tail=1)
    a = activations(routing.m, 128)
    y = guarded_grouped_matmul(a, qmm.pack(q), routing.ends, BF16, backend=backend, config=config)
    assert_grouped_within_contract(y, a, q, routing)


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_every_decoder(backend, kind):
    check_grouped(kind, Routing((2, 0, 3)), 64, 200, dtype=(BF16, FP16)[KINDS.index(kind) % 2], backend=backend)


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize(("format", "act"), PAIRS)
def test_listed_pairs(backend, format, act, monkeypatch):
    quantize_on_the_reference(monkeypatch)
    check_grouped(Kind(format, global_scale="rows"), RAGGED, 64, 130, act=act, backend=backend)


@settings(max_examples=40 if HAS_GPU else 4)
@given(kind=st.sampled_from(list(FORMATS)).flatmap(kinds), routing=routings(4, 3), k=st.integers(1, 300), seed=seeds)
def test_any_description(kind, routing, k, seed):
    check_grouped(kind, routing, 70, k, seed, backend="triton")


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("kind", [Kind("fp8", (128, 128), act="fp8"), Kind("nvfp4", act="nvfp4")], ids=str)
def test_rows_may_come_quantized(backend, kind):
    routing = Routing((127, 0, 3), tail=1)  # one expert's rows cross a tile of scales
    q, a = kind.stack(3, 64, 130), activations(routing.m, 130)
    given = qmm.quantize_activations(a, kind.act, group_size=128 if kind.act == "fp8" else None)
    y = qmm.grouped_matmul(given, *qmm.pack(q), routing.ends, backend=backend)
    assert_grouped_within_contract(y, a, q, routing)
    assert_grouped_within_contract(qmm.reference.grouped_matmul(given, q, routing.ends), a, q, routing)


def calibrated_stack(group_index=None):
    """Its act scales clip so differently that a row under another expert's is far off."""
    q = Kind("int4", 64, group_index=group_index).stack(3, 64, 130)
    return q._replace(act="int8", act_scale=torch.tensor([0.001, 0.1, 0.02], device=DEVICE))


@pytest.mark.parametrize("backend", PORTABLE)
@pytest.mark.parametrize("group_index", [None, "even", "uneven"])
def test_each_expert_has_its_own_act_scale_and_column_order(backend, group_index):
    q, a = calibrated_stack(group_index), activations(RAGGED.m, 130)
    assert_grouped_within_contract(qmm.grouped_matmul(a, *qmm.pack(q), RAGGED.ends, backend=backend), a, q, RAGGED)
    assert_grouped_within_contract(qmm.reference.grouped_matmul(a, q, RAGGED.ends), a, q, RAGGED)


@every_real_kernel
@settings(max_examples=30 if HAS_GPU else 4)
@given(values=st.lists(st.sampled_from([-(2**31), -5, 0, 7, 33, 40, 41, 290, 2**31 - 1]), min_size=4, max_size=4))
@example(values=[40, 0, 40, 0])
def test_bad_ends_touch_nothing_outside(backend, config, values):
    around = torch.full((640, 128), math.nan, dtype=BF16, device=DEVICE)
    a, packed = around[300:340].fill_(1), qmm.pack(stacked([constant_weight("int4", 128, n=64)] * 4))
    y = guarded_grouped_matmul(a, packed, as_ends(*values), BF16, backend=backend, config=config)
    first = min(max(values[0], 0), 40)
    assert ((y[:first] == 128) | (y[:first] == 0)).all()  # a later range may overlap it, but reads no NaN either


@every_real_kernel
def test_ends_are_clamped_to_the_rows(backend, config):
    q, a = INT4.stack(3, 64, 128), activations(9, 128)
    y = guarded_grouped_matmul(a, qmm.pack(q), as_ends(-4, 2, 1000), BF16, backend=backend, config=config)
    assert_grouped_within_contract(y, a, q, Routing((0, 2, 7)))


@pytest.mark.parametrize(
    ("values", "culprit"), [((3, 2, 5), r"\[1\] = 2"), ((-1, 2, 5), r"\[0\] = -1"), ((1, 2, 6), r"\[2\] = 6")]
)
def test_the_reference_refuses_bad_ends(values, culprit):
    q, a, message = INT4.stack(3, 8, 32), ones(5, 32), rf"ends must not decrease or leave 0\.\.5, got ends{culprit}"
    with pytest.raises(ValueError, match=message):
        qmm.reference.grouped_matmul(a, q, as_ends(*values))
    with pytest.raises(ValueError, match=message):
        qmm.grouped_matmul(a, *qmm.pack(q), as_ends(*values), backend="reference")


@every_backend
def test_strided_arguments_and_an_out_that_is_a(backend, config):
    q, a, bias = INT4.stack(3, 64, 64), activations(RAGGED.m, 65)[:, 1:], activations(64, 3).T
    ends, before = RAGGED.ends.repeat_interleave(2)[1::2], a.clone()
    assert qmm.grouped_matmul(a, *qmm.pack(q), ends, bias=bias, out=a, backend=backend, config=config) is a
    assert_grouped_within_contract(a, before, q, RAGGED, bias=bias)


@every_backend
@pytest.mark.parametrize("m", [0, 1, 33])
def test_a_batch(backend, config, m):
    q, a, bias = INT4.stack(3, 64, 100), activations(m, 3, 100).transpose(0, 1), activations(3, 64)
    y = qmm.matmul(a, *qmm.pack(q), bias=bias, backend=backend, config=config)
    assert_grouped_within_contract(y.flatten(0, 1), a.flatten(0, 1), q, Routing((m,) * 3), bias=bias)
    assert_within_contract(y, a, q, bias=bias)


@pytest.mark.parametrize("backend", PORTABLE)
def test_a_quantized_batch(backend):
    q, a = calibrated_stack("even"), activations(3, 2, 130)
    y = qmm.matmul(a, *qmm.pack(q), backend=backend)
    assert_grouped_within_contract(y.flatten(0, 1), a.flatten(0, 1), q, Routing((2, 2, 2)))
    assert_within_contract(y, a, q)
    given = qmm.quantize_activations(a, "int8", global_scale=q.act_scale[:, None].expand(3, 2))
    assert torch.equal(qmm.matmul(given, *qmm.pack(q), backend=backend), y)


@settings(max_examples=20)
@given(routing=routings(4), dtype=st.sampled_from([BF16, FP16, FP32]), at_a_time=st.sampled_from([1, 1 << 27]))
def test_gradients_are_those_of_each_experts_layer(routing, dtype, at_a_time):
    q = Kind("int4", 32, zeros=True, global_scale="scalar", group_index="even").stack(len(routing.counts), 20, 96)
    a, bias = activations(routing.m, 96, dtype=dtype), activations(*q.shape[:2], dtype=FP32)
    grad, packed = activations(routing.m, 20, dtype=dtype), qmm.pack(q)
    grad[routing.m - routing.tail :] = packed[1]._rows[torch.tensor(routing.counts) == 0] = math.nan
    y = qmm.grouped_matmul(a.requires_grad_(), *packed, routing.ends, bias=bias.requires_grad_(), backend="reference")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(dequantize, "PIECE_BYTES", at_a_time)
        y.backward(grad)
    for expert, rows in enumerate(routing.ranges):
        expected = grad[rows].double() @ qmm.dequantize(q[expert], torch.float64)
        assert (a.grad[rows] - expected).norm() <= torch.finfo(dtype).eps * 4 * expected.norm()
        torch.testing.assert_close(bias.grad[expert], grad[rows].float().sum(0))
    assert a.grad.dtype == dtype and (a.grad[routing.m - routing.tail :] == 0).all()


def test_the_gradient_has_a_gradient():
    packed, a = qmm.pack(INT4.stack(3, 20, 32)), activations(RAGGED.m, 32, dtype=FP32).requires_grad_()
    grad, probe = activations(RAGGED.m, 20, dtype=FP32).requires_grad_(), activations(RAGGED.m, 32, dtype=FP32)
    (first,) = torch.autograd.grad(qmm.grouped_matmul(a, *packed, RAGGED.ends), a, grad, create_graph=True)
    assert torch.equal(torch.autograd.grad(first, grad, probe)[0], qmm.grouped_matmul(probe, *packed, RAGGED.ends))


def test_gradients_of_a_batch():
    q, grad = INT4.stack(3, 20, 32), activations(3, 2, 20, dtype=FP32)
    a, bias = activations(3, 2, 32, dtype=FP32).requires_grad_(), activations(3, 20, dtype=FP32).requires_grad_()
    qmm.matmul(a, *qmm.pack(q), bias=bias).backward(grad)
    torch.testing.assert_close((a.grad, bias.grad), (grad @ qmm.dequantize(q), grad.sum(1)))


def test_opcheck():
    weight, ends = library.weight_arguments(*qmm.pack(INT4.stack(3, 20, 32))), RAGGED.ends
    a, bias = activations(RAGGED.m, 32).requires_grad_(), activations(3, 20).requires_grad_()
    for operator, arguments in (
        (torch.ops.qmm.matmul, (a, bias, ends, *weight, None, BF16, "reference", "")),
        (torch.ops.qmm.input_gradient, (activations(RAGGED.m, 20), ends, *weight, None)),
        (torch.ops.qmm.dequantize, (FP32, *weight)),
    ):
        checks = ("test_schema", "test_autograd_registration", "test_faketensor")
        assert set(torch.library.opcheck(operator.default, arguments, test_utils=checks).values()) == {"SUCCESS"}


def test_one_graph_for_every_m_and_routing():
    packed, bias = qmm.pack(INT4.stack(3, 20, 32)), activations(3, 20).requires_grad_()

    def layer(x, ends):
        options = {"bias": bias, "backend": "reference"}
        a = qmm.quantize_activations(x, "fp8")
        return qmm.grouped_matmul(x, *packed, ends, **options) + qmm.grouped_matmul(a, *packed, ends, **options)

    torch.compiler.reset()
    counter = CompileCounterWithBackend("inductor" if HAS_GPU else "aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for routing in (RAGGED, Routing((1, 1, 1)), Routing((0, 2, 0)), Routing((200, 0, 99), 1)):
        x = activations(routing.m, 32).requires_grad_()
        ours, eager = compiled(x, routing.ends), layer(x, routing.ends)
        assert torch.equal(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (ours, eager)))
    assert counter.frame_count == 1


def test_triton_plans_for_the_rows_that_an_expert_gets():
    def plan(m, experts, **options):
        call = meta_call("int4", m, 256, 8192, experts=experts)
        return qmm.explain(*call, ends=meta_ends(experts), arch="sm_90", backend="triton", **options).config

    assert [plan(1024, experts).tile_m for experts in (256, 24, 1)] == [16, 64, 128]
    assert plan(8, 2).split_k == 1
    with pytest.raises(qmm.UnsupportedError, match="split_k must be 1 for the dot kernel with a stack of experts"):
        plan(8, 2, config=qmm.Config(split_k=2))
    for config in qmm.supported_configs("int4", experts=8, arch="sm_90", backend="triton")[::7]:
        assert config._given().items() <= plan(8, 8, config=config)._given().items()


@pytest.mark.parametrize(("format", "act", "sparse"), [("int4", None, False), ("nvfp4", "nvfp4", True)])
def test_a_trial_passes_a_right_kernel_and_fails_one_that_leaves_the_tail(format, act, sparse, monkeypatch):
    spec, backend = Spec.usual(format, 512, 512, None, BF16, act, sparse, 128), backends.get("triton")
    problem = Problem(spec, 8, BF16, BF16, Target.of(DEVICE), *resolve_act(spec, act, None))
    plan = backend.plan(problem, qmm.Config(tile_n=128, stages=2))
    assert self_check.error(backend, problem, plan, DEVICE) <= self_check.allowed_error(problem)

    def careless(problem, plan):
        def launch(args):
            backends.get("reference").launcher(problem, plan)(args)
            args.out[-1, 0] = 2.0**-20

        return launch

    monkeypatch.setattr(backend, "launcher", careless)
    assert self_check.error(backend, problem, plan, DEVICE) > 1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, None), TypeError, "ends must be a torch.Tensor, got None"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, e.long()), TypeError, "ends must have dtype torch.int32"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, e[:2]), ValueError, r"ends must have shape \[3\], got \[2\]"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, e.to("meta")), ValueError, "ends must be on .* got meta"),
        (lambda p, e: qmm.grouped_matmul(ones(3, 5, 32), *p, e), ValueError, r"a must have shape \[M, 32\]"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 31), *p, e), ValueError, r"\[3, 8, 32\], got \[5, 31\]"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, e, bias=ones(8)), ValueError, r"bias must .* \[3, 8\]"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *p, e, out=ones(5, 3)), ValueError, r"out must .* \[5, 8\]"),
        (lambda p, e: qmm.grouped_matmul(ones(5, 32), *qmm.pack(INT4.random(8, 32)), e), ValueError, "be a stack"),
        (lambda p, e: qmm.matmul(ones(5, 32), *p), ValueError, r"\[3, M, 32\].* grouped_matmul takes ragged rows"),
        (lambda p, e: qmm.matmul(ones(2, 5, 32), *p), ValueError, r"\[3, M, 32\].* got \[2, 5, 32\]"),
        (lambda p, e: qmm.reference.matmul(ones(5, 32), qmm.unpack(*p)), ValueError, r"\[3, M, 32\]"),
        (lambda p, e: qmm.explain(ones(5, 32), *p, ends=[1, 2, 5]), TypeError, "ends must be a torch.Tensor, got list"),
        (lambda p, e: qmm.pack(INT4.stack(2, 8, 32), out=p), ValueError, "got experts 2 and 3"),
        (lambda p, e: qmm.supported_configs("int4", experts=0), ValueError, "experts must be a positive integer"),
    ],
)
def test_bad_arguments(call, error, message):
    packed, ends = qmm.pack(INT4.stack(3, 8, 32)), as_ends(1, 2, 5)
    qmm.grouped_matmul(ones(5, 32), *packed, ends, backend="reference")
    with pytest.raises(error, match=message) as raised:
        call(packed, ends)
    assert "\n" not in str(raised.value)


@pytest.mark.gpu
@every_backend
def test_a_graph_sees_a_new_routing(backend, config):
    q, a, bias, ends = INT4.stack(4, 200, 512), activations(100, 512), activations(4, 200), as_ends(25, 50, 75, 100)
    packed, graph = qmm.pack(q), torch.cuda.CUDAGraph()
    qmm.grouped_matmul(a, *packed, ends, bias=bias, backend=backend, config=config)
    with torch.cuda.graph(graph):
        y = qmm.grouped_matmul(a, *packed, ends, bias=bias, backend=backend, config=config)
    for routing in (
        Routing((0, 100, 0, 0)),
        Routing((33, 1, 0, 31), 35),
        Routing((0,) * 4, 100),
        Routing((1, 33, 33, 33)),
    ):
        ends.copy_(routing.ends)
        graph.replay()
        assert_grouped_within_contract(y, a, q, routing, bias=bias)


def without_waiting(work):
    work()
    with never_waiting():
        return work()


@pytest.mark.gpu
@every_kernel
def test_neither_pass_waits_for_the_gpu(backend, config):
    q, ends = INT4.stack(3, 64, 256), RAGGED.ends
    a, bias, packed = activations(RAGGED.m, 256).requires_grad_(), activations(3, 64).requires_grad_(), qmm.pack(q)
    options = {"bias": bias, "backend": backend, "config": config}

    def both_passes():
        y = qmm.grouped_matmul(a, *packed, ends, **options)
        torch.autograd.grad(y.sum() + qmm.matmul(a[:9].view(3, 3, 256), *packed, **options).sum(), (a, bias))
        return y.detach()

    assert_grouped_within_contract(without_waiting(both_passes), a.detach(), q, RAGGED, bias=bias.detach())


@pytest.mark.gpu
@pytest.mark.parametrize("act", ["none", "int8"])
def test_tables_for_each_expert_do_not_wait_for_the_gpu(act):
    q, a, ends = calibrated_stack("uneven"), activations(RAGGED.m, 130), RAGGED.ends
    packed = qmm.pack(q)
    y = without_waiting(lambda: qmm.grouped_matmul(a, *packed, ends, act=act, backend="triton"))
    assert_grouped_within_contract(y, a, q, RAGGED, act=act)


@pytest.mark.gpu
@every_kernel
def test_a_stack_past_32_bit_offsets(backend, config):
    """The last expert starts 2^31 words in. The stack is put together packed, to spare 17 GB of codes."""
    usual, last = (qmm.pack(stacked([constant_weight("int4", 8192, n=8192, value=value)])) for value in (1, 2))
    experts, packed = 257, []
    key = dataclasses.replace(usual[0]._spec, experts=experts).key
    for one, other in zip(usual, last, strict=True):
        names = one._tensors().keys() - {"_foldable"}
        tensors = {x: torch.cat([getattr(one, x)] * (experts - 1) + [getattr(other, x)]) for x in names}
        packed.append(one._replace(_key=key, **tensors))
    routing = Routing((1, *[0] * (experts - 3), 1, 1))
    y = qmm.grouped_matmul(ones(3, 8192), *packed, routing.ends, backend=backend, config=config)
    assert (y[:2] == 8192).all() and (y[2] == 16384).all()
    del packed, tensors
    torch.cuda.empty_cache()
