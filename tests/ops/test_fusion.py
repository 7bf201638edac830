"""`epilogue=` and `residual=` as users call them: their meaning, gradients, tracing and errors."""

import pytest
import torch
import torch.nn.functional as F

import qmm
from qmm.formats import BLOCK
from tests.support import BACKENDS, BF16, DEVICE, FP32, Kind, activations

SWIGLU = qmm.Epilogue("silu", gated=True)


@pytest.fixture
def operands():
    q = Kind("int4").random(64, 256)
    return q, activations(2, 3, 256) / 4, activations(64), activations(2, 3, 32)


def swiglu(a, q, bias, residual):
    y = a.double() @ qmm.dequantize(q, torch.float64).T + bias
    return F.silu(y[..., 0::2]) * y[..., 1::2] + residual


def assert_near(y, exact):
    assert y.shape == exact.shape and (y - exact).norm() < 2**-7 * exact.norm()


@pytest.mark.small
@pytest.mark.parametrize("backend", BACKENDS)
def test_a_residual_may_lie_anywhere(operands, backend):
    q, a, bias, residual = operands
    packed, options = qmm.pack(q), {"bias": bias, "epilogue": SWIGLU, "backend": backend}
    y = qmm.matmul(a, *packed, residual=residual, **options)
    assert_near(y, swiglu(a, q, bias, residual))
    transposed = residual.permute(2, 1, 0).contiguous().permute(2, 1, 0)
    assert torch.equal(qmm.matmul(a, *packed, residual=transposed, **options), y)
    assert torch.equal(qmm.matmul(a, *packed, residual=transposed, out=transposed, **options), y)
    buffer = torch.cat((residual.flatten(), residual.new_zeros(40)))
    shifted = {"residual": buffer[:-40].view_as(y), "out": buffer[40:].view_as(y)}
    assert torch.equal(qmm.matmul(a, *packed, **shifted, **options), y)
    expanded = residual[0, 0].expand_as(y)
    assert_near(qmm.matmul(a, *packed, residual=expanded, **options), swiglu(a, q, bias, expanded))
    assert qmm.matmul(a[:0], *packed, residual=residual[:0], **options).shape == (0, 3, 32)


def test_a_batch_of_experts():
    q, a, residual = Kind("int4").stack(2, 64, 256), activations(2, 3, 256) / 4, activations(2, 3, 32)
    y = qmm.matmul(a, *qmm.pack(q), epilogue=SWIGLU, residual=residual, backend="triton")
    assert_near(y, torch.stack([swiglu(a[e], q[e], 0, residual[e]) for e in range(2)]))


@pytest.mark.parametrize("wanted", [(0, 1, 2), (2,)])
def test_gradients(operands, wanted, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    q, *tensors = operands
    leaves = [tensors[i].requires_grad_() for i in wanted]
    (a, bias, residual), grad = tensors, activations(2, 3, 32)
    y, exact = qmm.matmul(a, *qmm.pack(q), bias=bias, epilogue=SWIGLU, residual=residual), swiglu(a, q, bias, residual)
    assert y.dtype == BF16
    for got, right in zip(torch.autograd.grad(y, leaves, grad), torch.autograd.grad(exact, leaves, grad), strict=True):
        assert_near(got, right.double())


@pytest.mark.parametrize("quantized", [False, True])
def test_one_fused_operator_serves_every_m(operands, quantized, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", "triton")
    packed, graphs = qmm.pack(operands[0]), []

    def layer(a, residual):
        a = qmm.quantize_activations(a, "fp8") if quantized else a
        return qmm.matmul(a, *packed, epilogue=qmm.Epilogue("gpt_oss", gated=True, limit=7.0), residual=residual)

    def record(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend=record)
    for m in (5, 9):
        a, residual = activations(m, 256), activations(m, 32)
        assert torch.equal(compiled(a, residual), layer(a, residual))
    assert "fused_matmul" in graphs[-1] and len(set(graphs)) == 1


@pytest.mark.gpu
def test_a_graph_replays_on_a_new_residual(operands):
    q, a, bias, residual = operands
    packed, graph = qmm.pack(q), torch.cuda.CUDAGraph()
    options = {"bias": bias, "epilogue": SWIGLU, "residual": residual}
    qmm.matmul(a, *packed, **options)
    with torch.cuda.graph(graph):
        y = qmm.matmul(a, *packed, **options)
    residual += 1
    graph.replay()
    assert_near(y, swiglu(a, q, bias, residual))


@pytest.mark.parametrize(
    "kind", [Kind("int4", 64, zeros=True), Kind("fp8", BLOCK, FP32), Kind("nvfp4", global_scale="scalar")], ids=str
)
@pytest.mark.parametrize("stack", [False, True])
def test_interleaving_is_exact(kind, stack):
    gate, up = (kind.stack(2, 128, 256, seed) if stack else kind.random(128, 256, seed) for seed in (0, 5))
    both = qmm.dequantize(qmm.concat([gate, up], interleave=True))
    assert torch.equal(both[..., 0::2, :], qmm.dequantize(gate)) and torch.equal(both[..., 1::2, :], qmm.dequantize(up))
    with pytest.raises(ValueError, match=r"the same N to be interleaved, got 128 and, in weights\[1\], 64"):
        qmm.concat([kind.random(128, 256), kind.random(64, 256)], interleave=True)


@pytest.mark.parametrize("call", [qmm.matmul, qmm.explain])
@pytest.mark.parametrize("wants_gradient", [False, True])
def test_bad_arguments_get_a_sentence(operands, call, wants_gradient):
    q, a, _, residual = operands
    packed, a = qmm.pack(q), a.requires_grad_(wants_gradient)
    with pytest.raises(ValueError, match=r"a gated epilogue needs an even N.* got 63"):
        call(a, *qmm.pack(Kind("int4").random(63, 256)), epilogue=SWIGLU)
    for wrong in (residual[0], torch.ones(2, 3, 64, device=DEVICE)):
        with pytest.raises(ValueError, match=r"residual must have shape \[2, 3, 32\]"):
            call(a, *packed, epilogue=SWIGLU, residual=wrong)
    with pytest.raises(TypeError, match=r"epilogue must be a qmm\.Epilogue"):
        call(a, *packed, epilogue="silu")
    with pytest.raises(TypeError, match="residual must be"):
        call(a, *packed, residual=1.0)


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"activation": "swish"}, "activation must be"),
        ({"gated": True, "limit": 0}, "limit must be a positive number"),
        ({"limit": 7}, "need a gate"),
        ({"activation": "gpt_oss"}, "need a gate"),
    ],
)
def test_a_bad_epilogue(fields, reason):
    with pytest.raises(ValueError, match=reason):
        qmm.Epilogue(**fields)
