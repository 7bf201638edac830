"""Kinds of fault that users of other libraries met, each on every backend."""

import math

import pytest
import torch

import qmm
from qmm.elements import E4M3
from qmm.formats import FORMATS
from tests.support import (
    BACKENDS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    Kind,
    activations,
    assert_within_contract,
    constant_weight,
    ones,
    stacked,
)
from tests.tilings import wgmma

pytestmark = pytest.mark.parametrize("backend", BACKENDS)
both_dtypes = pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bf16", "fp16"])
both_kernels = pytest.mark.parametrize("m", [1, 40])


def product(backend, a, q, **options):
    return qmm.matmul(a, *qmm.pack(q), backend=backend, **options)


def column(values, dtype=torch.uint8):
    return torch.tensor(values, dtype=dtype, device=DEVICE)[:, None]


@both_kernels
def test_global_scale_comes_before_the_cast(backend, m):
    q = constant_weight("nvfp4", 64, value=6, scale=0x7E, global_scale=1 / 2688)
    assert (product(backend, ones(m, 64, dtype=FP16), q) == 64).all()


@both_kernels
def test_partial_sums_are_fp32(backend, m):
    q = constant_weight("int4", 8192)
    q.codes[:, 4096:] = 7
    assert (product(backend, 64 * ones(m, 8192, dtype=FP16), q) == 0).all()


def test_long_fp8_sums_do_not_drift(backend):
    q = qmm.quantize(torch.rand(64, 65536, device=DEVICE), "fp8", method="absmax", act="fp8")
    a = torch.rand(2, 65536, device=DEVICE).bfloat16()
    config = None if backend == "reference" else qmm.Config(split_k=1)
    assert_within_contract(product(backend, a, q, out_dtype=FP32, config=config), a, q)


@both_kernels
@both_dtypes
def test_every_e4m3_scale(backend, dtype, m):
    scales = column(range(0x7F))
    q = constant_weight("nvfp4", 64, n=0x7F, value=6, scale=scales)
    assert (product(backend, ones(m, 64, dtype=dtype), q, out_dtype=FP32) == 384 * E4M3.decode(scales).T).all()


@pytest.mark.parametrize(("dtype", "act"), [(BF16, None), (FP16, None), (BF16, "fp8")])
def test_every_int4_fp8_table(backend, dtype, act):
    q = constant_weight("int4_fp8", 16, n=0x7F, scale=column(range(0x7F)))
    q.codes[:] = torch.arange(16, device=DEVICE)
    a = 448 * torch.eye(16, dtype=dtype, device=DEVICE)
    assert torch.equal(product(backend, a, q, act=act, out_dtype=FP32), 448 * qmm.dequantize(q).T)


@both_dtypes
@pytest.mark.parametrize("scale_dtype", [torch.uint8, torch.float8_e8m0fnu])
def test_e8m0_scales_are_bytes(backend, scale_dtype, dtype):
    codes = torch.full((3, 32), 2, dtype=torch.uint8, device=DEVICE)
    q = qmm.Quantized("mxfp4", codes, column([120, 127, 130]).view(scale_dtype))
    assert product(backend, ones(1, 32, dtype=dtype), q).tolist() == [[0.25, 32, 256]]


@both_kernels
@pytest.mark.parametrize("format", ["mxfp4", "int4"])
def test_one_row_may_span_all_of_bf16(backend, format, m):
    exponents = torch.tensor([-126, -100, -1, 0, 9, 30, 100, 125], device=DEVICE)[None]
    scales = (exponents + 127).to(torch.uint8) if format == "mxfp4" else torch.exp2(exponents.double()).bfloat16()
    q = constant_weight(format, 256, value=3, scale=scales, group_size=32)
    for group, exponent in enumerate(exponents[0].tolist()):
        a = torch.zeros(m, 256, dtype=BF16, device=DEVICE)
        a[:, 32 * group] = 1
        assert (product(backend, a, q).double() == 3 * 2.0**exponent).all()


@both_dtypes
def test_a_global_scale_may_hide_huge_block_scales(backend, dtype):
    q = constant_weight("mxfp4", 64, value=6, scale=254, global_scale=2.0**-125)
    assert (product(backend, ones(1, 64, dtype=dtype), q) == 64 * 24).all()


@both_kernels
@pytest.mark.parametrize("exponent", [-40, 40])
def test_fp16_takes_weights_beyond_its_range(backend, exponent, m):
    q = constant_weight("int4", 256, scale=column([2.0**exponent], BF16))
    q.codes[:, 128:], q.scales[:, 1] = 8, 2.0**100  # zeros, whose scale means nothing
    assert (product(backend, ones(m, 256, dtype=FP16), q, out_dtype=FP32) == 128 * 2.0**exponent).all()


def test_a_scale_is_not_rounded_to_a_power_of_two(backend):
    assert (product(backend, ones(1, 128), constant_weight("fp8", 128, scale=0.75)) == 96).all()


@pytest.mark.parametrize("act", [None, "fp8"])
def test_negative_scales(backend, act):
    q = constant_weight("int4", 256, scale=column([1, -0.5], BF16).T)
    assert (product(backend, ones(1, 256), q, act=act) == 64).all()


def test_fused_layers_keep_their_global_scales(backend):
    factors = torch.tensor([1.0, 2.0], device=DEVICE).repeat_interleave(64)
    assert (product(backend, ones(1, 64), constant_weight("nvfp4", 64, global_scale=factors)) == 64 * factors).all()


def test_padding_is_written(backend):
    format, act = ("int4", "fp8") if backend == "cute" else ("nvfp4", "nvfp4")
    litter = [torch.full((size,), 0x7F, dtype=torch.uint8, device=DEVICE) for size in [512, 4096, 65536] * 50]
    del litter
    assert (product(backend, ones(3, 80), constant_weight(format, 80), act=act) == 80).all()


@pytest.mark.parametrize(
    ("n", "k", "group_size"), [(128, 10944, 64), (128, 576, 128), (1, 128, 128), (100, 128, 128), (3, 1, 16)]
)
def test_real_models_shapes(backend, n, k, group_size):
    q = constant_weight("int4", k, n=n, scale=1 / 64, group_size=group_size)
    assert product(backend, ones(1, k), q).tolist() == [[k / 64] * n]


@pytest.mark.parametrize("m", [1, 3, 40])
@pytest.mark.parametrize("k", [128, 125])
def test_strides_and_alignment(backend, m, k):
    q, x = Kind("int4").random(128, k), activations(m, k)
    expected = product(backend, x, q)
    big = torch.full((2 * m, 512), math.nan, dtype=BF16, device=DEVICE)
    for a in (
        big[:m, :k],
        big[:m, 1 : k + 1],
        big[::2, : 2 * k : 2],
        big.view(-1, 2 * m)[:k, :m].T,
        big.flatten()[1 : m * k + 1].view(m, k),
    ):
        big.fill_(math.nan)
        assert torch.equal(product(backend, a.copy_(x), q), expected)
    assert torch.equal(product(backend, x[:1].expand(m, k), q), expected[:1].expand(m, 128))
    for out in (big[:m, :128], big[:m, 1:129], big[::2, :256:2], big.view(-1, 2 * m)[:128, :m].T):
        big.fill_(math.nan)
        assert product(backend, x, q, out=out) is out
        assert torch.equal(out, expected) and big.isnan().sum() == big.numel() - out.numel()


def test_out_may_be_the_input(backend):
    q, a = Kind("int4").random(512, 512), activations(40, 512)
    expected = product(backend, a, q)
    assert torch.equal(product(backend, a, q, out=a), expected)


@pytest.mark.parametrize("act", [None, "fp8"])
@pytest.mark.parametrize("leading", [(0,), (2, 0), (), (2, 1, 3)])
def test_leading_dimensions(backend, leading, act):
    y = product(backend, ones(*leading, 128), constant_weight("int4", 128, n=100), act=act)
    assert y.shape == (*leading, 100) and y.dtype == BF16 and (y == 128).all()


def test_experts_without_rows(backend):
    packed = qmm.pack(stacked([constant_weight("int4", 128, value=value) for value in (1, 2, 3)]))
    ends = torch.tensor([0, 3, 3], dtype=torch.int32, device=DEVICE)
    config = wgmma(32, 128, 8, 3) if backend == "cute" else None
    assert qmm.grouped_matmul(ones(3, 128), *packed, ends, backend=backend, config=config).tolist() == [[256] * 128] * 3
    assert qmm.grouped_matmul(ones(0, 128), *packed, 0 * ends, backend=backend, config=config).shape == (0, 128)


def test_negative_zero_takes_no_place_in_a_sparse_mma(backend):
    codes = torch.tensor([-0.0, -0.0, 1, 2]).repeat(128, 32).to(DEVICE, torch.float8_e4m3fn)
    q = qmm.Quantized("fp8", codes, None, sparse=True, act="fp8", act_scale=1.0)
    a, config = ones(1, 128) * torch.arange(1, 5, device=DEVICE).repeat(32), wgmma(48, 128, 4, 3)
    assert (product(backend, a, q, config=config if backend == "cute" else None) == 352).all()


@both_kernels
def test_bias_is_in_the_weights_order(backend, m):
    bias = torch.arange(256, dtype=BF16, device=DEVICE)[::2]
    assert (product(backend, ones(m, 128), constant_weight("int4", 128, value=0), bias=bias) == bias).all()


@pytest.mark.parametrize("act", [None, "fp8"])
@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_a_bad_activation_spoils_only_its_row(backend, act, value):
    a = ones(3, 200)
    a[1, 199] = value
    y = product(backend, a, constant_weight("int4", 200), act=act)
    assert (y[::2] == 200).all() and not y[1].isfinite().any()


@pytest.mark.parametrize("format", FORMATS)
def test_zero_rows_give_exact_zeros(backend, format):
    w = ones(128, 128)
    w[5] = 0
    y = product(backend, ones(1, 128), qmm.quantize(w, format))
    assert y.isfinite().all() and (y != 0).tolist() == [[row != 5 for row in range(128)]]
