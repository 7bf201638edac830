"""The configs that tests force: a covering sample of each backend's kernels."""

import pytest

import qmm
from qmm.formats import BLOCK
from tests.support import FP16, FP32, Kind

MMA = qmm.Config(kernel="mma", tile_m=16, tile_n=32, warps=4, stages=2)


def wgmma(tile_m, tile_n, warps, stages, split_k=1):
    return qmm.Config(kernel="wgmma", tile_m=tile_m, tile_n=tile_n, warps=warps, stages=stages, split_k=split_k)


def cute(*values):
    return pytest.param("cute", *values, marks=pytest.mark.cute)


# One of each main loop. Forced, so that which kernels are needed does not depend on the shapes that are drawn.
MAIN_LOOPS = [("triton", qmm.Config(tile_m=32, tile_n=64, split_k=1)), cute(MMA), cute(wgmma(32, 128, 8, 3))]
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


def name(value):
    return str(value).removeprefix("torch.").replace(" ", "")
