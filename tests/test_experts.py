"""Stacks of experts: each must be what it would be by itself."""

import pytest
import torch

import qmm
from qmm.formats import FORMATS
from tests.support import BF16, FP16, KINDS, assert_same_weight, stacked


@pytest.mark.parametrize("kind", KINDS, ids=str)
def test_a_stack_is_its_experts(kind):
    experts = [kind.random(5, 200, seed) for seed in range(3)]
    q = stacked(experts)
    assert q.shape == (3, 5, 200)
    assert torch.equal(qmm.dequantize(q), torch.stack([qmm.dequantize(expert) for expert in experts]))
    for got, expert in zip(q, experts, strict=True):
        assert_same_weight(got, expert)
    assert_same_weight(qmm.unpack(*qmm.pack(q[-2])), experts[1])
    packed = qmm.pack(q)
    assert packed[0].shape == packed[1].shape == (3, 5, 200)
    assert_same_weight(qmm.unpack(*packed), q)


@pytest.mark.parametrize("format", FORMATS)
def test_each_expert_is_quantized_by_itself(format):
    w = torch.randn(3, 6, 160) * torch.tensor([1, 100, 0.01])[:, None, None]
    assert_same_weight(qmm.quantize(w, format, act="fp8"), stacked([qmm.quantize(x, format, act="fp8") for x in w]))


@pytest.mark.parametrize("shape", [(), (3, 1), (3, 6)])
def test_a_given_global_scale_keeps_its_shape(shape):
    w, scale = torch.randn(3, 6, 32), torch.rand(shape) + 0.5
    q = qmm.quantize(w, "nvfp4", global_scale=scale)
    assert torch.equal(q.global_scale, scale)
    assert_same_weight(q[2], qmm.quantize(w[2], "nvfp4", global_scale=scale[2] if shape else scale))


def test_one_tiny_expert_moves_every_scale_to_bf16():
    w = torch.randn(2, 4, 128).to(FP16)
    assert qmm.quantize(w, "int4").scales.dtype == FP16
    w[1] *= 1e-5
    assert_same_weight(qmm.quantize(w, "int4"), qmm.quantize(w, "int4", scale_dtype=BF16))


def test_each_expert_has_its_own_act_scale():
    codes = torch.zeros(2, 4, 16, dtype=torch.uint8)
    assert qmm.Quantized("fp8", codes, None, act="fp8", act_scale=torch.tensor([2.0, 3.0]))[1].act_scale.tolist() == 3


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda q: q[3], IndexError, r"0\.\.2, got 3"),
        (lambda q: q[1:], TypeError, "must be an integer, got slice"),
        (lambda q: q[0][0], TypeError, "only a stack"),
        (lambda q: qmm.Quantized("nvfp4", q.codes, q.scales[0]), ValueError, r"\[3, 3, 2\], got \[3, 2\]"),
        (lambda q: qmm.Quantized("nvfp4", q.codes, None, global_scale=torch.ones(3)), ValueError, r"\[3, 1\] or"),
        (lambda q: qmm.quantize(torch.ones(0, 3, 32), "nvfp4"), ValueError, "at least 1"),
    ],
)
def test_refusals(call, error, message):
    with pytest.raises(error, match=message):
        call(qmm.quantize(torch.randn(3, 3, 32), "nvfp4"))
