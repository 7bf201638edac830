import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qmm
from qmm.backends.conversions import Conversion
from qmm.formats import ACTIVATION_FORMATS, FORMATS
from qmm.ops import operands
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    FP32,
    Kind,
    activations,
    assert_same_activations,
    assert_widened,
    awkward_rows,
    seeds,
)

SCHEMES = [*((format, None) for format in ACTIVATION_FORMATS), ("fp8", 128), ("int8", 128)]


@pytest.mark.parametrize(("format", "group_size"), SCHEMES)
@settings(max_examples=12)
@given(
    m=st.integers(0, 5),
    k=st.integers(1, 400) | st.sampled_from([8192, 8300]),
    dtype=st.sampled_from([BF16, FP16, FP32]),
    exponent=st.sampled_from([0, 0, -10, 8, -125, 100]),
    calibrated=st.sampled_from([None, None, 0.013]),
    seed=seeds,
)
def test_the_kernel_has_the_references_bits(format, group_size, m, k, dtype, exponent, calibrated, seed):
    torch.manual_seed(seed)
    assert_the_references_bits(awkward_rows(m, k, dtype, exponent), format, calibrated, group_size=group_size)


@pytest.mark.parametrize(
    ("format", "group_size", "k"),
    [("fp8", None, 2100), ("int8", 128, 140), ("nvfp4", None, 140), ("mxfp4", None, 8300), ("mxfp8", 32, 33)],
)
def test_the_sparse_order_and_a_scale_a_token_have_the_references_bits(format, group_size, k):
    a = (torch.randn(3, k) * torch.randn(3, k).exp()).to(BF16)
    a[1, -1] = math.nan
    assert_the_references_bits(a, format, torch.rand(6)[::2] + 0.01, group_size=group_size, sparse=True)


def assert_the_references_bits(a, format, calibrated, **options):
    expected = qmm.reference.quantize_activations(a, format, global_scale=calibrated, **options)
    calibrated = calibrated.to(DEVICE) if isinstance(calibrated, torch.Tensor) else calibrated
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("QMM_BACKEND", "triton")
        got = qmm.quantize_activations(a.to(DEVICE), format, global_scale=calibrated, **options).to("cpu")
    assert_same_activations(got, expected)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize(("format", "group_size"), SCHEMES)
def test_tritons_values_are_the_references(format, group_size, sparse):
    a, scale = awkward_rows(4, 2100 if format == "nvfp4" else 139, BF16), torch.tensor(0.013) if sparse else None
    expected = qmm.reference.quantize_activations(a, format, group_size=group_size, global_scale=scale, sparse=sparse)
    for source, dtype, natural, own in ((a, BF16, True, scale), (expected, None, sparse, None)):
        conversion, own = Conversion(dtype, format, expected.group_size, natural, True), own and own.to(DEVICE)
        assert_widened(operands.convert(source.to(DEVICE), conversion, own, "triton").to("cpu"), expected)


@pytest.mark.parametrize(("format", "group_size"), SCHEMES)
def test_rows_are_independent_and_close(format, group_size):
    a = activations(2, 3, 300) * torch.logspace(-20, 20, 3, device=DEVICE, dtype=BF16)[:, None]
    x = qmm.dequantize(qmm.quantize_activations(a, format, group_size=group_size), torch.float64)
    assert ((x - a).norm(dim=-1) < 0.16 * a.double().norm(dim=-1)).all()
    assert torch.equal(
        x[1, 2], qmm.dequantize(qmm.quantize_activations(a[1, 2], format, group_size=group_size), torch.float64)
    )


def test_token_scales_follow_the_plain_rules():
    a = torch.randn(4, 64)
    scale = a.abs().amax(1, keepdim=True) / 448
    expected = (a / scale).to(torch.float8_e4m3fn).float() * scale
    assert torch.equal(qmm.dequantize(qmm.quantize_activations(a.to(DEVICE), "fp8")).cpu(), expected)
    calibrated = qmm.quantize_activations(a.to(DEVICE), "int8", global_scale=2.0**-7)
    assert torch.equal(qmm.dequantize(calibrated).cpu(), (a * 128).round().clamp(-128, 127) / 128)


@pytest.mark.parametrize(("format", "group_size"), SCHEMES)
def test_from_codes_means_what_a_weight_of_the_same_codes_does(format, group_size):
    q = Kind(format, group_size, FP32, global_scale="rows").random(6, 200)
    scales, tokens = q.scales.view(2, 3, -1), q.global_scale.view(2, 3)
    a = qmm.Activations.from_codes(
        format, q.codes.view(2, 3, 200), scales, group_size=group_size, global_scale=tokens, dtype=FP16
    )
    assert (a.shape, a.dtype, a.format) == ((2, 3, 200), FP16, format)
    torch.testing.assert_close(qmm.dequantize(a).view(6, 200), qmm.dequantize(q), rtol=2**-22, atol=0)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "mxfp8_e5m2"])
def test_an_invalid_code_spoils_its_row(format):
    q = Kind(format).random(3, 64)
    codes = q.codes.clone()
    codes[1, 7] = 0xFF if FORMATS[format].element.bits == 8 else 16
    values = qmm.dequantize(qmm.Activations.from_codes(format, codes, q.scales))
    assert values[1].isnan().all() and values[::2].isfinite().all()
