"""Backend choice, configs and errors."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qmm
from qmm.formats import FORMATS
from tests.support import DEVICE, FP16, FP32, HAS_GPU, Kind, activations, meta_call, ones

CODES = torch.zeros(4, 256, dtype=torch.uint8)
SCALES = torch.ones(4, 2)
BYTES = torch.ones(4, 16, dtype=torch.uint8)


@pytest.fixture
def packed():
    return qmm.pack(Kind("int4").random(64, 128))


def test_the_variable_is_read_at_each_call_and_the_argument_wins(packed, monkeypatch):
    a = ones(1, 128, dtype=FP32)  # which only the reference takes
    assert qmm.matmul(a, *packed).dtype == FP32
    monkeypatch.setenv("QMM_BACKEND", "TriTon")
    with pytest.raises(qmm.UnsupportedError, match=r"triton backend cannot serve.*got torch.float32"):
        qmm.matmul(a, *packed)
    assert qmm.explain(a, *packed, backend="Reference").backend == "reference"
    monkeypatch.setenv("QMM_BACKEND", "marlin")
    with pytest.raises(ValueError, match="QMM_BACKEND must be 'auto', 'cute', 'triton' or 'reference', got 'marlin'"):
        qmm.matmul(a, *packed)


def test_auto_takes_the_fastest_and_says_why(with_compiler):
    call = meta_call("int4", 1, 4096, 4096)
    plans = {arch: qmm.explain(*call, arch=arch) for arch in ("sm_90a", "sm_100", "gfx942", "cpu")}
    assert [plan.backend for plan in plans.values()] == ["cute", "triton", "triton", "reference"]
    assert plans["sm_90a"].passed_over == {} and "got sm_100" in plans["sm_100"].passed_over["cute"]
    assert list(plans["cpu"].passed_over) == ["cute", "triton"]
    assert qmm.explain(*meta_call("int4", 4096, 4096, 4096), arch="sm_90").kernel == "wgmma"
    with pytest.raises(qmm.UnsupportedError, match="needs a GPU of sm_80"):
        qmm.explain(*call, arch="sm_100", backend="cute")


def test_explain_says_what_is_emulated(with_compiler):
    def plan(format, act, arch):
        found = qmm.explain(*meta_call(format, 64, 256, 256), act=act, arch=arch)
        return found.backend, found.kernel, found.emulated

    assert plan("nvfp4", "nvfp4", "sm_90") == ("cute", "wgmma", True)
    assert plan("nvfp4", "nvfp4", "sm_120") == ("triton", "dot_scaled", False)
    assert plan("fp8", "fp8", "sm_80") == ("cute", "multistage", True)
    assert plan("fp8", "fp8", "sm_89") == ("cute", "multistage", False)
    assert plan("fp8", "fp8", "sm_100") == ("triton", "dot", False)
    assert plan("fp8", "fp8", "sm_90") == ("cute", "wgmma", False)


@pytest.mark.skipif(HAS_GPU, reason="needs a machine without a GPU")
def test_a_named_backend_never_falls_back(packed):
    with pytest.raises(qmm.UnsupportedError, match=r"cute backend cannot serve this call: it needs a GPU of"):
        qmm.matmul(ones(1, 128), *packed, backend="cute")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (qmm.Config(tile_m=12), "tile_m must be .* got 12"),
        (qmm.Config(tile_k=256), "tile_k must be 128"),
        (qmm.Config(kernel="dot"), "kernel must be 'mma', 'multistage' or 'wgmma'"),
        (qmm.Config(tile_m=256, tile_n=128, stages=8), r"needs [\d,]+ bytes of shared memory, and 232,448 are"),
        (qmm.Config(tile_m=256, tile_n=256, warps=8), "registers a thread"),
        (qmm.Config(kernel="wgmma", split_k=9), "split_k must be"),
    ],
    ids=str,
)
def test_a_config_that_cannot_work_is_refused_and_selects_no_other_backend(with_compiler, config, message):
    with pytest.raises(qmm.UnsupportedError, match=f"cute backend cannot serve this call: .*{message}"):
        qmm.explain(*meta_call("int4", 300, 4096, 4096), arch="sm_90", config=config)


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=15)
@given(m=st.integers(0, 40) | st.integers(1, 10**5), n=st.integers(1, 3000), k=st.integers(1, 3000), data=st.data())
def test_every_shape_has_a_plan_that_can_be_forced(with_compiler, format, m, n, k, data):
    call, arch = meta_call(format, m, n, k), data.draw(st.sampled_from(["sm_80", "sm_89", "sm_90", "sm_120", "gfx942"]))
    plan = qmm.explain(*call, arch=arch)
    assert plan.backend == ("triton" if arch == "gfx942" else "cute")
    assert qmm.explain(*call, arch=arch, config=plan.config) == plan


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda p: qmm.matmul(ones(1, 100), *p), ValueError, r"a must have shape \[..., 128\].*got \[1, 100\]"),
        (lambda p: qmm.matmul(ones(), *p), ValueError, "a must have shape"),
        (lambda p: qmm.matmul(ones(1, 128).int(), *p), TypeError, "a must have dtype .*got torch.int32"),
        (lambda p: qmm.matmul([1.0] * 128, *p), TypeError, "a must be a torch.Tensor, got list"),
        (lambda p: qmm.matmul(ones(1, 128).to("meta"), *p), ValueError, f"a must be on {DEVICE.type}.*got meta"),
        (lambda p: qmm.matmul(ones(1, 128), p[1], p[0]), TypeError, "b_packed must be the first result of qmm.pack"),
        (lambda p: qmm.matmul(ones(1, 128), p[0], p[1].to("meta")), ValueError, "must be on one device"),
        (lambda p: qmm.matmul(ones(1, 128), p[0], qmm.pack(Kind("mxfp4").random(64, 128))[1]), ValueError, "one call"),
        (lambda p: qmm.matmul(ones(1, 128), *p, bias=ones(63)), ValueError, r"bias must have shape \[64\], got \[63\]"),
        (lambda p: qmm.matmul(ones(1, 128), *p, out=ones(2, 64)), ValueError, r"out must have shape \[1, 64\]"),
        (lambda p: qmm.matmul(ones(2, 128), *p, out=ones(1, 64).expand(2, 64)), ValueError, "expanded"),
        (lambda p: qmm.matmul(ones(1, 128).requires_grad_(), *p, out=ones(1, 64)), ValueError, "gradient"),
        (lambda p: qmm.matmul(ones(1, 128), *p, out_dtype=torch.int8), ValueError, "out_dtype must be"),
        (lambda p: qmm.matmul(ones(1, 128), *p, act="int4"), ValueError, "act must be 'none', 'int8'"),
        (lambda p: qmm.matmul(ones(1, 128), *p, backend=3), ValueError, "backend must be .*got 3"),
        (lambda p: qmm.matmul(ones(1, 128), *p, config={"tile_m": 8}), TypeError, "config must be a qmm.Config"),
        (lambda p: qmm.matmul(qmm.quantize_activations(ones(1, 128), "fp8"), *p, act="int8"), ValueError, "already"),
        (lambda p: qmm.explain(ones(1, 128), *p, arch="sm_42"), ValueError, "arch must be"),
        (lambda p: qmm.Config(tile_m=0), ValueError, "tile_m must be a positive integer"),
        (lambda p: qmm.pack(ones(4, 4)), TypeError, "q must be a qmm.Quantized"),
        (lambda p: qmm.dequantize(p[0]), TypeError, "got Packed"),
        (lambda p: qmm.quantize(ones(4), "int4"), ValueError, r"w must have shape \[N, K\]"),
        (lambda p: qmm.quantize(ones(4, 4), "int3"), ValueError, "format must be 'int4'.*got 'int3'"),
        (lambda p: qmm.quantize(ones(4, 4), "int4", group_size=2**80), ValueError, "multiple of 16.*got 1208"),
        (lambda p: qmm.quantize(ones(4, 4), "int4", group_size=24), ValueError, "multiple of 16.*got 24"),
        (lambda p: qmm.quantize(ones(4, 4), "nvfp4", group_size=32), ValueError, "must be 16, got 32"),
        (lambda p: qmm.quantize(ones(4, 4), "int4", method="rceil"), ValueError, "method for int4"),
        (lambda p: qmm.quantize(ones(4, 4), "fp8", symmetric=False), ValueError, "symmetric for fp8"),
        (lambda p: qmm.quantize(ones(4, 4), "mxfp4", scale_dtype=FP16), ValueError, "scale_dtype for mxfp4"),
        (lambda p: qmm.quantize(ones(4, 4), "nvfp4", global_scale=0), ValueError, "global_scale must be positive"),
        (lambda p: qmm.quantize_activations(ones(4, 4), "fp8", group_size=64), ValueError, "group_size for fp8"),
    ],
)
def test_bad_arguments(packed, call, error, message):
    with pytest.raises(error, match=message) as raised:
        call(packed)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize(
    ("format", "changes", "error", "message"),
    [
        ("int4", {"codes": CODES + 16}, ValueError, r"codes of int4 must lie in 0..15, got 16"),
        ("int4", {"codes": CODES.to(torch.int8) - 9}, ValueError, r"-8..7, got -9"),
        ("int4", {"codes": CODES.int()}, TypeError, "codes must have dtype"),
        ("int4", {"codes": CODES[:0]}, ValueError, "at least 1"),
        ("int4", {"scales": torch.ones(4, 4)}, ValueError, r"scales must have shape \[4, 2\], got \[4, 4\]"),
        ("int4", {"scales": SCALES * math.inf}, ValueError, "scales must be finite"),
        ("int4", {"scales": SCALES.to("meta")}, ValueError, "scales must be on cpu"),
        ("int4", {"zeros": SCALES}, TypeError, "zeros must have dtype"),
        ("int4", {"zeros": SCALES.int() * 16}, ValueError, "zeros must lie in 0..15"),
        ("int4", {"codes": CODES.to(torch.int8), "zeros": SCALES.int()}, ValueError, "zeros need unsigned codes"),
        ("int4", {"offsets": SCALES * math.nan}, ValueError, "offsets must be finite"),
        ("int4", {"global_scale": torch.ones(3)}, ValueError, r"scalar or have shape \[4\]"),
        ("int4", {"group_index": torch.full((256,), 2)}, ValueError, "group_index must lie in 0..1"),
        ("int4", {"act_scale": -1.0}, ValueError, "act_scale must be positive"),
        ("fp8", {"codes": CODES + 0xFF, "scales": None}, ValueError, "finite e4m3"),
        ("fp8_e5m2", {"codes": CODES + 0x7C, "scales": None}, ValueError, "finite e5m2"),
        ("fp8", {"scales": None, "zeros": SCALES.int()}, ValueError, "int4 and int8 only"),
        ("nvfp4", {"scales": BYTES * 0x7F}, ValueError, "0..126, got 127"),
        ("nvfp4", {"scales": BYTES.float()}, TypeError, "scales must have dtype"),
        ("mxfp4", {"scales": BYTES[:, :8] * 255}, ValueError, "0..254, got 255"),
    ],
)
def test_bad_weights(format, changes, error, message):
    with pytest.raises(error, match=message):
        qmm.Quantized(format, **{"codes": CODES, "scales": SCALES} | changes)


@pytest.mark.parametrize(("format", "values"), [("int4", range(-8, 8)), ("int8", range(-128, 128))])
def test_signed_codes_are_values(format, values):
    codes = torch.tensor([list(values)], dtype=torch.int8)
    assert torch.equal(qmm.dequantize(qmm.Quantized(format, codes, None)), codes.float())


@pytest.mark.parametrize(("format", "dtype"), [("fp8", torch.float8_e4m3fn), ("fp8_e5m2", torch.float8_e5m2)])
def test_float8_codes_are_their_bits(format, dtype):
    codes = activations(4, 50).to(dtype)
    assert torch.equal(qmm.dequantize(qmm.Quantized(format, codes, None)), codes.float())


def test_int4_fp8_rounds_each_product_to_e4m3():
    codes, scales = torch.arange(16, dtype=torch.uint8).repeat(0x7F, 1), torch.arange(0x7F, dtype=torch.uint8)[:, None]
    products = (codes.float() - 8) * scales.view(torch.float8_e4m3fn).float()
    expected = products.clamp(-448, 448).to(torch.float8_e4m3fn).float()
    assert torch.equal(qmm.dequantize(qmm.Quantized("int4_fp8", codes, scales)), expected)
