"""At home in PyTorch: the op, its gradient, torch.compile and pytrees."""

import copy
import math

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils import _pytree as pytree

import qmm
from qmm.ops import library
from tests.support import (
    BACKENDS,
    BF16,
    FP16,
    FP32,
    Kind,
    activations,
    assert_same_weight,
    constant_weight,
    ones,
    run_python,
)


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("act", [None, "fp8"])
def test_opcheck(backend, act):
    weight = library.weight_arguments(*qmm.pack(Kind("int4", group_index="even").random(70, 256)))
    a, bias = activations(2, 3, 256).requires_grad_(), activations(70).requires_grad_()
    report = torch.library.opcheck(torch.ops.qmm.matmul.default, (a, bias, None, *weight, act, BF16, backend, ""))
    assert set(report.values()) == {"SUCCESS"}


def test_opcheck_of_the_other_operators():
    weight, x = library.weight_arguments(*qmm.pack(Kind("nvfp4").random(70, 96))), activations(3, 96)
    a = qmm.quantize_activations(x, "nvfp4")
    parts = (a._codes, a._token_scales, a._group_scales, "nvfp4", 16, 96, False)
    for operator, arguments in (
        (torch.ops.qmm.dequantize, (FP32, *weight)),
        (torch.ops.qmm.quantize_activations, (x, "nvfp4", 16, False, None)),
        (torch.ops.qmm.matmul_quantized, (activations(70).requires_grad_(), None, *weight, *parts, BF16, None, "")),
    ):
        assert set(torch.library.opcheck(operator.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("act", [None, "int8"])
@pytest.mark.parametrize("dtype", [BF16, FP16, FP32])
def test_gradients_are_those_of_the_dequantized_layer(dtype, act):
    q, grad = Kind("int4", 32, zeros=True, group_index="even").random(70, 96), activations(2, 3, 70, dtype=dtype)
    a, bias = activations(2, 3, 96, dtype=dtype).requires_grad_(), activations(70, dtype=FP32).requires_grad_()
    qmm.matmul(a, *qmm.pack(q), bias=bias, act=act, backend="reference").backward(grad)
    expected = grad.double() @ qmm.dequantize(q, torch.float64)
    assert a.grad.dtype == dtype and (a.grad - expected).norm() < torch.finfo(dtype).eps * 4 * expected.norm()
    torch.testing.assert_close(bias.grad, grad.float().sum((0, 1)))


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("act", [None, "fp8"])
def test_one_graph_for_every_m(backend, act):
    packed, bias = qmm.pack(Kind("int4").random(64, 128), act=act), activations(64)

    def layer(a, b_packed, scales):
        return qmm.matmul(a, b_packed, scales, bias=bias, backend=backend)

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (2, 17, 300):
        a = activations(m, 128)
        assert torch.equal(compiled(a, *packed), layer(a, *packed))
    assert counter.frame_count == 1


def test_compiling_shared_activations_and_a_gradient():
    packed, bias = qmm.pack(Kind("fp8", (128, 128)).random(64, 256)), activations(64).requires_grad_()

    def layer(x):
        a = qmm.quantize_activations(x, "fp8", group_size=128)
        options = {"backend": "triton", "config": config}
        return qmm.matmul(a, *packed, bias=bias, **options) + qmm.matmul(x, *packed, **options)

    config, counter = qmm.Config(tile_m=16), CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(layer, backend=counter, fullgraph=True, dynamic=True)
    for m in (3, 6, 20):
        x = activations(m, 256).requires_grad_()
        ours, eager = compiled(x), layer(x)
        assert torch.equal(ours, eager)
        torch.testing.assert_close(*(torch.autograd.grad(y.sum(), (x, bias)) for y in (ours, eager)))
    assert counter.frame_count == 1


@pytest.mark.parametrize("backend", BACKENDS)
def test_a_split_does_not_assume_a_zeroed_output(backend):
    packed, out = qmm.pack(constant_weight("int4", 4096)), ones(1, 128)
    config = None if backend == "reference" else qmm.Config(split_k=4)
    compiled = torch.compile(
        lambda a, out: qmm.matmul(a, *packed, out=out, backend=backend, config=config),
        fullgraph=True,
        backend="aot_eager",
    )
    for _ in range(3):
        compiled(ones(1, 4096), out.fill_(math.nan))
        assert (out == 4096).all()


def test_tracing_records_the_op():
    packed = qmm.pack(constant_weight("int4", 128))
    traced = make_fx(lambda a: qmm.matmul(a, *packed, backend="triton"))(ones(1, 128))
    assert (traced(2 * ones(1, 128)) == 256).all()


def test_inference_mode_and_the_meta_device():
    with torch.inference_mode():
        packed = qmm.pack(constant_weight("int4", 128))
        assert (qmm.matmul(ones(1, 128), *packed, out=ones(1, 128), backend="triton") == 128).all()
    qmm.pack(constant_weight("int4", 128, value=2), out=packed)
    assert (qmm.matmul(ones(1, 128), *packed, backend="triton") == 256).all()
    y = qmm.matmul(ones(5, 128).to("meta"), *(half.to("meta") for half in packed))
    assert y.is_meta and y.shape == (5, 128)


def test_writing_to_out_is_seen_by_autograd():
    out, x = ones(1, 128), ones(1, 128).requires_grad_()
    loss = (x * out).sum()
    qmm.matmul(ones(1, 128), *qmm.pack(constant_weight("int4", 128)), out=out, backend="triton")
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_weight_that_is_overwritten_before_the_backward_pass_is_seen():
    packed = qmm.pack(constant_weight("int4", 128))
    loss = qmm.matmul(ones(1, 128).requires_grad_(), *packed, backend="triton").sum()
    qmm.pack(constant_weight("int4", 128, value=2), out=packed)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_containers_are_pytrees_that_move_and_print():
    q = Kind("int4", 32, zeros=True, global_scale="rows").random(70, 96)
    packed = qmm.pack(q)
    for bundle in (q, *packed, qmm.quantize_activations(activations(70, 96), "mxfp4")):
        leaves, structure = pytree.tree_flatten(bundle)
        assert all(isinstance(leaf, torch.Tensor) for leaf in leaves)
        assert bundle.nbytes == sum(leaf.nbytes for leaf in leaves)
        moved = bundle.to("meta")
        assert pytree.tree_structure(moved) == structure and moved.device.type == "meta" and moved.shape == (70, 96)
        assert f"{type(bundle).__name__}(format='{bundle.format}', shape=[70, 96]" in repr(bundle)
        with pytest.raises(TypeError, match="takes a device"):
            bundle.to(FP16)
    assert_same_weight(qmm.unpack(*copy.deepcopy(packed)), q)


def test_import_loads_no_compiler_and_leaves_cuda_alone():
    code = (
        "import sys, torch; before = set(sys.modules); import qmm; "
        "print({'triton', 'cutlass', 'tvm_ffi', 'torch._dynamo'} & (set(sys.modules) - before), "
        "torch.cuda.is_initialized())"
    )
    assert run_python("-c", code).stdout.strip() == "set() False"
