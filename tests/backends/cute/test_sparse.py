"""Sparse weights on the sparse tensor cores: Hopper's own, and SM120's through `tests.model`."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import qmm
from qmm.backends import verified
from tests import model
from tests.support import (
    BF16,
    DEVICE,
    FP16,
    Kind,
    activations,
    assert_within_contract,
    guarded_matmul,
    meta_call,
    seeds,
)
from tests.tilings import HOPPER_SPARSE, MMA, SM120_SPARSE, blockscaled, name, wgmma


@pytest.mark.cute
@pytest.mark.parametrize(("kind", "dtype", "config"), HOPPER_SPARSE, ids=name)
@settings(max_examples=4)
@given(m=st.integers(1, 300), n=st.integers(64, 520), k=st.integers(900, 1500), seed=seeds)
def test_on_hopper(kind, dtype, config, m, n, k, seed):
    q, a, bias = kind.random(n, k, seed), activations(m, k, dtype=dtype), activations(n, dtype=dtype)
    y = guarded_matmul(a, qmm.pack(q), dtype, bias=bias, backend="cute", config=config)
    assert_within_contract(y, a, q, bias=bias)


@pytest.mark.cute
@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "dtype", "config"), HOPPER_SPARSE, ids=name)
def test_more_tiles_than_processors_and_the_same_bits_each_time(kind, dtype, config):
    q, a = kind.random(5000, 1500), activations(1100, 1500, dtype=dtype)
    packed = qmm.pack(q)
    y = guarded_matmul(a, packed, dtype, backend="cute", config=config)
    assert_within_contract(y, a, q)
    assert all(torch.equal(qmm.matmul(a, *packed, backend="cute", config=config), y) for _ in range(10))


@pytest.mark.cute
@pytest.mark.parametrize("config", [MMA, wgmma(32, 128, 8, 3)], ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
def test_identity_returns_the_weight(config, dtype):
    q = Kind("int4", sparse=True).random(70, 300)
    y = qmm.matmul(torch.eye(300, dtype=dtype, device=DEVICE), *qmm.pack(q), backend="cute", config=config)
    torch.testing.assert_close(y.float(), qmm.dequantize(q).T, rtol=2 * torch.finfo(dtype).eps, atol=0)


@pytest.mark.cute
@pytest.mark.parametrize(("arch", "format", "m"), [("sm_80", "int4", 70), ("sm_89", "fp8", 3), ("sm_120", "fp8", 70)])
def test_16_bit_activations_on_other_cards(arch, format, m, monkeypatch):
    model.install(monkeypatch, arch)
    q, a = Kind(format, sparse=True).random(200, 700), activations(m, 700)
    assert_within_contract(guarded_matmul(a, qmm.pack(q), BF16, backend="cute"), a, q)


@pytest.mark.cute
@pytest.mark.parametrize("kind", [SM120_SPARSE[0], SM120_SPARSE[2]], ids=str)
@pytest.mark.parametrize("swapped", ["metadata", "scales"])
def test_the_model_with_swapped_lanes_fails(kind, swapped, monkeypatch, request):
    model.install(monkeypatch, "sm_120", swapped=swapped)
    monkeypatch.setattr(verified, "has_passed", lambda *kernel: True)
    q, a = kind.random(200, 700), activations(37, 700)
    y, exact = qmm.matmul(a, *qmm.pack(q), backend="cute", config=blockscaled(32, 64, 128)), qmm.reference.matmul(a, q)
    if not request.config.getoption("--fill-cache"):  # where the reference stands in
        assert y.isfinite().all() and (y - exact).norm() > 0.1 * exact.norm()


_FP4_TILES = {(128, 128, 256), (128, 64, 256), (128, 128, 128), (256, 128, 256)}  # weight rows, tokens, K


@pytest.mark.parametrize(
    ("format", "act", "wanted"),
    [
        ("nvfp4", "nvfp4", _FP4_TILES),
        ("mxfp4", "mxfp4", _FP4_TILES),
        ("mxfp8", "mxfp8", {(128, 128, 128), (128, 64, 256)}),
        ("mxfp6_e2m3", "mxfp8", {(128, 128, 128), (128, 64, 256)}),
    ],
)
def test_the_tiles_on_sm120(format, act, wanted, monkeypatch):
    model.install(monkeypatch, "sm_120")
    tiles = qmm.supported_configs(format, act=act, sparse=True, arch="sm_120", backend="cute")
    assert wanted <= {(tile.tile_n, tile.tile_m, tile.tile_k) for tile in tiles}


@pytest.mark.parametrize(
    ("arch", "format", "act", "config", "message"),
    [
        ("sm_120", "mxfp8", "mxfp8", blockscaled(128, 128, 256), "needs 110,592 bytes of shared memory, and 101,376"),
        ("sm_120", "nvfp4", "nvfp4", blockscaled(128, 128, 64), "tile_k must be 128 or 256 .* with a sparse weight"),
        ("sm_120", "mxfp4", "mxfp8", None, "the sparse weights on sm_120 are .* nvfp4 with nvfp4"),
        ("sm_90", "nvfp4", None, None, "the sparse weights on sm_90 are int4, int8 or FP8"),
        ("sm_80", "fp8", "fp8", None, "with 16-bit activations, got fp8"),
    ],
)
def test_refusals(arch, format, act, config, message):
    with pytest.raises(qmm.UnsupportedError, match=message):
        qmm.explain(*meta_call(format, 256, 1024, 1024, act=act, sparse=True), arch=arch, backend="cute", config=config)
