"""Pairs that a card has no MMA for, on the weight-only kernels."""

import pytest
import torch

import qmm
from qmm.layouts.packing import describe
from qmm.ops.checks import resolve_act
from tests import model
from tests.layer import check_layer
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    Kind,
    Routing,
    activations,
    assert_within_contract,
    awkward_rows,
    check_grouped,
    guarded_matmul,
    meta_call,
    quantize_on_the_reference,
)
from tests.tilings import MMA, QUANTIZING, READING_CODES, cute, few_rows, multistage, name, wgmma

NVFP4, DOT = Kind("nvfp4", global_scale="rows", act="nvfp4"), qmm.Config(kernel="dot", tile_m=16, tile_n=64, split_k=1)
DENSE = [
    ("triton", NVFP4, DOT),
    cute(NVFP4, MMA),
    cute(NVFP4, wgmma(16, 64, 4, 3, 2)),
    cute(NVFP4, multistage(32, 64, 4, 3, 2)),
    cute(Kind("mxfp4", act="mxfp8"), wgmma(144, 64, 4, 3)),
    cute(Kind("int4", 64, group_index="even", act="int8"), multistage(32, 128, 4, 3)),
    cute(Kind("fp8", (128, 128), FP32, act="fp8"), MMA),
    cute(Kind("int8", 32, sparse=True, act="mxfp8"), MMA),
    cute(Kind("int4", sparse=True, act="fp8"), wgmma(32, 64, 4, 3)),
]


def uneven_rows(m, k, dtype=BF16):
    """Rows of different sizes, so that a token's scale in the wrong place shows."""
    return activations(m, k, dtype=dtype) * torch.randint(-4, 4, (m, 1), device=DEVICE).exp2().to(dtype)


@pytest.mark.small(first=4)
@pytest.mark.parametrize(("backend", "kind", "config"), DENSE, ids=name)
def test_every_kernel_scales_each_token(backend, kind, config):
    q, a, bias = kind.random(70, 268), uneven_rows(config.tile_m + 3, 268, FP16), activations(70)
    packed, options = qmm.pack(q), {"backend": backend, "config": config}
    assert qmm.explain(a, *packed, arch="sm_90", out_dtype=FP32, **options).emulated
    a[1, 266] = torch.inf
    y, sound = guarded_matmul(a, packed, FP32, bias=bias, **options), torch.arange(len(a), device=DEVICE) != 1
    assert y[1].isnan().all()
    assert_within_contract(y[sound], a[sound], q, bias=bias)


@pytest.mark.small
@pytest.mark.parametrize(("backend", "kind", "config"), DENSE[:2], ids=name)
@pytest.mark.parametrize("sparse", [False, True])
def test_given_activations_in_either_order(backend, kind, config, sparse):
    q, a = kind.random(64, 140), uneven_rows(3, 140)
    given = qmm.reference.quantize_activations(a, "nvfp4", sparse=sparse)
    y = qmm.matmul(given, *qmm.pack(q), out_dtype=FP32, backend=backend, config=config)
    assert_within_contract(y, given, q)
    assert sparse or torch.equal(y, qmm.matmul(a, *qmm.pack(q), out_dtype=FP32, backend=backend, config=config))


@pytest.mark.cute
@pytest.mark.small(first=4)
@pytest.mark.parametrize(("arch", "kind", "tile_m", "dtype"), QUANTIZING, ids=name)
@pytest.mark.parametrize("calibrated", [False, True])
def test_quantizing_inside_the_product_gives_the_same_bits(arch, kind, tile_m, dtype, calibrated, monkeypatch):
    """The result has the bits of a product that is given the reference's quantized activations."""
    if arch != "sm_90":
        model.install(monkeypatch, arch)
    q, scale = kind.random(38, 2300), 0.03 if calibrated and kind.act in ("fp8", "int8", "nvfp4") else None
    q = q._replace(act_scale=scale and torch.tensor(scale, device=DEVICE))
    a = torch.cat((uneven_rows(2, 2300, dtype), awkward_rows(5, 2300, dtype).to(DEVICE)))
    a[2, 2299], options = torch.inf, {"backend": "cute", "config": few_rows(tile_m), "out_dtype": FP32}
    group = resolve_act(describe(q), None, None)[1]
    given = qmm.reference.quantize_activations(a, kind.act, group_size=group, global_scale=scale, sparse=kind.sparse)
    assert qmm.explain(a, *qmm.pack(q), **options).quantizes
    y, wanted = (qmm.matmul(x, *qmm.pack(q), **options) for x in (a, given))
    assert y[2].isnan().all() and y[:2].isfinite().all()
    torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cute
@pytest.mark.small(first=3)
@pytest.mark.parametrize(("kind", "config"), READING_CODES, ids=name)
def test_given_fp8_codes_get_the_bits_of_the_call_that_quantizes(kind, config):
    q, a = kind.random(38, 1100), uneven_rows(config.tile_m + 3, 1100)
    a[1, 1099], options = torch.inf, {"backend": "cute", "config": config, "out_dtype": FP32}
    given = qmm.reference.quantize_activations(a, "fp8")
    assert qmm.explain(given, *qmm.pack(q), arch="sm_90", **options)._reads_codes
    y, wanted = (qmm.matmul(x, *qmm.pack(q), **options) for x in (given, a))
    assert y[1].isnan().all()
    torch.testing.assert_close(y, wanted, rtol=0, atol=0, equal_nan=True)


@pytest.mark.cute
@pytest.mark.small
def test_every_fp8_code_is_widened_exactly():
    codes = torch.arange(256, dtype=torch.uint8, device=DEVICE)
    codes = codes.masked_fill(codes & 0x7F == 0x7F, 0).view(2, 128)
    q = qmm.quantize(7 * torch.eye(128, dtype=BF16, device=DEVICE), "fp8")
    given = qmm.Activations.from_codes("fp8", codes, None)
    y = qmm.matmul(given, *qmm.pack(q), backend="cute", config=few_rows(2), out_dtype=FP32)
    assert torch.equal(y, 7 * codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_120"])
@pytest.mark.parametrize(
    ("format", "act"), [("nvfp4", "nvfp4"), ("mxfp4", "mxfp8"), ("fp8", "fp8"), ("int4", "int8"), ("int4", "fp8")]
)
@pytest.mark.parametrize("m", [1, 4])
def test_a_few_tokens_take_one_launch(arch, format, act, m, with_compiler):
    plan = qmm.explain(*meta_call(format, m, 4096, 4096, act=act), arch=arch)
    assert plan.quantizes == (arch != "sm_90" or format == "int4")
    assert plan.config.split_k == 1 or (arch, format) == ("sm_90", "fp8")


@pytest.mark.small(first=1)
@pytest.mark.parametrize(
    ("backend", "config"), [cute(MMA), cute(few_rows(2)), cute(wgmma(16, 64, 4, 3)), cute(multistage(16, 64, 4, 3))]
)
def test_a_stack(backend, config):
    check_grouped(NVFP4, Routing((17, 0, 2), 1), 70, 140, act="nvfp4", backend=backend, config=config)


@pytest.mark.small(first=3)
@pytest.mark.parametrize(
    ("backend", "config", "is_sorted"),
    [
        cute(few_rows(2, 8), False),
        cute(MMA, False),
        cute(wgmma(16, 64, 4, 3), True),
        cute(MMA, True),
        ("triton", DOT, True),
        ("triton", DOT, False),
    ],
    ids=name,
)
def test_an_expert_layer(backend, config, is_sorted, monkeypatch):
    quantize_on_the_reference(monkeypatch)
    ids = torch.tensor([[2, 0], [-1, 2], [0, 3]], device=DEVICE)
    stacks, weights = (NVFP4.stack(3, 96, 64), NVFP4.stack(3, 64, 48, 3)), torch.rand(3, 2, device=DEVICE)
    biases = [activations(*q.shape[:2]) for q in stacks]
    check_layer(uneven_rows(3, 64), ids, weights, stacks, biases, qmm.Epilogue("silu", gated=True), config, is_sorted)


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize("m", [1, 16, 300, 4096])
def test_a_lacking_pair_takes_the_weight_only_tile(arch, m, with_compiler):
    call = meta_call("nvfp4", m, 4096, 4096, act="nvfp4")
    pair, plain = (qmm.explain(*call, act=act, arch=arch) for act in (None, "none"))
    assert (pair.backend, pair.emulated, pair.config) == ("cute", True, plain.config)


@pytest.mark.parametrize("precision", ["exact", "fast"])
def test_a_large_int4_fp8_weight_stays_on_fp8_mmas_at_decode(precision, with_compiler):
    calls = (meta_call("int4_fp8", 1, n, 4096, act="fp8") for n in (6144, 1024))
    large, small = (qmm.explain(*call, arch="sm_90", precision=precision) for call in calls)
    assert (large.kernel, large.emulated, large.act, small.kernel) == ("wgmma", False, None, "mma")


def test_few_fp8_rows_go_to_mma_unless_they_must_be_invariant(with_compiler):
    def emulated(m, format="int4", **options):
        return qmm.explain(*meta_call(format, m, 4096, 4096, act="fp8"), arch="sm_90", **options).emulated

    assert emulated(1) and not emulated(64) and not emulated(1, batch_invariant=True)
    assert not emulated(1, config=qmm.Config(kernel="wgmma")) and not emulated(1, "fp8")
