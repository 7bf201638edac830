"""The configs that tests force: a covering sample of each backend's kernels."""

import pytest

import qmm
from qmm.backends.cute import cache
from qmm.formats import BLOCK
from tests.support import BF16, FP16, FP32, Kind

MMA = qmm.Config(kernel="mma", tile_m=16, tile_n=32, warps=4, stages=2)


def wgmma(tile_m, tile_n, warps, stages, split_k=1):
    return qmm.Config(kernel="wgmma", tile_m=tile_m, tile_n=tile_n, warps=warps, stages=stages, split_k=split_k)


def multistage(tile_m, tile_n, warps, stages, split_k=1):
    return qmm.Config(kernel="multistage", tile_m=tile_m, tile_n=tile_n, warps=warps, stages=stages, split_k=split_k)


def cute(*values):
    return pytest.param("cute", *values, marks=pytest.mark.cute)


# One of each main loop. Forced, so that which kernels are needed does not depend on the shapes that are drawn.
MAIN_LOOPS = [
    ("triton", qmm.Config(tile_m=32, tile_n=64, split_k=1)),
    cute(MMA),
    cute(wgmma(32, 128, 8, 3)),
    cute(multistage(32, 128, 4, 3)),
]
TILINGS = [
    *(("triton", qmm.Config(tile_m=m, tile_n=n, tile_k=k, warps=w, stages=2, split_k=s)) for m, n, k, w, s in [
        (16, 64, 128, 4, 5), (64, 128, 64, 4, 2), (128, 128, 64, 4, 1), (128, 256, 64, 8, 1),
    ]),
    *(cute(qmm.Config(kernel="mma", tile_m=m, tile_n=n, warps=w, stages=s)) for m, n, w, s in [
        (2, 16, 16, 3), (4, 48, 8, 2), (8, 64, 1, 4), (32, 64, 2, 2),
    ]),
    *(cute(wgmma(*fields)) for fields in [
        (8, 64, 4, 8, 8), (16, 128, 4, 4, 3), (48, 256, 8, 2, 5), (64, 128, 8, 4, 2), (128, 256, 8, 4),
        (192, 192, 12, 3), (256, 128, 8, 3), (128, 64, 4, 5, 2),
    ]),
    *(cute(multistage(*fields)) for fields in [
        (16, 64, 4, 8, 7), (64, 128, 8, 2, 2), (64, 256, 4, 3), (128, 128, 4, 4), (128, 256, 8, 3, 3),
    ]),
]  # fmt: skip
PAIR_TILINGS = [
    ("triton", qmm.Config(tile_m=64)),
    *map(cute, [wgmma(16, 64, 4, 4, 3), wgmma(256, 128, 8, 4), wgmma(128, 192, 12, 3, 2), wgmma(64, 256, 8, 2)]),
]
CUTE_PAIRS = [
    (Kind("int4"), "fp8"),
    (Kind("int4", 256, FP16, zeros=True, group_index="even"), "fp8"),
    (Kind("int4", "channel", FP32), "fp8"),
    (Kind("int4_fp8", global_scale="rows"), "fp8"),
    (Kind("fp8", scales=FP32), "fp8"),
    (Kind("fp8", BLOCK, FP32), "fp8"),
    (Kind("int8", scales=FP32), "int8"),
]


SM120_PAIRS = [
    Kind("nvfp4", global_scale="rows", act="nvfp4"),
    Kind("mxfp4", act="mxfp4"),
    Kind("mxfp4", act="mxfp8"),
    Kind("mxfp6_e2m3", act="mxfp6_e2m3"),
    Kind("mxfp6_e3m2", act="mxfp8"),
    Kind("mxfp8", act="mxfp8"),
    Kind("fp8", scales=FP32, act="fp8"),
    Kind("fp8", BLOCK, FP32, act="fp8"),
]
_MORE_SM120_WEIGHTS = [
    Kind("nvfp4", scales=None, act="nvfp4"),
    Kind("mxfp8_e5m2", act="mxfp6_e3m2"),
    Kind("fp8_e5m2", 256, BF16, act="fp8"),
    Kind("int4"),
]


def sm120_tiles(everything):
    """Pairs with listed tiles: all, or a sample that has each pair twice and each shape of tile once or more."""
    cases = []
    for index, kind in enumerate(SM120_PAIRS + _MORE_SM120_WEIGHTS):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cache, "missing_compiler", lambda: None)
            tiles = qmm.supported_configs(kind.format, act=kind.act, group_size=kind.group_size, arch="sm_120")
        tiles = [tile for tile in tiles if everything or tile.kernel != "mma"]
        if kind not in SM120_PAIRS:
            tiles = tiles if everything and kind.act is None else [tiles[index]]
        elif not everything:
            tiles = [tiles[(3 * index + 1) % len(tiles)], tiles[-1 - index % 3]]
        cases += [(kind, tile) for tile in tiles]
    return cases


def name(value):
    return str(value).removeprefix("torch.").replace(" ", "")
