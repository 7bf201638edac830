"""The kernels that dequantize a weight and that give the input's gradient, and every way to ask for a derivative."""

import math
import warnings

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import qmm
from qmm import backends
from qmm.backends import dequantize
from qmm.backends.base import Target
from qmm.ops import gradients, library, weights
from tests.support import (
    BF16,
    BLOCK_SCALED_KINDS,
    DEVICE,
    FP16,
    FP32,
    KINDS,
    SPARSE_KINDS,
    Kind,
    Routing,
    activations,
    assert_same_weight,
    constant_weight,
    make_unfoldable,
    meta_call,
    ones,
    plan_for,
)

EVERY_KIND = [*KINDS, *BLOCK_SCALED_KINDS, *SPARSE_KINDS]
RAGGED = Routing((17, 0, 3), tail=2)
SORTED = Kind("int4", 96, FP32, group_index="uneven")


def assert_rows_match(y, exact):
    """Each row is within the forward product's bound."""
    bound = {BF16: 2.0**-7, FP16: 2.0**-10, FP32: 2.0**-20}[y.dtype]
    assert y.shape == exact.shape and ((y - exact).norm(dim=-1) <= bound * exact.norm(dim=-1)).all()


def by_expert(x, w, routing):
    rows = [x[own].double() @ each for own, each in zip(routing.ranges, w, strict=True)]
    return torch.cat((*rows, w.new_zeros(routing.tail, w.shape[-1])))


@pytest.fixture
def on_triton(monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    monkeypatch.setattr(weights, "_FEWEST_WEIGHTS", 0)


@pytest.mark.small(every=8)
@pytest.mark.parametrize("kind", EVERY_KIND, ids=str)
def test_every_kind_dequantizes_and_unpacks(kind, on_triton):
    q, dtype = kind.stack(2, 70, 136), (BF16, FP32, FP16)[EVERY_KIND.index(kind) % 3]
    packed, exact = qmm.pack(q), qmm.reference.dequantize(q, torch.float64)
    assert_same_weight(q, qmm.unpack(*packed))
    # fp32 rounds each step where there are several, and an offset may cancel what it is added to.
    slack = 2.0**-22 * exact.abs().max() * (kind.offsets is not None)
    torch.testing.assert_close(weights.values(*packed, dtype), exact.to(dtype), rtol=torch.finfo(dtype).eps, atol=slack)
    few = kind.stack(2, 3, 2056 if kind.sparse else 2050)
    assert torch.equal(qmm.dequantize(few, dtype), qmm.reference.dequantize(few, dtype))


@pytest.mark.small(every=7)
@pytest.mark.parametrize("kind", EVERY_KIND, ids=str)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_kind_has_the_references_gradient(kind, dtype):
    q, grad = kind.stack(3, 70, 136), activations(RAGGED.m, 70, dtype=dtype)
    b_packed, scales = qmm.pack(q)
    grad[-RAGGED.tail :] = scales._rows[1] = math.nan
    y = gradients.of_input(grad, RAGGED.ends, b_packed, scales, "triton")
    assert_rows_match(y, by_expert(grad, qmm.dequantize(q, torch.float64), RAGGED))


@pytest.mark.parametrize(
    ("m", "n", "k", "dtype"),
    [
        (3, 1030, 70, BF16),
        (33, 65, 300, FP32),
        (520, 20, 300, BF16),
        *(pytest.param(m, 4104, 2056, BF16, marks=pytest.mark.gpu) for m in (1, 30, 60, 300, 1100)),
    ],
)
@pytest.mark.parametrize(
    "kind", [Kind("nvfp4", global_scale="scalar"), pytest.param(Kind("int4"), marks=pytest.mark.gpu)], ids=str
)
def test_a_dense_gradient_in_parts_of_n_and_in_pieces_of_k(m, n, k, dtype, kind, monkeypatch):
    monkeypatch.setattr(dequantize, "PIECE_BYTES", 1)
    q, grad = kind.random(n, k), activations(n, m, dtype=dtype).T
    y = gradients.of_input(grad, None, *qmm.pack(q), "triton")
    assert_rows_match(y, grad.double() @ qmm.dequantize(q, torch.float64))


@pytest.mark.parametrize(("dtype", "size"), [(FP16, 2.0**18), (FP16, 2.0**-30), (BF16, 2.0**100)])
def test_weights_beyond_the_range_of_fp16_and_of_the_fold(dtype, size):
    q = Kind("int4", scales=FP32).random(64, 128)
    q.scales *= size
    make_unfoldable(q)
    grad = activations(2, 64, dtype=dtype) * min(max(1 / size, 2.0**-10), 2.0**14) / 2
    y = gradients.of_input(grad, None, *qmm.pack(q), "triton")
    exact = grad.double() @ qmm.dequantize(q, torch.float64)
    assert (y - exact).norm() < 2.0**-7 * exact.norm()


def test_small_rows_keep_their_bits_in_fp16_beside_a_dead_row():
    q = Kind("fp8", scales=FP32).random(64, 128)
    q.scales *= 2.0**-9
    q.codes[0], q.scales[0] = 0, 1
    grad = 256 * activations(2, 64, dtype=FP16)
    y = gradients.of_input(grad, None, *qmm.pack(q), "triton")
    assert_rows_match(y, grad.double() @ qmm.dequantize(q, torch.float64))


def test_a_huge_scale_under_a_small_global_scale():
    q = constant_weight("int4", 128, n=64, value=7, scale=2.0**127, global_scale=2.0**-120)
    assert (gradients.of_input(ones(1, 64), None, *qmm.pack(q), "triton") == 64 * 7 * 128).all()
    assert (gradients.of_input(ones(1, 64, dtype=FP32), None, *qmm.pack(q), "triton") == 64 * 7 * 128).all()


def test_fp32_has_a_fast_path_with_its_own_accuracy(monkeypatch):
    plan_for(monkeypatch, Target.named("sm_90"))
    monkeypatch.setattr(dequantize, "PIECE_BYTES", 1)
    q, a, bias = SORTED.stack(3, 130, 40), activations(RAGGED.m, 40, dtype=FP32), activations(3, 130)
    assert qmm.explain(a, *qmm.pack(q), ends=RAGGED.ends).backend == "dequantize"
    assert qmm.explain(a, *qmm.pack(q), ends=RAGGED.ends, batch_invariant=True).backend == "reference"
    options = {"epilogue": qmm.Epilogue("silu", gated=True), "residual": activations(RAGGED.m, 65)}
    with torch.autocast(DEVICE.type):
        y = qmm.grouped_matmul(a, *qmm.pack(q), RAGGED.ends, bias=bias, **options)
        one = qmm.matmul(a, *qmm.pack(q[0]), bias=bias[0])
    assert_rows_match(y, qmm.reference.grouped_matmul(a.double(), q, RAGGED.ends, bias=bias, **options))
    assert_rows_match(one, qmm.reference.matmul(a.double(), q[0], bias=bias[0]))


def test_auto_warns_once_of_the_reference_on_a_gpu(monkeypatch):
    packed, a = qmm.pack(Kind("int4").random(8, 32)), activations(2, 32)
    monkeypatch.setattr(backends, "_warned", [])
    monkeypatch.setattr("qmm.backends.triton.interpreting", lambda: False)
    plan_for(monkeypatch, Target("sm_75", 40, 65536))
    with warnings.catch_warnings(record=True) as told:
        warnings.simplefilter("always")
        qmm.matmul(a, *packed, backend="reference")
        assert qmm.explain(*meta_call("int4", 1, 8, 32)).backend == "reference" and not told
        qmm.matmul(a, *packed)
        qmm.matmul(a.half(), *packed)
    assert len(told) == 1 and "slow reference" in str(told[0].message) and "sm_80 or later" in str(told[0].message)


def test_a_gpu_without_a_c_compiler_still_has_gradients_and_says_that_they_are_slow(monkeypatch):
    packed = qmm.pack(constant_weight("int4", 128))
    monkeypatch.setattr(backends, "_warned", [])
    monkeypatch.setattr(Target, "of", lambda device: Target.named("sm_90"))
    for name in ("interpreting", "_has_c_compiler"):
        monkeypatch.setattr(dequantize, name, lambda: False)
    with pytest.warns(RuntimeWarning, match="slow reference.*C compiler"):
        assert (gradients.of_input(ones(1, 128), None, *packed, None) == 128).all()


@pytest.mark.parametrize("grouped", [False, True])
def test_checkpointing_with_a_bias(grouped):
    packed = qmm.pack(Kind("int4").stack(3, 20, 32))
    a, bias = activations(3, 2, 32, dtype=FP32).requires_grad_(), activations(3, 20).requires_grad_()

    def layer(a):
        if grouped:
            return qmm.grouped_matmul(a.flatten(0, 1), *packed, Routing((1, 3, 2)).ends, bias=bias)
        return qmm.matmul(a, *packed, bias=bias)

    outputs = (checkpoint(layer, a, use_reentrant=False), layer(a))
    torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (a, bias)) for y in outputs), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:There is a performance drop", "ignore:`torch.jit.script`")
def test_torch_func_gives_the_float_layers_derivatives():
    q, fusion = SORTED.random(6, 8), qmm.Epilogue("silu", gated=True)
    packed, w = qmm.pack(q), qmm.dequantize(q)
    inputs = tuple(activations(*shape, dtype=FP32) for shape in ((2, 8), (6,), (2, 3)))
    tangents = tuple(map(torch.randn_like, inputs))

    def ours(a, bias, residual):
        return qmm.matmul(a, *packed, bias=bias, epilogue=fusion, residual=residual)

    def theirs(a, bias, residual):
        return qmm.epilogue.apply(fusion, a @ w.T + bias, residual)

    for derivative in (
        lambda f: torch.func.jvp(f, inputs, tangents),
        lambda f: torch.func.jvp(lambda bias: f(inputs[0], bias, inputs[2]), inputs[1:2], tangents[1:2]),
        lambda f: torch.func.grad(lambda *x: f(*x).square().sum(), (0, 1, 2))(*inputs),
        lambda f: torch.func.hessian(lambda *x: f(*x).square().sum())(*inputs),
    ):
        torch.testing.assert_close(derivative(ours), derivative(theirs), rtol=1e-4, atol=1e-4)


def test_a_dual_tensor_on_a_kernel():
    q, (a, v), bias = Kind("int4").random(64, 128), activations(2, 3, 128), activations(64)
    with forward_ad.dual_level(), torch.no_grad():
        y = qmm.matmul(forward_ad.make_dual(a, v), *qmm.pack(q), bias=bias, backend="triton")
        assert_rows_match(forward_ad.unpack_dual(y).tangent, v.double() @ qmm.dequantize(q, torch.float64).T)
        given = qmm.reference.quantize_activations(a, "fp8")
        y = qmm.matmul(given, *qmm.pack(q), bias=forward_ad.make_dual(bias, 2 * bias), backend="reference")
        assert torch.equal(forward_ad.unpack_dual(y).tangent, 2 * bias.expand(3, -1))


@pytest.mark.gpu
def test_a_large_gradient_has_bounded_temporaries():
    packed, grad = qmm.pack(constant_weight("int4", 4096, n=28672)), ones(1024, 28672)
    gradients.of_input(grad, None, *packed, None)
    torch.cuda.reset_peak_memory_stats()
    y = gradients.of_input(grad, None, *packed, None)
    assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= 128e6 and (y == 28672).all()


def test_the_released_operator_for_a_grouped_gradient():
    q, grad = Kind("int4").stack(3, 70, 136), activations(RAGGED.m, 70)
    y = torch.ops.qmm.grouped_input_gradient(grad, RAGGED.ends, *library.weight_arguments(*qmm.pack(q)))
    assert_rows_match(y, by_expert(grad, qmm.dequantize(q, torch.float64), RAGGED))
