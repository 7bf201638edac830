"""Products of small integers, which fp32 sums exactly in any order. Every output must then have the right bits.

Scales of a half make most outputs too long for 16 bits, so this also tells rounding to nearest even from truncation.
"""

import dataclasses

import pytest
import torch

import qmm
from qmm.formats import FORMATS, activation_group, ceil_div
from qmm.tensors.sparsity import zero_points
from tests import model
from tests.support import BF16, DEVICE, FP16, HAS_GPU, Kind, Routing, guarded_grouped_matmul, guarded_matmul, stacked
from tests.tilings import (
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
)

pytestmark = pytest.mark.small


def halves_and_ones(kind, shape):
    exponents = torch.randint(-1, 1, shape)
    if kind.scale == "float":
        return exponents.exp2()
    return (0x38 + 8 * exponents if kind.scale == "e4m3" else 127 + exponents).to(torch.uint8)


def small_weight(kind, n, k, seed=0):
    q = kind.random(n, k, seed, "cpu")
    format, values = FORMATS[q.format], torch.randint(-3, 4, (n, k)).float()
    if q.sparse:
        values[qmm.dequantize(q) == 0] = 0
    fields = {"codes": format.element.encode(values)}
    if q.zeros is not None:
        fields["zeros"] = (torch.randint(-4, 5, q.zeros.shape) + format.element.zero_code).to(torch.uint8)
        fields["codes"] = (values + zero_points(fields["zeros"], q.group_size, n, k, slice(0, n))).to(torch.uint8)
    if q.scales is not None:
        fields["scales"] = halves_and_ones(format, q.scales.shape).to(q.scales.dtype)
    if q.global_scale is not None:
        fields["global_scale"] = torch.randint(-1, 2, q.global_scale.shape).exp2()
    return q._replace(**fields)


def small_activations(q, m, dtype):
    values = torch.randint(-2, 3, (m, q.shape[-1])).float()
    if q.act is None:
        return values.to(DEVICE, dtype)
    format, group = FORMATS[q.act], activation_group(q.act, q.group_size, q.format if q.sparse else None)
    scales = halves_and_ones(format, (m, ceil_div(q.shape[-1], group or q.shape[-1])))
    options = {"group_size": group, "dtype": dtype, "sparse": q.sparse}
    return qmm.Activations.from_codes(q.act, format.element.encode(values), scales, **options).to(DEVICE)


def sizes(config):
    """M, N and K: ragged, and with more than one tile. A simulated kernel gets as few as that takes."""
    tile_m, tile_n, steps = config.tile_m or 64, config.tile_n or 64, max(config.split_k or 1, 3)
    return (
        (2 * tile_m + 5, 2 * tile_n + 24, 128 * steps + 1064) if HAS_GPU else (tile_m + 5, tile_n - 8, 128 * steps - 88)
    )


def check(kind, config, backend="cute", dtype=BF16):
    m, n, k = sizes(config)
    q = small_weight(kind, n, k).to(DEVICE)
    a, bias = small_activations(q, m, dtype), (torch.randint(-9999, 9999, (n,)) / 256).to(DEVICE)
    exact = qmm.reference.matmul(a, q, bias=bias, out_dtype=torch.float64)
    assert (exact.float() == exact).all() and (exact.to(dtype).abs() > exact.abs()).any()
    y = guarded_matmul(a, qmm.pack(q), dtype, bias=bias, backend=backend, config=config)
    torch.testing.assert_close(y, exact.to(dtype), rtol=0, atol=0)


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--every-tile")
    if metafunc.function is test_sm120_tiles:
        metafunc.parametrize(("kind", "tile"), sm120_tiles(everything), ids=name)
    if metafunc.function is test_experts:
        metafunc.parametrize(("arch", "kind", "config"), GROUPED[:: 1 if everything else 3], ids=name)


@pytest.mark.parametrize(("backend", "config"), TILINGS, ids=name)
def test_every_tiling(backend, config):
    check(Kind("int4", global_scale="rows"), config, backend)


@pytest.mark.parametrize(("backend", "config"), MAIN_LOOPS, ids=name)
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=name)
def test_zero_points(backend, config, dtype):
    check(Kind("int4", 16, FP16, zeros=True, global_scale="rows"), config, backend, dtype)


@pytest.mark.parametrize(("backend", "config"), PAIR_TILINGS, ids=name)
@pytest.mark.parametrize(("kind", "act"), CUTE_PAIRS, ids=str)
def test_pairs_on_8_bit_mma(backend, config, kind, act):
    check(dataclasses.replace(kind, act=act, group_index=None), config, backend)


@pytest.mark.cute
@pytest.mark.parametrize(
    ("kind", "dtype", "config"), [(x, BF16, y) for x, y in DIRECT + UNFILLED] + HOPPER_SPARSE, ids=name
)
def test_hopper_tiles(kind, dtype, config):
    check(kind, config, dtype=dtype)


@pytest.mark.cute
def test_sm120_tiles(kind, tile, monkeypatch):
    model.install(monkeypatch, "sm_120", processors=1)
    check(kind, dataclasses.replace(tile, split_k=1))


@pytest.mark.cute
def test_experts(arch, kind, config, monkeypatch):
    if arch != "sm_90":
        model.install(monkeypatch, arch)
    (m, n, k), kind = sizes(config), dataclasses.replace(kind, group_index=None)
    routing, q = Routing((3, 0, m), tail=2), stacked([small_weight(kind, n, k, seed) for seed in range(3)]).to(DEVICE)
    a, bias = small_activations(q, routing.m, BF16), torch.randint(-99, 99, (3, n)).to(DEVICE, BF16)
    exact = qmm.reference.grouped_matmul(a, q, routing.ends, bias=bias, out_dtype=torch.float64)
    y = guarded_grouped_matmul(a, qmm.pack(q), routing.ends, BF16, bias=bias, backend="cute", config=config)
    torch.testing.assert_close(y, exact.to(BF16), rtol=0, atol=0)
