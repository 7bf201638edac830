"""Running one case, with poison around every operand."""

import functools
from dataclasses import replace

import pytest
import torch

import qmm
from qmm.backends import verified
from qmm.backends.base import Target
from qmm.formats import round_up
from tests import model
from tests.stress.kernels import HOPPER
from tests.support import (
    DEVICE,
    activations,
    assert_grouped_within_contract,
    assert_within_contract,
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


@functools.lru_cache(maxsize=1)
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


def _product(case, a, packed, bias):
    kernel, shape = case.kernel, (case.m, case.weight.n)
    multiply = functools.partial(qmm.grouped_matmul, ends=case.routing.ends) if case.routing else qmm.matmul
    options = {"bias": bias, "backend": kernel.backend, "config": case.config}
    buffer, out = _placed(*shape, kernel.out_dtype, case.out_layout)
    if case.out_layout == "own":
        del buffer, out  # the allocator hands this memory out again
        return multiply(a, *packed, out_dtype=kernel.out_dtype, **options)
    y = multiply(a, *packed, out=out, **options).clone(memory_format=torch.contiguous_format)
    out.view({2: torch.int16, 4: torch.int32}[out.itemsize]).fill_(-1)
    assert (buffer.view(torch.uint8) == _POISON).all(), "something was written outside out"
    return y


def check(case):
    """Raises `AssertionError` if the case fails."""
    q, packed = _packed(case.kernel.kind, case.weight)
    buffer, a, bias = _inputs(case, q)
    before = buffer.clone()
    with pytest.MonkeyPatch.context() as patch:
        _choose_card(patch, case)
        y, again = (_product(case, a, packed, bias) for _ in range(2))
    assert torch.equal(buffer.view(torch.uint8), before.view(torch.uint8)), "a, or what is around it, was written"
    assert y.dtype == case.kernel.out_dtype and y.isfinite().all(), "poison reached the result, or was left in it"
    if case.routing:
        assert_grouped_within_contract(y, a, q, case.routing, bias=bias)
    else:
        assert_within_contract(y, a, q, bias=bias)
    assert torch.equal(y.flatten().view(torch.uint8), again.flatten().view(torch.uint8)), "a repeat gave other bits"
