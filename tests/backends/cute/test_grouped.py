"""The expert scheduler on each of the CuTe mainloops; those for other cards run through `tests.model`."""

import dataclasses

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

import qmm
from tests import model
from tests.support import (
    BF16,
    FP16,
    FP32,
    Kind,
    Routing,
    activations,
    check_grouped,
    guarded_grouped_matmul,
    routings,
    seeds,
)
from tests.tilings import GROUPED, blockscaled, multistage, name, wgmma

pytestmark = pytest.mark.cute
_LOOPS = [
    ("sm_90", Kind("int4"), qmm.Config(kernel="mma", tile_m=8, tile_n=32, warps=4, stages=2)),
    ("sm_90", Kind("int4"), wgmma(32, 128, 8, 3)),
    ("sm_90", Kind("int4"), wgmma(16, 64, 4, 4, 3)),
    ("sm_120", Kind("int4"), multistage(32, 128, 4, 3)),
    ("sm_120", Kind("nvfp4", global_scale="rows", act="nvfp4"), blockscaled(32, 64, 128)),
]


@pytest.fixture
def card(arch, monkeypatch):
    if arch != "sm_90":
        model.install(monkeypatch, arch)


@pytest.mark.parametrize(("arch", "kind", "config"), GROUPED, ids=name)
@settings(max_examples=5)
@given(data=st.data(), n=st.sampled_from([72, 67, 200, 264]), k=st.integers(385, 700), seed=seeds)
def test_random_routings(card, kind, config, data, n, k, seed):
    routing = data.draw(routings(config.tile_m))
    check_grouped(kind, routing, n, k, seed, backend="cute", config=config)


@pytest.mark.parametrize(("arch", "kind", "config"), GROUPED, ids=name)
def test_rows_that_start_anywhere(card, kind, config):
    """Experts begin off every multiple that a tile of scales has, and cross those tiles."""
    counts = (3, 0, config.tile_m + 1, 0, 0, 131, config.tile_m - 1, config.tile_m, 1)
    check_grouped(kind, Routing(counts, tail=5), 136, 420, backend="cute", config=config)


@pytest.mark.parametrize("config", [wgmma(144, 256, 8, 4), wgmma(80, 192, 12, 3), wgmma(256, 128, 8, 3)], ids=name)
def test_an_experts_last_tile_of_every_width(config):
    counts = tuple(count + extra for count in range(16, config.tile_m + 1, 16) for extra in (0, 1))
    check_grouped(Kind("int4"), Routing(counts, tail=1), 72, 300, backend="cute", config=config)


@pytest.mark.parametrize(("arch", "kind", "config"), _LOOPS, ids=name)
@settings(max_examples=3)
@example(counts=[0] * 130)
@example(counts=[0] * 299 + [70])
@given(counts=st.lists(st.integers(0, 2), min_size=127, max_size=260))
def test_more_experts_than_one_search_takes(card, kind, config, counts):
    check_grouped(kind, Routing(tuple(counts), tail=2), 64, 400, backend="cute", config=config)


@pytest.mark.parametrize(("arch", "kind", "config"), _LOOPS, ids=name)
@pytest.mark.parametrize(
    "ends", [[90, 0, 90, 0, 90, 3], [-5, 2**31 - 1, -(2**31), 7, 200, 91], [60, 50, 40, 30, 20, -1]], ids=name
)
def test_bad_ends_stay_inside_the_tensors(card, kind, config, ends, request):
    a, packed = activations(90, 400), qmm.pack(kind.stack(6, 72, 400))
    if not request.config.getoption("--fill-cache"):  # where the reference stands in, and refuses them
        ends = torch.tensor(ends, dtype=torch.int32, device=a.device)
        guarded_grouped_matmul(a, packed, ends, BF16, backend="cute", config=config)


@pytest.mark.parametrize(("arch", "kind", "config"), _LOOPS[:2], ids=name)
@pytest.mark.parametrize("n", [64, 67])
def test_fp16_with_fp32_output_and_bias(card, kind, config, n):
    q, routing = dataclasses.replace(kind, global_scale="rows").stack(3, n, 400), Routing((5, 0, 9), tail=3)
    a, bias = activations(routing.m, 400, dtype=FP16), activations(3, n, dtype=FP32)
    y = guarded_grouped_matmul(a, qmm.pack(q), routing.ends, FP32, bias=bias, backend="cute", config=config)
    exact = qmm.reference.grouped_matmul(a, q, routing.ends, bias=bias, out_dtype=torch.float64)
    assert ((y - exact).norm(dim=1) <= 2.0**-10 * exact.norm(dim=1)).all()


@pytest.mark.parametrize("format", ["int4", "mxfp4"])
@pytest.mark.parametrize("rows", [0.1, 3, 70])
def test_planned_kernels(format, rows):
    counts = torch.poisson(torch.full((24,), float(rows))).int().tolist()
    check_grouped(Kind(format), Routing(tuple(counts), tail=1), 256, 1024, backend="cute")
