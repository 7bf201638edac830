"""`precision="fast"` and `batch_invariant=True`."""

import pytest
import torch

import qmm
from qmm.formats import BLOCK
from qmm.layouts.rows import NARROW
from qmm.nn import Experts
from tests.support import (
    BF16,
    DEVICE,
    FP32,
    Kind,
    Routing,
    activations,
    assert_within_contract,
    meta_call,
    meta_ends,
    quantize_on_the_reference,
)
from tests.tilings import FAST, name, wgmma

UNPROMOTED, ROUNDED = "FP8 sums are not promoted to fp32", "weights are rounded to FP8"
# Triton's interpreter adds in NumPy's order, which depends on the tile.
ON_A_GPU = [pytest.param("cute", marks=pytest.mark.cute), pytest.param("triton", marks=pytest.mark.gpu)]


@pytest.mark.parametrize(
    ("format", "act", "group_size", "m", "arch", "instead", "gives_up"),
    [
        ("int4", "fp8", None, 16, "sm_90", "none", ()),
        ("int4", "fp8", None, 256, "sm_90", "none", ()),
        ("int4", "fp8", None, 512, "sm_90", None, (UNPROMOTED, ROUNDED)),
        ("fp8", "fp8", None, 512, "sm_90", None, (UNPROMOTED,)),
        ("fp8", "fp8", BLOCK, 512, "sm_90", None, ()),
        ("nvfp4", "nvfp4", None, 512, "sm_90", "fp8", (UNPROMOTED, ROUNDED)),
        ("nvfp4", "nvfp4", None, 512, "sm_120", None, ()),
        ("mxfp4", "mxfp8", None, 512, "sm_80", "none", ()),
        ("int8", "int8", None, 512, "sm_90", None, ()),
        ("nvfp4", "int8", None, 512, "sm_90", "none", ()),
        ("int4", None, None, 512, "sm_90", None, ()),
    ],
)
def test_a_plan_says_what_it_gives_up(format, act, group_size, m, arch, instead, gives_up, with_compiler, monkeypatch):
    call = meta_call(format, m, 4096, 4096, group_size, act)
    exact, fast = qmm.explain(*call, arch=arch), qmm.explain(*call, arch=arch, precision="fast")
    assert (exact.act, exact.gives_up) == (None, ()) and "fast" not in str(exact)
    assert (fast.backend, fast.act, fast.gives_up) == ("cute", instead, gives_up)
    assert str(fast).count("fast: ") == bool(instead) + len(gives_up)
    monkeypatch.setenv("QMM_PRECISION", "fast")
    assert qmm.explain(*call, arch=arch) == fast and qmm.explain(*call, arch=arch, precision="exact") == exact


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "config"), FAST, ids=name)
@pytest.mark.small(first=3)
def test_fast_kernels_round_each_weight_once(kind, config, monkeypatch):
    """Each token picks one column, so the result is that column as the MMA had it."""
    quantize_on_the_reference(monkeypatch)
    q, columns = kind.random(config.tile_n + 6, 272), torch.randperm(272)[: config.tile_m + 3]
    a = qmm.quantize_activations(torch.eye(272)[columns].to(DEVICE, BF16), "fp8")
    y = qmm.matmul(a, *qmm.pack(q), act="fp8", precision="fast", backend="cute", config=config, out_dtype=FP32)
    w = qmm.dequantize(q)
    step = (w.abs() + 2.0**-9 * w.abs().amax(1, keepdim=True)) * (2.0**-4 + 2.0**-9)  # Half of E4M3's, and fp16's.
    is_exact = kind.format in ("fp8", "int4_fp8", "mxfp4") or kind.group_size == "channel"
    assert ((y.T - w[:, columns]).abs() <= step[:, columns] * (2.0**-16 if is_exact else 1)).all()


@pytest.mark.cute
@pytest.mark.small
def test_a_group_of_zeros_stays_zero_under_any_scale(monkeypatch):
    quantize_on_the_reference(monkeypatch)
    q = Kind("int4").random(64, 256)
    q.codes[:, 128:], q.scales[:, 1] = 8, q.scales[:, 0] * torch.arange(-32, 32, device=DEVICE).exp2()
    a = qmm.quantize_activations(torch.eye(256)[128::4].to(DEVICE, BF16), "fp8")
    assert not qmm.matmul(a, *qmm.pack(q), precision="fast", backend="cute", config=wgmma(32, 64, 4, 3)).any()


@pytest.mark.cute
@pytest.mark.parametrize("config", [wgmma(32, 64, 4, 3), wgmma(224, 128, 8, 5), wgmma(64, 256, 8, 3, 2)], ids=name)
@pytest.mark.parametrize(("lowest", "is_narrow"), [(116, True), (115, False), (20, False)])
@pytest.mark.small(first=3)
def test_mxfp4_by_fp8_is_exact_whatever_its_scales_span(lowest, is_narrow, config, monkeypatch):
    """Each row's largest value is 6 times 2^3. One group is all zeros, under a scale far beyond that."""
    quantize_on_the_reference(monkeypatch)
    q = Kind("mxfp4").random(config.tile_n - 6, 288)
    q.scales.random_(lowest, 131)
    q.scales[:, :3], q.codes[:, 0], q.codes[:, 64:96] = torch.tensor([130, lowest, 136]), 7, 0
    columns, packed = torch.randperm(288)[: config.tile_m - 3], qmm.pack(q)
    a = qmm.Activations.from_codes(
        "fp8",
        (0x38 * torch.eye(288)[columns]).to(DEVICE, torch.uint8),
        torch.ones_like(columns[:, None], dtype=FP32, device=DEVICE),
    )
    plan = qmm.explain(a, *packed, backend="cute", config=config, out_dtype=FP32)
    assert not plan.emulated and (packed[1]._foldable.item() == NARROW) == is_narrow
    y = qmm.matmul(a, *packed, backend="cute", config=config, out_dtype=FP32)
    assert torch.equal(y.T, qmm.dequantize(q)[:, columns])


@pytest.mark.parametrize("backend", ON_A_GPU)
@pytest.mark.parametrize("is_narrow", [False, True])
@pytest.mark.parametrize(
    ("format", "act"), [("int4", "fp8"), ("fp8", "fp8"), ("nvfp4", "fp8"), ("nvfp4", "nvfp4"), ("mxfp4", "mxfp8")]
)
def test_fast_costs_little_accuracy_on_gaussian_data(format, act, is_narrow, backend):
    """So small a product keeps 16-bit activations, unless it is to be batch-invariant."""
    q, a = qmm.quantize(torch.randn(256, 4096, device=DEVICE), format, act=act), activations(200, 4096)
    wanted = qmm.reference.matmul(a, q, act="none", out_dtype=torch.float64)
    fast = qmm.matmul(a, *qmm.pack(q), precision="fast", batch_invariant=is_narrow, backend=backend)
    assert (fast - wanted).norm() <= 1.6 * (qmm.reference.matmul(a, q) - wanted).norm()


@pytest.mark.parametrize("compiled", [False, True])
def test_fast_leaves_few_rows_in_16_bits(compiled, monkeypatch):
    q, a = Kind("int4", act="fp8").random(64, 128), activations(3, 128)
    multiply = torch.compile(qmm.matmul, backend="aot_eager", fullgraph=True) if compiled else qmm.matmul
    packed, options = qmm.pack(q), {"backend": "triton"}
    assert_within_contract(multiply(a, *packed, precision="fast", **options), a, q, act="none")
    assert_within_contract(multiply(a, *packed, **options), a, q)
    monkeypatch.setenv("QMM_PRECISION", "fast")
    assert_within_contract(multiply(a, *packed, **options), a, q, act="none")
    assert_within_contract(multiply(a, *packed, batch_invariant=True, **options), a, q)
    given = qmm.quantize_activations(a, "fp8")
    assert_within_contract(multiply(given, *packed, **options), given, q)


@pytest.mark.parametrize("backend", ["cute", "triton"])
@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    "weight", [{"format": "int4"}, {"format": "int4", "sparse": True}, {"format": "fp8", "act": "fp8"}], ids=str
)
def test_an_invariant_plan_adds_in_one_order_at_every_m(weight, arch, backend, with_compiler):
    orders = set()
    for m in (1, 16, 24, 100, 700, 5000):
        call = meta_call(m=m, n=1024, k=8192, **weight)
        plan = qmm.explain(*call, arch=arch, backend=backend, batch_invariant=True, precision="fast")
        config = plan.config
        orders.add((plan.kernel, plan.act, config.split_k, config.warps if plan.kernel == "mma" else None))
    assert len(orders) == 1 and orders.pop()[2] == 1


def test_bad_options_are_named(with_compiler, monkeypatch):
    call = meta_call("int4", 4, 256, 1024)
    for options, message in [
        ({"precision": "quick"}, "precision must be 'exact' or 'fast'"),
        ({"batch_invariant": "yes"}, "batch_invariant must be"),
        ({"batch_invariant": True, "config": wgmma(16, 64, 4, 4, 2)}, "split_k must be 1 .* to be batch-invariant"),
    ]:
        with pytest.raises((ValueError, qmm.UnsupportedError), match=message):
            qmm.explain(*call, arch="sm_90", **options)
    for variable in ("QMM_BATCH_INVARIANT", "QMM_PRECISION"):
        monkeypatch.setenv(variable, "maybe")
        with pytest.raises(ValueError, match=f"{variable} must be"):
            qmm.explain(*meta_call("int4", 4, 256, 1024, experts=2), ends=meta_ends(2))


_INVARIANT = [
    (Kind("int4"), "exact"),
    (Kind("fp8", BLOCK, FP32, act="fp8"), "exact"),
    (Kind("int4", act="fp8"), "fast"),
]
_TOKENS = (1, 2, 9, 16, 33, 100, 257, 1100, 5000)


@pytest.mark.parametrize("backend", ON_A_GPU)
@pytest.mark.parametrize(("kind", "precision"), _INVARIANT, ids=name)
def test_a_row_keeps_its_bits_in_any_batch(kind, precision, backend):
    """The output is fp32, where one addition in another order would show."""
    packed, a, bias = qmm.pack(kind.random(1024, 1152)), activations(5000, 1152), activations(1024)
    options = {"bias": bias, "precision": precision, "backend": backend, "batch_invariant": True, "out_dtype": FP32}
    whole = qmm.matmul(a, *packed, **options)
    for m in _TOKENS:
        rows = torch.randperm(5000)[:m]
        assert torch.equal(qmm.matmul(a[rows], *packed, **options), whole[rows]), m


@pytest.mark.parametrize("backend", ON_A_GPU)
def test_a_grouped_row_keeps_its_bits_under_any_routing(backend):
    packed, a = qmm.pack(Kind("int4").stack(3, 256, 1152)), activations(900, 1152)
    options = {"backend": backend, "batch_invariant": True, "out_dtype": FP32}
    whole = qmm.grouped_matmul(a, *packed, Routing((0, 900, 0)).ends, **options)
    for routing in (Routing((0, 1, 0)), Routing((5, 20, 7), 3), Routing((600, 77, 223))):
        rows, own = torch.randperm(900)[: routing.m], routing.ranges[1]
        assert torch.equal(qmm.grouped_matmul(a[rows], *packed, routing.ends, **options)[own], whole[rows[own]])


@pytest.mark.parametrize("backend", ["reference", *ON_A_GPU])
@torch.no_grad()
def test_a_token_keeps_its_bits_in_an_expert_layer(backend, monkeypatch):
    monkeypatch.setenv("QMM_BATCH_INVARIANT", "1")
    monkeypatch.setenv("QMM_BACKEND", backend)
    counts = (1, 2, 9) if backend == "reference" else (1, 2, 9, 100, 1100)
    layer, most = Experts(Kind("int4").stack(16, 256, 384), Kind("int4").stack(16, 384, 128)), counts[-1]
    inputs = activations(most, 384), torch.randint(-1, 16, (most, 2)).to(DEVICE), activations(most, 2, dtype=FP32)
    whole = layer(*inputs)
    for m in counts:
        rows = torch.randperm(most)[:m]
        assert torch.equal(layer(*(x[rows] for x in inputs)), whole[rows]), m
