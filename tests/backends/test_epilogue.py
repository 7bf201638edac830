"""Activations, gates and residuals in every kernel. The sums are exact, so any error is the epilogue's own."""

import dataclasses

import pytest
import torch

import qmm
from qmm.backends.base import Target
from qmm.epilogue import ACTIVATIONS
from tests import model
from tests.exact import sizes, small_activations, small_weight
from tests.support import BF16, DEVICE, FP16, FP32, HAS_GPU, Kind, Routing, plan_for, stacked
from tests.tilings import DRAINED, EPILOGUES, MMA, cute, name, wgmma

pytestmark = pytest.mark.small
SWIGLU, REGLU = qmm.Epilogue("silu", gated=True), qmm.Epilogue("relu", gated=True, limit=40)
FOUR_FEATURES = wgmma(48, 256, 8, 3)  # A thread has two neighbouring gates, which share a reciprocal.
KERNELS = [pytest.param(*x, marks=[pytest.mark.cute] * (x[2].kernel != "dot")) for x in EPILOGUES]


def backend_of(arch, config, patch):
    if arch != "sm_90":
        model.install(patch, arch)
    return {"backend": "triton" if config.kernel == "dot" else "cute", "config": config}


def in_a_rim(values, shift):
    """A copy with NaN all round it, whose rows start `shift` elements off their alignment, and the whole buffer."""
    buffer = values.new_full((values.shape[0] + 2, values.shape[1] // 8 * 8 + 32), torch.nan)
    return buffer[1:-1, 8 + shift :][:, : values.shape[1]].copy_(values), buffer


def integers(*shape, dtype):
    return torch.randint(-99, 99, shape).to(DEVICE, dtype)


@pytest.mark.parametrize(("arch", "kind", "config"), KERNELS, ids=name)
@pytest.mark.parametrize(
    ("epilogue", "dtype"), [(REGLU, BF16), (None, FP32), (None, BF16)], ids=["gated", "fp32-residual", "residual"]
)
@pytest.mark.small(every=4)
def test_every_kernel_rounds_once(arch, kind, config, epilogue, dtype, monkeypatch):
    """First in place with aligned rows, then with a ragged N and a residual of its own."""
    (m, n, k), options = sizes(config), backend_of(arch, config, monkeypatch)
    for shift in (0, 1):
        q = small_weight(kind, n := n - 2 * shift + 8 * (n % 16 == 8), k).to(DEVICE)
        a, bias, width = small_activations(q, m, BF16), integers(n, dtype=BF16), n // 2 if epilogue else n
        residual, _ = in_a_rim(integers(m, width, dtype=dtype), shift)
        out, buffer = in_a_rim(residual.to(BF16), 0)
        fused = {"bias": bias, "epilogue": epilogue, "residual": out if dtype == BF16 and not shift else residual}
        exact = qmm.reference.matmul(a, q, **fused, out_dtype=torch.float64)
        assert (exact.float() == exact).all() and (exact.to(BF16) != exact).any()
        y = qmm.matmul(a, *qmm.pack(q), **fused, out=out, **options)
        torch.testing.assert_close(y, exact.to(BF16), rtol=0, atol=0)
        assert buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), DRAINED, ids=name)
@pytest.mark.parametrize(
    ("epilogue", "k", "is_grouped"), [(None, 120, False), (REGLU, 384, False), (None, 256, True)], ids=name
)
@pytest.mark.small(every=7)
def test_outputs_that_leave_through_the_ring(kind, config, epilogue, k, is_grouped, monkeypatch):
    """One SM takes every tile, so the ring goes round. Under a short K it holds several tiles at once."""
    plan_for(monkeypatch, dataclasses.replace(Target.named("sm_90"), processors=1))
    routing, n = Routing((config.tile_m + 11, 0, 5), tail=2), (3 if HAS_GPU else 1) * config.tile_n + 16
    q = stacked([small_weight(kind, n, k, seed) for seed in range(3)]) if is_grouped else small_weight(kind, n, k)
    q, ends = q.to(DEVICE), [routing.ends] * is_grouped
    a = small_activations(q, routing.m, BF16)
    out, buffer = in_a_rim(integers(routing.m, n >> bool(epilogue), dtype=BF16), 0)
    product, fused = "grouped_matmul" if is_grouped else "matmul", {"epilogue": epilogue, "residual": out}
    exact = getattr(qmm.reference, product)(a, q, *ends, **fused, out_dtype=torch.float64)
    getattr(qmm, product)(a, *qmm.pack(q), *ends, **fused, out=out, backend="cute", config=config)
    torch.testing.assert_close(out, exact.to(BF16), rtol=0, atol=0)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.gpu
@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), DRAINED, ids=name)
def test_tma_touches_nothing_before_a_residual_or_an_output(kind, config):
    """Rows are so far apart that a tile's worth of them before the first is unmapped memory."""
    q = small_weight(kind, 128, 256).to(DEVICE)
    a, out = small_activations(q, 2, BF16), torch.empty_strided((2, 128), (2**27, 1), dtype=BF16, device=DEVICE)
    exact = qmm.reference.matmul(a, q, residual=out.copy_(integers(2, 128, dtype=BF16)), out_dtype=torch.float64)
    qmm.matmul(a, *qmm.pack(q), residual=out, out=out, backend="cute", config=config)
    torch.testing.assert_close(out, exact.to(BF16), rtol=0, atol=0)


@pytest.mark.parametrize(("arch", "kind", "config"), [KERNELS[i] for i in (0, 2, 4, 6, 8, 9)], ids=name)
@pytest.mark.parametrize("has_residual", [False, True])
@pytest.mark.small(every=5)
def test_experts(arch, kind, config, has_residual, monkeypatch):
    (m, n, k), options = sizes(config), backend_of(arch, config, monkeypatch)
    routing, q = Routing((3, 0, m), tail=2), stacked([small_weight(kind, n, k, seed) for seed in range(3)]).to(DEVICE)
    a, residual = small_activations(q, routing.m, BF16), integers(routing.m, n // 2, dtype=FP16)
    fused = {"bias": integers(3, n, dtype=BF16), "epilogue": REGLU, "residual": residual if has_residual else None}
    exact = qmm.reference.grouped_matmul(a, q, routing.ends, **fused, out_dtype=torch.float64)
    out, buffer = in_a_rim(torch.ones_like(exact, dtype=BF16), 0)
    qmm.grouped_matmul(a, *qmm.pack(q), routing.ends, **fused, out=out, **options)
    torch.testing.assert_close(out, exact.to(BF16), rtol=0, atol=0)
    assert (out[-2:] == residual[-2:] * has_residual).all() and buffer.isnan().sum() == buffer.numel() - out.numel()


@pytest.mark.parametrize(("backend", "config"), [("triton", None), cute(MMA), cute(FOUR_FEATURES)], ids=name)
@pytest.mark.parametrize(
    "epilogue",
    [
        *(qmm.Epilogue(activation) for activation in ACTIVATIONS if activation != "gpt_oss"),
        *(SWIGLU, qmm.Epilogue(gated=True), qmm.Epilogue("gpt_oss", gated=True, limit=7.0)),
    ],
    ids=name,
)
def test_each_activation_over_its_range(backend, config, epilogue):
    """With zeros for `a`, the bias is the sums."""
    extremes = torch.tensor([0.0, 1e-20, 100, -100, 1e4, -1e4, -1e15, torch.nan, 1.0, 0.0]).repeat_interleave(2)
    ordinary = torch.linspace(-12, 12, 236)[torch.randperm(236)]
    bias = torch.cat((ordinary, extremes, torch.tensor([1, torch.nan]))).to(DEVICE)
    q, a = Kind("int4").random(258, 128), torch.zeros(2, 128, dtype=BF16, device=DEVICE)
    fused = {"bias": bias, "epilogue": epilogue, "out_dtype": FP32}
    y = qmm.matmul(a, *qmm.pack(q), **fused, backend=backend, config=config)
    torch.testing.assert_close(y, qmm.reference.matmul(a, q, **fused), rtol=1e-5, atol=1e-6, equal_nan=True)


@pytest.mark.cute
@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_a_gate_does_not_depend_on_its_neighbour(activation):
    """Every pair of these values comes side by side. A huge `up` shows a sigmoid that is tiny but wrong."""
    values = torch.tensor([-1e15, -100, -80, -45, -9, -1, 0, 3, 100, 1e15, torch.inf, -torch.inf, torch.nan])
    gates = torch.cartesian_prod(values, values).flatten()
    bias = torch.stack((gates, torch.full_like(gates, 1e20)), 1).flatten().to(DEVICE)
    packed, a = qmm.pack(Kind("int4").random(len(bias), 128)), torch.zeros(1, 128, dtype=BF16, device=DEVICE)
    fused = {"bias": bias, "epilogue": qmm.Epilogue(activation, gated=True), "out_dtype": FP32, "backend": "cute"}
    alone, paired, invariant = (
        qmm.matmul(a, *packed, **fused, config=config, batch_invariant=is_invariant)
        for config, is_invariant in ((wgmma(16, 64, 4, 3), True), (FOUR_FEATURES, False), (FOUR_FEATURES, True))
    )
    torch.testing.assert_close(paired, alone, rtol=1e-6, atol=0, equal_nan=True)
    torch.testing.assert_close(invariant, alone, rtol=0, atol=0, equal_nan=True)
