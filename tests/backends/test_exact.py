"""Products of small integers, which fp32 sums exactly in any order. Every output must then have the right bits.

Scales of a half make most outputs too long for 16 bits, so this also tells rounding to nearest even from truncation.
"""

import dataclasses

import pytest
import torch

import qmm
from qmm.formats import FORMATS
from tests import model
from tests.exact import sizes, small_activations, small_weight
from tests.support import BF16, DEVICE, FP16, Kind, Routing, guarded_grouped_matmul, guarded_matmul, stacked
from tests.tilings import (
    BYTE_PAIRS,
    CUTE_PAIRS,
    DIRECT,
    GROUPED,
    HOPPER_SPARSE,
    MAIN_LOOPS,
    PAIR_TILINGS,
    TILINGS,
    UNFILLED,
    name,
    sm120_tiles,
    wgmma,
)

pytestmark = pytest.mark.small


def check(kind, config, backend="cute", dtype=BF16, **options):
    m, n, k = sizes(config)
    q = small_weight(kind, n, k).to(DEVICE)
    a, bias = small_activations(q, m, dtype), (torch.randint(-9999, 9999, (n,)) / 256).to(DEVICE)
    exact = qmm.reference.matmul(a, q, bias=bias, out_dtype=torch.float64)
    assert (exact.float() == exact).all() and (exact.to(dtype).abs() > exact.abs()).any()
    y = guarded_matmul(a, qmm.pack(q), dtype, bias=bias, backend=backend, config=config, **options)
    torch.testing.assert_close(y, exact.to(dtype), rtol=0, atol=0)


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--every-tile")
    if metafunc.function is test_sm120_tiles:
        metafunc.parametrize(("kind", "tile"), sm120_tiles(everything), ids=name)
    if metafunc.function is test_experts:
        metafunc.parametrize(("arch", "kind", "config"), GROUPED[:: 1 if everything else 3], ids=name)


@pytest.mark.small(every=3)
@pytest.mark.parametrize(("backend", "config"), TILINGS, ids=name)
def test_every_tiling(backend, config):
    check(Kind("int4", global_scale="rows"), config, backend)


@pytest.mark.parametrize(("backend", "config"), MAIN_LOOPS, ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
def test_zero_points(backend, config, dtype):
    check(Kind("int4", 16, FP16, zeros=True, global_scale="rows"), config, backend, dtype)


@pytest.mark.small(every=6)
@pytest.mark.parametrize(("backend", "config"), PAIR_TILINGS, ids=name)
@pytest.mark.parametrize(("kind", "act"), CUTE_PAIRS, ids=str)
def test_pairs_on_8_bit_mma(backend, config, kind, act):
    check(dataclasses.replace(kind, act=act, group_index=None), config, backend)


@pytest.mark.cute
@pytest.mark.parametrize(
    ("kind", "dtype", "config"), [(x, BF16, y) for x, y in DIRECT + UNFILLED] + HOPPER_SPARSE, ids=name
)
@pytest.mark.small(every=5)
def test_hopper_tiles(kind, dtype, config):
    check(kind, config, dtype=dtype)


@pytest.mark.cute
@pytest.mark.parametrize(
    "kind", [*map(Kind, FORMATS), Kind("nvfp4", act="nvfp4"), Kind("int4", 32, zeros=True)], ids=str
)
def test_every_codec_with_two_blocks_to_a_warpgroup(kind):
    check(kind, wgmma(80, 128, 4, 2))


@pytest.mark.cute
@pytest.mark.parametrize("config", [wgmma(256, 128, 8, 4), wgmma(96, 192, 12, 5), wgmma(128, 128, 8, 4, 2)], ids=name)
@pytest.mark.parametrize("format", ["mxfp4", "nvfp4", "int4", "int4_fp8", "fp8"])
@pytest.mark.small(every=8)
def test_unpromoted_fp8(format, config):
    """These weights fit FP8, and these sums its MMA's short accumulators."""
    check(Kind(format, act="fp8"), config, precision="fast")


@pytest.mark.cute
@pytest.mark.small(every=4)
def test_sm120_tiles(kind, tile, monkeypatch):
    model.install(monkeypatch, "sm_120", processors=1)
    check(kind, dataclasses.replace(tile, split_k=1))


@pytest.mark.cute
@pytest.mark.parametrize(("arch", "kind", "config"), BYTE_PAIRS, ids=name)
@pytest.mark.small(every=2)
def test_8_bit_pairs_on_mma_sync(arch, kind, config, monkeypatch):
    if arch != "sm_90":
        model.install(monkeypatch, arch, processors=1)
    check(kind, config)


@pytest.mark.cute
@pytest.mark.small(every=2)
def test_experts(arch, kind, config, monkeypatch):
    if arch != "sm_90":
        model.install(monkeypatch, arch)
    (m, n, k), kind = sizes(config), dataclasses.replace(kind, group_index=None)
    routing, q = Routing((3, 0, m), tail=2), stacked([small_weight(kind, n, k, seed) for seed in range(3)]).to(DEVICE)
    a, bias = small_activations(q, routing.m, BF16), torch.randint(-99, 99, (3, n)).to(DEVICE, BF16)
    exact = qmm.reference.grouped_matmul(a, q, routing.ends, bias=bias, out_dtype=torch.float64)
    y = guarded_grouped_matmul(a, qmm.pack(q), routing.ends, BF16, bias=bias, backend="cute", config=config)
    torch.testing.assert_close(y, exact.to(BF16), rtol=0, atol=0)
