"""Running one case, with poison around every operand."""

import functools
from dataclasses import replace

import pytest
import torch

import qmm
from qmm.backends import verified
from qmm.backends.base import Target
from qmm.epilogue import PLAIN, width
from qmm.formats import round_up
from tests import model
from tests.layer import check_layer, choices
from tests.stress.kernels import FUSIONS, GIVEN_FP8, HOPPER, LAYER_USES, OTHER_TILING, SWIGLU
from tests.support import (
    DEVICE,
    FP32,
    activations,
    assert_fused_within_contract,
    assert_grouped_within_contract,
    assert_within_contract,
    error_bound,
    force_tail,
    make_unfoldable,
    plan_for,
)

_POISON = 0xFF  # NaN in every dtype, and not the NaN that arithmetic gives
_GUARD_ROWS = 264  # more than any tile has


def _poisoned(elements, dtype):
    return torch.full((elements * dtype.itemsize,), _POISON, dtype=torch.uint8, device=DEVICE).view(dtype)


def _placed(rows, columns, dtype, layout):
    """A poisoned buffer, and a matrix in the middle of it."""
    wide = round_up(columns, 8) + 8
    offset, *strides = {
        "own": (0, columns, 1),
        "flat": (0, columns, 1),
        "padded": (8, wide, 1),
        "offset": (1, wide, 1),
        "odd_stride": (0, wide + 1, 1),
        "stepped": (0, 2 * wide, 2),
        "transposed": (0, 1, rows + 3),
    }[layout]
    guard = 0 if layout == "own" else _GUARD_ROWS * wide
    buffer = _poisoned(2 * guard + offset + max(rows * strides[0], columns * strides[1] * (rows > 0)), dtype)
    return buffer, buffer.as_strided((rows, columns), strides, guard + offset)


@functools.lru_cache(maxsize=2)
def _packed(kind, weight):
    sizes = (weight.n, weight.k, weight.seed)
    q = kind.random(*sizes) if weight.experts is None else kind.stack(weight.experts, *sizes)
    if weight.unfoldable:
        make_unfoldable(q)
    return q, qmm.pack(q)


def _choose_card(patch, case):
    if case.kernel.arch != HOPPER:
        model.install(patch, case.kernel.arch, processors=case.processors or Target.named(case.kernel.arch).processors)
        patch.setattr(verified, "has_passed", lambda *kernel: True)  # this case is the trial
        return
    target = Target.of(DEVICE)
    plan_for(patch, replace(target, processors=case.processors or target.processors))


def _inputs(case, q):
    torch.manual_seed(case.seed)
    (m, k), bias = (case.m, case.weight.k), None
    buffer, a = _placed(m, k, case.kernel.dtype, case.a_layout)
    routed = m - case.routing.tail if case.routing else m
    # In runs of different sizes, so that a scale in the wrong place shows.
    sizes = torch.randint(-1, 2, (routed, k // 16 + 1)).exp2().repeat_interleave(16, 1)[:, :k]
    a[:routed] = torch.randn(routed, k) * sizes
    if case.bias_dtype is not None:
        count = q.shape[:-1].numel()
        bias = _poisoned(count + 2, case.bias_dtype)[1:-1].view(q.shape[:-1])
        bias.copy_(activations(*bias.shape, dtype=bias.dtype))
        if case.routing:
            bias[torch.tensor(case.routing.counts) == 0] = torch.nan
    return buffer, a, bias


def _multiplier(case, bias):
    multiply = functools.partial(qmm.grouped_matmul, ends=case.routing.ends) if case.routing else qmm.matmul
    options = {"fast": {"act": "fp8", "precision": "fast"}, "invariant": {"batch_invariant": True}}
    backend = {"backend": case.kernel.backend, "config": case.config}
    return functools.partial(multiply, bias=bias, **backend, **options.get(case.kernel.use, {}))


def _product(case, a, packed, bias, fusion):
    kernel, multiply = case.kernel, functools.partial(_multiplier(case, bias), **fusion)
    buffer, out = _placed(
        case.m, width(fusion.get("epilogue", PLAIN), case.weight.n), kernel.out_dtype, case.out_layout
    )
    if case.out_layout == "own":
        del buffer, out  # the allocator hands this memory out again
        return multiply(a, *packed, out_dtype=kernel.out_dtype)
    y = multiply(a, *packed, out=out).clone(memory_format=torch.contiguous_format)
    out.view({2: torch.int16, 4: torch.int32}[out.itemsize]).fill_(-1)
    assert (buffer.view(torch.uint8) == _POISON).all(), "something was written outside out"
    return y


def _fusion(case):
    if case.kernel.use not in FUSIONS:
        return {}
    epilogue, dtype = FUSIONS[case.kernel.use]
    layout = case.out_layout if case.kernel.backend == "triton" else case.a_layout
    residual = _placed(case.m, width(epilogue, case.weight.n), dtype, layout)[1]
    return {"epilogue": epilogue, "residual": residual.copy_(torch.randn(residual.shape))}


def _assert_same_bits(one, other, why):
    assert torch.equal(one.flatten().view(torch.uint8), other.flatten().view(torch.uint8)), why


def _rounded_weight(case, q, packed):
    """What a "fast" kernel multiplies by. Where products cancel, rounding can move a row of sums by any share."""
    identity = qmm.quantize_activations(torch.eye(case.weight.k, dtype=case.kernel.dtype, device=DEVICE), "fp8")
    w, rounded = qmm.dequantize(q, torch.float64), _multiplier(case, None)(identity, *packed, out_dtype=FP32).T.double()
    # E4M3 moves a value by up to a sixteenth, after fp16 has rounded its scale and offset.
    allowed = 2.0**-4 * w.abs() + 2.0**-9 * w.abs().amax(1, keepdim=True)
    assert ((rounded - w).abs() <= allowed).all(), "a weight moved by more than its rounding to E4M3"
    return rounded


def _check_product(case, q, packed):
    (buffer, a, bias), fusion, use = _inputs(case, q), _fusion(case), case.kernel.use
    before, given = buffer.clone(), qmm.quantize_activations(a, "fp8") if use in GIVEN_FP8 else a
    y, again = (_product(case, given, packed, bias, fusion) for _ in range(2))
    _assert_same_bits(buffer, before, "a, or what is around it, was written")
    assert y.dtype == case.kernel.out_dtype and y.isfinite().all(), "poison reached the result, or was left in it"
    if use == "fast":
        sums = qmm.dequantize(given, torch.float64) @ _rounded_weight(case, q, packed).T
        assert_fused_within_contract(y, sums if bias is None else sums + bias, PLAIN, None, error_bound(given, q, y))
    elif fusion:
        options = {"bias": bias, "out_dtype": torch.float64} | ({"ends": case.routing.ends} if case.routing else {})
        sums = (qmm.reference.grouped_matmul if case.routing else qmm.reference.matmul)(a, q, **options)
        assert_fused_within_contract(y, sums, fusion["epilogue"], fusion["residual"], error_bound(a, q, y))
    elif case.routing:
        assert_grouped_within_contract(y, a, q, case.routing, bias=bias)
    else:
        assert_within_contract(y, a, q, bias=bias)
    _assert_same_bits(y, again, "a repeat gave other bits")
    if use == "invariant":
        rows = torch.randperm(case.m)[: 1 + case.seed % case.m]
        _assert_same_bits(_multiplier(case, bias)(a[rows], *packed, config=OTHER_TILING), y[rows], "a row's bits moved")


def _check_gradient(case, q, packed):
    (_, a, bias), w = _inputs(case, q), qmm.reference.dequantize(q, torch.float64)
    grad = _placed(case.m, case.weight.n, a.dtype, case.a_layout)[1].copy_(torch.randn(case.m, case.weight.n))
    (got,) = torch.autograd.grad(_multiplier(case, bias)(a.requires_grad_(), *packed), a, grad)
    exact = torch.zeros_like(got, dtype=w.dtype)
    for rows, own in zip(case.routing.ranges, w, strict=True) if case.routing else [(slice(None), w)]:
        exact[rows] = grad[rows].double() @ own
    assert ((got - exact).norm(dim=1) <= error_bound(a, q, got) * exact.norm(dim=1)).all(), "the gradient is off"


def _check_layer(case, first):
    """The routing's counts become a router's shuffled choices, so a token often names one expert twice."""
    kernel, (experts, n, k) = case.kernel, first.shape
    torch.manual_seed(case.seed)
    stacks = first, _packed(kernel.kind, replace(case.weight, n=k, k=n // 2))[0]
    ids, weights = choices(case.routing.counts, 1 + case.seed % 8, (torch.int32, torch.int64)[case.seed >> 3 & 1])
    biases = [case.bias_dtype and activations(experts, size, dtype=case.bias_dtype) for size in (n, k)]
    inputs = activations(len(ids), k), ids, weights
    again, y = check_layer(*inputs, stacks, biases, SWIGLU, case.config, kernel.use == "layer")
    _assert_same_bits(y, again(), "a repeat gave other bits")


def check(case):
    """Raises `AssertionError` if the case fails."""
    q, packed = _packed(case.kernel.kind, case.weight)
    with pytest.MonkeyPatch.context() as patch:
        _choose_card(patch, case)
        if case.tail:
            force_tail(patch, case.tail)
        if case.kernel.use in LAYER_USES:
            _check_layer(case, q)
        else:
            (_check_gradient if case.kernel.use == "gradient" else _check_product)(case, q, packed)
