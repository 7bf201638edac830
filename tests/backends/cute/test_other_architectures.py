"""The CuTe kernels for SM120, SM121 and sm_80 to sm_89, run on Hopper through `tests.model`."""

import dataclasses

import pytest
import torch

import qmm
from qmm.backends import verified
from qmm.formats import FORMATS
from tests import model
from tests.support import (
    BF16,
    FP16,
    FP32,
    KINDS,
    Kind,
    activations,
    assert_within_contract,
    constant_weight,
    forget_routes,
    guarded_matmul,
    ones,
)
from tests.tilings import BYTE_PAIRS, MMA, SM120_PAIRS, multistage, name, sm120_tiles

pytestmark = pytest.mark.cute
TILE = qmm.Config(tile_m=32, tile_n=64, tile_k=128, split_k=1)
NVFP4 = Kind("nvfp4", global_scale="rows", act="nvfp4")


def check(kind, config, m, n, k, dtype=BF16, out_dtype=BF16):
    q, a, bias = kind.random(n, k), activations(m, k, dtype=dtype), activations(n)
    a *= torch.randint(-2, 3, (m, k // 16 + 1), device=a.device).exp2().repeat_interleave(16, 1)[:, :k]
    packed, options = qmm.pack(q), {"bias": bias, "backend": "cute", "config": config}
    y = guarded_matmul(a, packed, out_dtype, **options)
    assert_within_contract(y, a, q, bias=bias)
    assert torch.equal(qmm.matmul(a, *packed, out_dtype=out_dtype, **options), y)


def pytest_generate_tests(metafunc):
    if "tile" in metafunc.fixturenames:
        metafunc.parametrize(("kind", "tile"), sm120_tiles(metafunc.config.getoption("--every-tile")), ids=name)


def test_pairs_and_tiles(kind, tile, monkeypatch):
    """Ragged everywhere, with more tiles than blocks and more steps than stages."""
    model.install(monkeypatch, "sm_120")
    k = (tile.stages + 2) * tile.tile_k * (tile.warps if tile.kernel == "mma" else 1) + 77
    tile = dataclasses.replace(tile, split_k=1)
    for n in (tile.tile_n * 2 + 72, tile.tile_n + 67):  # for wide stores, and for single ones
        check(kind, tile, max(2 * tile.tile_m, 128) + 5, n, k)


@pytest.mark.parametrize(("arch", "kind", "config"), BYTE_PAIRS, ids=name)
def test_8_bit_pairs_on_mma_sync(arch, kind, config, monkeypatch):
    if arch != "sm_90":
        model.install(monkeypatch, arch)
    for m, n, k in ((261, 328, 1613), (1, 67, 600), *[(3, 100, 1)] * (config.split_k == 1)):
        check(kind, config, m, n, k)


@pytest.mark.parametrize("kind", SM120_PAIRS, ids=str)
@pytest.mark.parametrize(("m", "n", "k"), [(1, 64, 1), (3, 100, 80), (130, 1, 257)])
def test_small_shapes(kind, m, n, k, monkeypatch):
    model.install(monkeypatch, "sm_120")
    check(kind, TILE, m, n, k)


@pytest.mark.parametrize("kind", [NVFP4, SM120_PAIRS[-1]], ids=str)
@pytest.mark.parametrize(("split_k", "out_dtype"), [(1, FP32), (1, FP16), (3, BF16), (5, FP32)], ids=name)
def test_splits_and_output_dtypes_on_sm_121(kind, split_k, out_dtype, monkeypatch):
    model.install(monkeypatch, "sm_121")
    for n in (200, 77):
        check(kind, dataclasses.replace(TILE, split_k=split_k), 37, n, 700, out_dtype=out_dtype)


@pytest.mark.parametrize(("m", "kernel"), [(1, "mma"), (5, "blockscaled"), (50, "blockscaled"), (1000, "blockscaled")])
def test_auto_plans_the_native_kernel_or_one_launch(m, kernel, monkeypatch):
    model.install(monkeypatch, "sm_120", processors=16)
    q, a = qmm.quantize(activations(256, 2048), "nvfp4", act="nvfp4"), activations(m, 2048)
    assert qmm.explain(a, *qmm.pack(q)).kernel == kernel
    assert_within_contract(qmm.matmul(a, *qmm.pack(q)), a, q)


def test_scale_padding_is_written(monkeypatch):
    model.install(monkeypatch, "sm_120")
    packed = qmm.pack(constant_weight("nvfp4", 80), act="nvfp4")
    freed = [torch.full((size,), 0x7F, dtype=torch.uint8, device=packed[0].device) for size in [1024] * 64]
    del freed
    assert (qmm.matmul(ones(3, 80), *packed, backend="cute", config=TILE) == 80).all()


@pytest.mark.parametrize("kind", [NVFP4, Kind("mxfp8", act="mxfp8")], ids=str)
def test_the_model_with_swapped_scale_lanes_fails(kind, monkeypatch, request):
    model.install(monkeypatch, "sm_120", swapped="scales")
    monkeypatch.setattr(verified, "has_passed", lambda *kernel: True)
    q, a = kind.random(200, 700), activations(37, 700)
    y, exact = qmm.matmul(a, *qmm.pack(q), backend="cute", config=TILE), qmm.reference.matmul(a, q)
    if not request.config.getoption("--fill-cache"):  # where the reference stands in
        assert y.isfinite().all() and (y - exact).norm() > 0.1 * exact.norm()
        monkeypatch.setattr(verified, "has_passed", lambda *kernel: False)
        forget_routes(monkeypatch)
        with pytest.raises(qmm.UnsupportedError, match="on a trial input"):
            qmm.matmul(a, *qmm.pack(q), backend="cute", config=TILE)


@pytest.mark.parametrize("config", [MMA, multistage(32, 128, 4, 3)], ids=name)
@pytest.mark.parametrize(
    ("arch", "kind", "dtype"),
    [
        *(("sm_120", Kind(format), BF16) for format in FORMATS),
        *(("sm_80", kind, BF16) for kind in KINDS if kind.format in ("int4_fp8", "nvfp4") or kind.offsets == FP32),
        ("sm_80", Kind("int4_fp8"), FP16),
        ("sm_80", Kind("int8", 32, FP16, zeros=True), BF16),
        ("sm_89", Kind("int4"), BF16),
    ],
    ids=name,
)
def test_weight_only_kernels_as_compiled_elsewhere(arch, kind, dtype, config, monkeypatch):
    model.install(monkeypatch, arch)
    check(kind, config, 37, 200, 700, dtype, dtype)
