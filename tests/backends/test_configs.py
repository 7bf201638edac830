"""Listing, forcing and refusing tiles. Nothing here compiles."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

import qmm
from bench.cases import CASES, problem_of
from qmm.backends.cute.planning import grid, planner
from qmm.formats import ceil_div
from tests.support import meta_call
from tests.tilings import SM120_PAIRS

pytestmark = pytest.mark.usefixtures("with_compiler")


def explain(format, act, arch="sm_120", group_size=None, m=300, **options):
    return qmm.explain(*meta_call(format, m, 512, 2048, group_size, act), arch=arch, **options)


@pytest.mark.parametrize("arch", ["sm_120", "sm_121"])
@pytest.mark.parametrize("kind", SM120_PAIRS, ids=str)
def test_each_pair_is_native_with_square_and_narrow_tiles(kind, arch):
    assert explain(kind.format, kind.act, arch, kind.group_size, 1).quantizes
    for m in (5, 64, 5000):
        plan = explain(kind.format, kind.act, arch, kind.group_size, m)
        assert (plan.backend, plan.kernel, plan.emulated) == ("cute", "blockscaled", False)
    configs = qmm.supported_configs(kind.format, act=kind.act, arch=arch, group_size=kind.group_size)
    wanted = {(16, 128), (32, 128), (64, 128), (128, 128)} | (set() if kind.group_size else {(256, 128), (128, 256)})
    assert wanted <= {(config.tile_m, config.tile_n) for config in configs}


@pytest.mark.parametrize("arch", ["sm_80", "sm_90", "sm_100", "sm_120", "gfx942"])
@pytest.mark.parametrize(("format", "act"), [("int4", None), ("fp8", "fp8"), ("mxfp4", "mxfp8")])
def test_every_listed_config_is_accepted_as_it_is(format, act, arch):
    configs = qmm.supported_configs(format, act=act, arch=arch)
    assert configs
    for config in configs[::5]:
        assert config._given().items() <= explain(format, act, arch, config=config).config._given().items()


@pytest.mark.parametrize(("variable", "value"), [("QMM_PRECISION", "fast"), ("QMM_BATCH_INVARIANT", "1")])
@pytest.mark.parametrize("act", ["fp8", "mxfp8"])
def test_the_list_follows_the_variables_that_a_call_does(variable, value, act, monkeypatch):
    monkeypatch.setenv(variable, value)
    call = meta_call("fp8", 4096, 4096, 4096, None, act)
    for config in qmm.supported_configs("fp8", act=act, arch="sm_90"):
        plan = qmm.explain(*call, arch="sm_90", config=config)
        assert config._given().items() <= plan.config._given().items() and plan.act != "none"


@pytest.mark.parametrize(
    ("fields", "reason"),
    [
        ({"tile_m": 256, "tile_n": 128, "tile_k": 128}, r"2 stages needs 102,400 bytes .* and 101,376 are available"),
        ({"tile_m": 96}, "tile_m must be 16, 32, 64, 128 or 256"),
        ({"tile_m": 256, "tile_n": 256, "tile_k": 64}, r"needs about \d+ registers a thread"),
        ({"kernel": "wgmma"}, "kernel must be 'blockscaled' on sm_120 with act='mxfp8'"),
    ],
)
def test_a_refusal_gives_the_reason_and_the_tiles_that_work(fields, reason):
    with pytest.raises(qmm.UnsupportedError, match=f"{reason}.* these work: 16x64x64/128/256, .*256x128x64$"):
        explain("mxfp8", "mxfp8", config=qmm.Config(**fields))


def test_a_weight_that_was_packed_for_16_bits_is_told_to_repack():
    plan = qmm.explain(*meta_call("nvfp4", 1, 512, 2048), act="nvfp4", arch="sm_120")
    assert plan.backend == "triton" and "repack with act='nvfp4'" in plan.passed_over["cute"]


def test_listing_checks_its_arguments():
    assert qmm.supported_configs("int4", arch="cpu") == []
    assert {config.kernel for config in qmm.supported_configs("int4", arch="sm_120", backend="triton")} == {"dot"}
    for options in ({"format": "int3"}, {"act": "int4"}, {"arch": "sm_75"}, {"group_size": 7}):
        with pytest.raises(ValueError, match=f"{next(iter(options))}.* must be"):
            qmm.supported_configs(**{"format": "int4"} | options)


@given(case=st.sampled_from(["int4", "int8*int8", "fp8*fp8"]), n=st.integers(1, 30_000), m=st.integers(1, 9000))
def test_tiles_cover_the_tokens_in_the_fewest_waves(case, n, m):
    problem = problem_of(CASES[case], n, 4096, m)
    for tiling in planner.rank(problem, qmm.Config()):
        kernel, across = planner.variant(problem, tiling), ceil_div(n, tiling.tile_n)
        work = grid.of(problem, kernel, tiling.split_k)
        assert work.tile_tokens in (kernel.token_widths if kernel.follows_share else range(kernel.tile_m, 0, -8))
        assert 0 <= work.tile_tokens * work.token_tiles - m < work.tile_tokens
        assert ceil_div(work.token_tiles * across, 132) == ceil_div(ceil_div(m, tiling.tile_m) * across, 132)


def test_one_more_token_widens_the_tiles_a_little():
    problem = problem_of(CASES["int4"], 4096, 14336, 1025)
    tiling = planner.rank(problem, qmm.Config())[0]
    work = grid.of(problem, planner.variant(problem, tiling), tiling.split_k)
    assert work.token_tiles * ceil_div(4096, tiling.tile_n) <= 132
    assert work.tile_tokens * tiling.tile_n <= 1.1 * 1024 * 4096 / 128


@pytest.mark.parametrize("case", ["fp8*fp8", "fp8-blocks*fp8"])
def test_half_blocks_fill_the_wave_where_whole_ones_cannot(case):
    tiling = planner.rank(problem_of(CASES[case], 6144, 4096, 256), qmm.Config())[0]
    assert ceil_div(256, tiling.tile_m) * ceil_div(6144, tiling.tile_n) * tiling.split_k == 128


@pytest.mark.parametrize(
    ("format", "act", "fields", "reason"),
    [
        ("int4", None, {"kernel": "wgmma", "tile_m": 288}, "tile_m must be 8 or a multiple of 16 up to 256, got 288"),
        ("fp8", "fp8", {"kernel": "wgmma", "tile_m": 272}, "tile_m must be 8, 288, 320 or a multiple of 16 up to 256"),
        ("fp8", "fp8", {"kernel": "direct", "tile_m": 192, "warps": 8}, "warps must be 12 .* with tile_m=192"),
    ],
)
def test_hopper_refuses_a_tile_that_its_mma_cannot_cover(format, act, fields, reason):
    with pytest.raises(qmm.UnsupportedError, match=reason):
        explain(format, act, "sm_90", config=qmm.Config(**fields), backend="cute")
