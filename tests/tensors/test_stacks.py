"""Stacks of experts: each must be what it would be by itself."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import qmm
from qmm.formats import BLOCK, FORMATS
from qmm.tensors import chunks
from tests.support import BF16, FP16, KINDS, Kind, assert_same_weight, kinds, seeds, stacked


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


@settings(max_examples=40)
@given(
    kind=st.sampled_from(list(FORMATS)).flatmap(kinds),
    n=st.integers(1, 140),
    k=st.integers(1, 300),
    chunk=st.sampled_from([1, 40_000, 1 << 18]),
    seed=seeds,
)
def test_a_packed_stack_is_its_packed_experts(kind, n, k, chunk, seed):
    q = kind.stack(3, n, k, seed)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(chunks, "_FEWEST_ELEMENTS", chunk)
        packed = qmm.pack(q)
    assert_same_weight(qmm.unpack(*packed), q)
    assert all(x.is_contiguous() for x in tree_leaves(packed))
    b_packed, scales = qmm.pack(q[2])
    if b_packed._spec.group_index == packed[0]._spec.group_index:  # one uneven expert makes the stack uneven
        assert torch.equal(packed[0]._words[2], b_packed._words)
        assert torch.equal(packed[1]._groups[2], scales._groups) and torch.equal(packed[1]._rows[2], scales._rows)


def test_one_expert_with_huge_scales_unfolds_the_whole_stack():
    q = Kind("int4").stack(2, 8, 128)
    packed = qmm.pack(q)
    assert packed[1]._foldable.tolist() == [1] and (packed[1]._rows[:, 0, :, 0] == 2.0**-16).all()
    q.scales[1] *= 2.0**20
    assert qmm.pack(q, out=packed) == packed
    assert packed[1]._foldable.tolist() == [0] and (packed[1]._rows[:, 0, :, 0] == 1).all()


@pytest.mark.parametrize("scale", [torch.tensor(2.0), torch.tensor([2.0, 3.0])], ids=["shared", "own"])
def test_scales_of_a_stack_keep_their_shape(scale):
    codes, global_scale = torch.zeros(2, 4, 16, dtype=torch.uint8), scale[:, None] if scale.ndim else scale
    q = qmm.Quantized("fp8", codes, None, global_scale=global_scale, act_scale=scale)
    assert_same_weight(qmm.unpack(*qmm.pack(q)), q)


def test_many_small_experts_take_few_launches():
    class Counter(TorchDispatchMode):
        calls = 0

        def __torch_dispatch__(self, function, types, arguments=(), options=None):
            self.calls += 1
            return function(*arguments, **options or {})

    def launches(experts):
        with Counter() as counter:
            qmm.pack(qmm.quantize(torch.randn(experts, 64, 128), "nvfp4", method="absmax"))
        return counter.calls

    assert launches(32) == launches(2)


@pytest.mark.parametrize("chunk", [1, 1 << 18])
@pytest.mark.parametrize("group_size", ["tensor", BLOCK], ids=str)
def test_scales_that_span_rows_stay_within_an_expert(group_size, chunk, monkeypatch):
    w = torch.randn(3, 130, 40) * torch.tensor([1, 100, 0.01])[:, None, None]
    expected = stacked([qmm.quantize(x, "fp8", group_size=group_size, method="absmax") for x in w])
    monkeypatch.setattr(chunks, "_FEWEST_ELEMENTS", chunk)
    assert_same_weight(qmm.quantize(w, "fp8", group_size=group_size, method="absmax"), expected)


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
