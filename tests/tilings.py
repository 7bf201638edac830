"""The configs that tests force: a covering sample of each backend's kernels."""

from dataclasses import replace

import pytest

import qmm
from qmm.backends.cute.runtime import cache
from qmm.formats import BLOCK, FORMATS
from tests.support import BF16, FP16, FP32, Kind

MMA = qmm.Config(kernel="mma", tile_m=16, tile_n=32, warps=4, stages=2)


def few_rows(tile_m, warps=2):
    return replace(MMA, tile_m=tile_m, warps=warps)


def wgmma(tile_m, tile_n, warps, stages, split_k=1):
    return qmm.Config(kernel="wgmma", tile_m=tile_m, tile_n=tile_n, warps=warps, stages=stages, split_k=split_k)


def direct(*fields):
    return replace(wgmma(*fields), kernel="direct")


def multistage(tile_m, tile_n, warps, stages, split_k=1):
    return qmm.Config(kernel="multistage", tile_m=tile_m, tile_n=tile_n, warps=warps, stages=stages, split_k=split_k)


def blockscaled(tile_m, tile_n, tile_k):
    return qmm.Config(kernel="blockscaled", tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, split_k=1)


def cute(*values):
    return pytest.param("cute", *values, marks=pytest.mark.cute)


# One of each mainloop. Forced, so that which kernels are needed does not depend on the shapes that are drawn.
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
        (2, 16, 16, 3), (4, 48, 8, 2), (8, 64, 1, 4), (24, 48, 8, 2), (32, 64, 2, 2), (8, 32, 16, 2), (2, 64, 16, 2),
    ]),
    *(cute(wgmma(*fields)) for fields in [
        (8, 64, 4, 8, 8), (16, 128, 4, 4, 3), (48, 256, 8, 2, 5), (64, 128, 8, 4, 2), (128, 256, 8, 4),
        (192, 192, 12, 3), (256, 128, 8, 3), (128, 64, 4, 5, 2), (192, 128, 8, 4, 3), (8, 256, 8, 8),
    ]),
    *(cute(multistage(*fields)) for fields in [
        (16, 64, 4, 8, 7), (64, 128, 8, 2, 2), (64, 256, 4, 3), (128, 128, 4, 4), (128, 256, 8, 3, 3),
    ]),
]  # fmt: skip
PAIR_TILINGS = [
    ("triton", qmm.Config(tile_m=64)),
    *map(cute, [wgmma(16, 64, 4, 4, 3), wgmma(256, 128, 8, 4), wgmma(128, 192, 12, 3, 2), wgmma(64, 256, 8, 2)]),
    cute(wgmma(8, 64, 4, 8, 2)),
]
CUTE_PAIRS = [
    (Kind("int4"), "fp8"),
    (Kind("int4", 256, FP16, zeros=True, group_index="even"), "fp8"),
    (Kind("int4", "channel", FP32), "fp8"),
    (Kind("int4_fp8", global_scale="rows"), "fp8"),
    (Kind("fp8", scales=FP32), "fp8"),
    (Kind("fp8", BLOCK, FP32), "fp8"),
    (Kind("int8", scales=FP32), "int8"),
    (Kind("mxfp4", global_scale="rows"), "fp8"),
]
DIRECT = [
    (Kind("fp8", BLOCK, FP32, global_scale="rows", act="fp8"), direct(256, 128, 8, 4)),
    (Kind("fp8", BLOCK, BF16, act="fp8"), direct(128, 192, 8, 3, 2)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(128, 256, 8, 4)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(256, 64, 8, 3, 3)),
    (Kind("fp8", scales=FP32, act="fp8"), direct(128, 64, 8, 4)),
    (Kind("fp8", scales=FP32, act="fp8"), direct(256, 128, 8, 4)),
    (Kind("fp8", BLOCK, FP32, global_scale="rows", act="fp8"), direct(128, 96, 8, 7)),
    (Kind("fp8", BLOCK, BF16, act="fp8"), direct(192, 160, 12, 5, 2)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(128, 224, 8, 5)),
    (Kind("fp8", scales=FP32, act="fp8"), direct(256, 96, 8, 5, 3)),
    (Kind("fp8", scales=FP32, act="fp8"), direct(256, 160, 8, 4)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(192, 192, 12, 4)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(192, 64, 12, 6, 2)),
    (Kind("fp8", scales=FP32, act="fp8"), direct(192, 128, 12, 2, 3)),
]
# Tiles that share M evenly. All but FP8's choose their MMAs' width as they run.
UNFILLED = [
    (Kind("int4"), wgmma(256, 128, 8, 3)),
    (Kind("int4"), wgmma(128, 64, 4, 5, 2)),
    (Kind("int4"), wgmma(192, 128, 8, 4, 3)),
    (Kind("nvfp4"), wgmma(160, 256, 8, 3)),
    (Kind("mxfp4"), wgmma(128, 192, 12, 4, 2)),
    (Kind("int4", sparse=True), wgmma(192, 192, 12, 3)),
    (Kind("int8", scales=FP32, act="int8"), wgmma(256, 128, 8, 2, 2)),
    (Kind("int4_fp8", act="fp8"), wgmma(288, 128, 8, 2, 2)),
    (Kind("fp8", scales=FP32, act="fp8"), wgmma(288, 128, 8, 4)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), wgmma(96, 128, 8, 4, 2)),
    (Kind("int4_fp8", act="fp8"), wgmma(224, 128, 8, 5)),
    (Kind("int4", 256, FP16, zeros=True, act="fp8"), wgmma(160, 128, 8, 5, 2)),
    (Kind("fp8", scales=FP32, act="fp8"), wgmma(224, 128, 8, 4, 2)),
    (Kind("fp8", scales=FP32, act="fp8", sparse=True), wgmma(160, 128, 8, 5)),
    (Kind("int4_fp8", act="fp8"), wgmma(320, 128, 8, 4)),
    (Kind("int4_fp8", act="fp8"), wgmma(112, 256, 8, 4)),
    (Kind("int4", act="fp8"), wgmma(144, 192, 12, 4)),
    (Kind("fp8", scales=FP32, act="fp8"), wgmma(144, 192, 12, 4, 2)),
    (Kind("fp8", scales=FP32, act="fp8"), wgmma(144, 64, 4, 8)),
    (Kind("int4_fp8", act="fp8"), wgmma(160, 192, 12, 6)),
    (Kind("int4", act="fp8"), wgmma(176, 128, 8, 6)),
]
# Weights that have two decoders: with each loop for the slower one, and each shape of its batches.
TWO_DECODERS = [
    *UNFILLED[:3],
    (Kind("int4"), wgmma(160, 256, 8, 4)),
    (Kind("int8", 32, zeros=True), wgmma(192, 192, 12, 2)),
    (Kind("mxfp4"), wgmma(256, 128, 8, 3, 2)),
    (Kind("int4", sparse=True), wgmma(128, 256, 8, 4)),
    (Kind("int4", sparse=True), wgmma(256, 128, 8, 3)),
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
SM120_SPARSE = [
    Kind("nvfp4", global_scale="rows", act="nvfp4", sparse=True),
    Kind("mxfp4", act="mxfp4", sparse=True),
    Kind("mxfp8", act="mxfp8", sparse=True),
    Kind("mxfp6_e2m3", act="mxfp8", sparse=True),
]
_MORE_SM120_WEIGHTS = [
    Kind("fp8", scales=FP32, act="fp8", sparse=True),
    Kind("mxfp6_e3m2", act="mxfp6_e2m3", sparse=True),
    Kind("nvfp4", scales=None, act="nvfp4"),
    Kind("mxfp8_e5m2", act="mxfp6_e3m2"),
    Kind("fp8_e5m2", 256, BF16, act="fp8"),
    Kind("int4"),
]


def _byte_tile(arch, tile_m, tile_n, tile_k, split_k=1, warps=None):
    kernel = "blockscaled" if int(arch[3:]) >= 90 else "multistage"
    return qmm.Config(kernel=kernel, tile_m=tile_m, tile_n=tile_n, tile_k=tile_k, warps=warps, split_k=split_k)


_INT8, _INT4_BY_INT8 = Kind("int8", scales=FP32, act="int8"), Kind("int4", act="int8")
_FP8_BLOCKS = Kind("fp8", BLOCK, FP32, act="fp8")
# The 8-bit pairs on `mma.sync`: each way to widen, to sum and to promote, on each kernel.
BYTE_PAIRS = [(arch, kind, _byte_tile(arch, *tile)) for arch, kind, tile in [
    ("sm_120", _INT8, (128, 128, 128)),
    ("sm_120", _INT4_BY_INT8, (128, 128, 128)),
    ("sm_121", Kind("int4", 256, FP16, zeros=True, act="fp8"), (32, 64, 256, 2)),
    ("sm_120", Kind("int4_fp8", global_scale="rows", act="fp8"), (64, 128, 64)),
    ("sm_80", _INT8, (128, 128, 64, 1, 4)),
    ("sm_86", Kind("int4", "channel", FP32, zeros=True, act="int8"), (16, 64, 128, 3, 4)),
    ("sm_80", _INT4_BY_INT8, (64, 128, 128, 1, 4)),
    ("sm_89", Kind("int4", act="fp8"), (32, 128, 64, 1, 4)),
    ("sm_89", Kind("int4_fp8", act="fp8"), (64, 128, 128, 1, 8)),
    ("sm_89", _FP8_BLOCKS, (128, 128, 128, 1, 8)),
]]  # fmt: skip


def sm120_tiles(everything):
    """Pairs with listed tiles: all, or a sample that has each pair twice and each shape of tile once or more."""
    cases = []
    for index, kind in enumerate(SM120_PAIRS + SM120_SPARSE + _MORE_SM120_WEIGHTS):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(cache, "missing_compiler", lambda: None)
            options = {"act": kind.act, "group_size": kind.group_size, "sparse": kind.sparse}
            tiles = qmm.supported_configs(kind.format, arch="sm_120", **options)
        tiles = [tile for tile in tiles if everything or tile.kernel != "mma"]
        if kind in _MORE_SM120_WEIGHTS:
            tiles = tiles if everything and kind.act is None else [tiles[index % len(tiles)]]
        elif not everything:
            tiles = [tiles[(3 * index + 1) % len(tiles)], tiles[-1 - index % 3]]
        cases += [(kind, tile) for tile in tiles]
    return cases


_SPARSE_INT4, _SPARSE_FP8 = Kind("int4", sparse=True), Kind("fp8", scales=FP32, act="fp8", sparse=True)
HOPPER_SPARSE = [
    *((_SPARSE_INT4, dtype, config) for dtype in (BF16, FP16) for config in (MMA, wgmma(32, 128, 8, 3))),
    (_SPARSE_INT4, BF16, qmm.Config(kernel="mma", tile_m=2, tile_n=64, warps=8, stages=2)),
    *(
        (_SPARSE_INT4, BF16, wgmma(*x))
        for x in [(8, 64, 4, 8, 4), (128, 256, 8, 4), (256, 128, 8, 3), (192, 192, 12, 3)]
    ),
    (Kind("int4", 32, FP16, zeros=True, sparse=True), FP16, MMA),
    (Kind("int4", 64, FP32, global_scale="rows", sparse=True), BF16, wgmma(64, 256, 8, 3, 2)),
    (Kind("int8", scales=FP32, sparse=True), BF16, MMA),
    (Kind("int8", 128, zeros=True, sparse=True), BF16, wgmma(32, 128, 8, 3)),
    *((_SPARSE_FP8, BF16, wgmma(*x)) for x in [(16, 64, 4, 4, 3), (64, 256, 8, 4), (256, 128, 8, 4), (48, 128, 4, 3)]),
    (Kind("fp8", BLOCK, FP32, act="fp8", sparse=True), BF16, wgmma(64, 128, 8, 4)),
    (Kind("fp8", scales=FP32, sparse=True), BF16, wgmma(128, 256, 8, 3)),
    (Kind("fp8_e5m2", 64, FP16, sparse=True), FP16, wgmma(32, 128, 8, 3)),
    (Kind("fp8", BLOCK, FP32, sparse=True), BF16, MMA),
]
_GROUPED_LOOPS = [MMA, wgmma(32, 128, 8, 3)]
# Every format and pair on each architecture, and every way that a tile meets the scheduler.
GROUPED = [
    *(("sm_90", Kind(format, global_scale="scalar"), _GROUPED_LOOPS[i % 2]) for i, format in enumerate(FORMATS)),
    *(("sm_90", Kind("int4", 64, FP16, zeros=True, group_index="even"), config) for config in _GROUPED_LOOPS),
    *(("sm_90", Kind("int4"), wgmma(*fields)) for fields in [
        (8, 64, 4, 8, 3), (144, 256, 8, 4), (80, 192, 12, 3), (256, 128, 8, 3),
    ]),
    ("sm_90", Kind("mxfp4"), qmm.Config(kernel="mma", tile_m=2, tile_n=48, warps=8, stages=2)),
    *(("sm_90", replace(kind, act=act), wgmma(48, 128, 8, 3)) for kind, act in CUTE_PAIRS),
    ("sm_90", Kind("fp8", BLOCK, FP32, act="fp8"), wgmma(16, 64, 4, 4, 2)),
    *(("sm_90", *case) for case in (*DIRECT[:2], DIRECT[6], DIRECT[-3])),
    *(("sm_90", _SPARSE_INT4, config) for config in _GROUPED_LOOPS),
    ("sm_90", _SPARSE_FP8, wgmma(32, 128, 8, 3)),
    ("sm_120", Kind("nvfp4", global_scale="scalar"), MMA),
    ("sm_120", Kind("mxfp4"), multistage(128, 128, 4, 3)),
    ("sm_80", Kind("int4"), multistage(32, 128, 4, 3)),
    ("sm_89", _FP8_BLOCKS, _byte_tile("sm_89", 32, 128, 128, 1, 4)),
    ("sm_120", _INT4_BY_INT8, blockscaled(64, 128, 128)),
    *(("sm_120", kind, blockscaled(*tile)) for kind, tile in zip(SM120_PAIRS + SM120_SPARSE, [
        (128, 128, 128), (256, 128, 128), (16, 64, 256), (64, 128, 128), (128, 256, 64), (32, 128, 128), (64, 64, 128),
        (16, 128, 256), (64, 128, 256), (32, 64, 128), (16, 128, 256), (64, 128, 128),
    ], strict=True)),
]  # fmt: skip


# Every way that complete sums reach the epilogue: each kernel's stores, with and without each reduction.
EPILOGUES = [
    ("sm_90", Kind("int4"), qmm.Config(kernel="dot", tile_m=32, tile_n=64, tile_k=64, warps=4, stages=2, split_k=1)),
    ("sm_90", Kind("int4"), qmm.Config(kernel="dot", tile_m=16, tile_n=64, tile_k=128, warps=4, stages=2, split_k=3)),
    ("sm_90", Kind("int4"), MMA),
    ("sm_90", Kind("int4"), wgmma(144, 64, 4, 3)),
    ("sm_90", _SPARSE_INT4, wgmma(32, 128, 8, 3, 2)),
    ("sm_90", Kind("int4_fp8", act="fp8"), wgmma(48, 128, 8, 3)),
    ("sm_90", Kind("fp8", BLOCK, FP32, act="fp8"), direct(128, 96, 8, 4)),
    ("sm_90", Kind("fp8", scales=FP32, act="fp8"), direct(128, 64, 8, 4, 2)),
    ("sm_80", Kind("int4"), multistage(32, 128, 4, 3)),
    ("sm_120", SM120_PAIRS[0], blockscaled(64, 128, 128)),
    ("sm_120", SM120_PAIRS[2], replace(blockscaled(32, 64, 128), split_k=2)),
    ("sm_90", Kind("int4"), wgmma(128, 256, 8, 4)),
    ("sm_90", Kind("int4"), wgmma(128, 64, 4, 5, 2)),
    ("sm_90", Kind("int4"), wgmma(256, 128, 8, 3, 2)),
    ("sm_90", Kind("int4"), wgmma(48, 256, 8, 2, 3)),
]
# With a residual, the outputs of these leave through the ring: in one stage or several, and from each mainloop.
DRAINED = [
    (Kind("int4"), wgmma(80, 128, 8, 5)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), direct(128, 128, 8, 3)),
    (Kind("int4"), wgmma(160, 256, 8, 4)),
    (Kind("int8", scales=FP32, act="int8"), wgmma(192, 192, 12, 4)),
    (Kind("fp8", BLOCK, FP32, act="fp8"), wgmma(128, 128, 8, 5)),
    (Kind("mxfp4", act="fp8"), wgmma(256, 128, 8, 3)),
]


# Unpromoted FP8, with each way that a weight becomes bytes.
FAST = [
    (Kind("int4", global_scale="rows"), wgmma(16, 64, 4, 3)),
    (Kind("nvfp4", global_scale="scalar", act="nvfp4"), wgmma(32, 64, 4, 3, 2)),
    (Kind("mxfp4"), wgmma(80, 64, 4, 3)),
    (Kind("fp8", scales=FP32), wgmma(256, 128, 8, 4)),
    (Kind("int4_fp8"), wgmma(128, 256, 8, 4)),
    (Kind("int4", "channel", FP32, zeros=True), wgmma(32, 64, 4, 3)),
    (Kind("int4", 32, FP16, zeros=True, offsets=FP16), wgmma(192, 192, 12, 3)),
    (Kind("mxfp6_e2m3", act="mxfp8"), wgmma(64, 128, 8, 3)),
    (Kind("int8", 128), wgmma(64, 128, 8, 3)),
    (Kind("fp8_e5m2", 64), wgmma(64, 128, 8, 3)),
    (Kind("mxfp4", global_scale="rows", act="mxfp8"), wgmma(256, 128, 8, 4)),
    (Kind("mxfp4"), wgmma(128, 256, 8, 6)),
]
# The `mma` tiles that widen given FP8 codes.
READING_CODES = [
    (Kind("int4", act="fp8"), few_rows(2)),
    (Kind("fp8", scales=FP32, act="fp8"), MMA),
    (Kind("mxfp4", act="fp8"), few_rows(4)),
    (Kind("int4", 64, zeros=True, group_index="even", act="fp8"), few_rows(8, 8)),
    (Kind("int4_fp8", act="fp8"), few_rows(24, 4)),
]
# The `mma` tiles that quantize their own tokens, with each kind of scale.
QUANTIZING = [
    ("sm_89", SM120_PAIRS[0], 4, BF16),
    ("sm_90", Kind("fp8", scales=FP32, act="fp8"), 2, FP16),
    ("sm_120", _FP8_BLOCKS, 2, BF16),
    ("sm_90", Kind("int4", sparse=True, act="fp8"), 2, BF16),
    ("sm_120", SM120_PAIRS[0], 2, BF16),
    ("sm_120", SM120_PAIRS[1], 2, FP16),
    ("sm_121", SM120_PAIRS[3], 4, BF16),
    ("sm_80", _INT4_BY_INT8, 4, BF16),
]
_DOT = qmm.Config(kernel="dot", tile_m=16, tile_n=64, tile_k=128, warps=4, stages=2, split_k=1)
# An expert layer with both products on one tiling, and whether its slots are sorted: every way to gather and to add.
LAYERS = [
    ("sm_90", Kind("int4"), _DOT, True),
    ("sm_90", _FP8_BLOCKS, _DOT, False),
    ("sm_90", Kind("int4", global_scale="rows"), MMA, True),
    ("sm_90", Kind("mxfp4"), qmm.Config(kernel="mma", tile_m=2, tile_n=32, warps=8, stages=2), False),
    ("sm_90", Kind("int4"), wgmma(144, 128, 8, 3), True),
    ("sm_90", _FP8_BLOCKS, wgmma(16, 64, 4, 4, 2), False),
    ("sm_120", SM120_PAIRS[0], blockscaled(64, 128, 128), True),
    ("sm_90", Kind("nvfp4", global_scale="scalar"), wgmma(48, 64, 4, 3, 2), True),
    ("sm_90", Kind("nvfp4", global_scale="rows", act="nvfp4"), _DOT, True),
    ("sm_90", Kind("int4", 64, FP16, zeros=True, group_index="even"), wgmma(8, 64, 4, 4), True),
    ("sm_90", _SPARSE_INT4, wgmma(256, 128, 8, 3), True),
    ("sm_90", Kind("int4_fp8", act="fp8"), wgmma(80, 192, 12, 3), True),
    ("sm_90", _FP8_BLOCKS, wgmma(112, 128, 8, 3), True),
    ("sm_90", Kind("fp8", scales=FP32, act="fp8"), direct(128, 96, 8, 4), True),
    ("sm_80", Kind("int4"), multistage(64, 128, 4, 3), True),
    ("sm_120", SM120_PAIRS[1], blockscaled(128, 128, 64), True),
    ("sm_120", SM120_PAIRS[2], blockscaled(16, 64, 256), False),
    ("sm_120", _FP8_BLOCKS, blockscaled(32, 128, 128), True),
    ("sm_89", _FP8_BLOCKS, _byte_tile("sm_89", 64, 128, 128, 1, 4), True),
    ("sm_120", _INT8, blockscaled(16, 64, 256), False),
    ("sm_90", Kind("int4"), wgmma(144, 256, 8, 4), True),
    ("sm_120", SM120_PAIRS[0], few_rows(2, 8), False),
    ("sm_90", _FP8_BLOCKS, few_rows(2, 16), False),
    ("sm_90", Kind("int4"), wgmma(16, 192, 12, 6), True),
]


def name(value):
    return str(value).removeprefix("torch.").replace(" ", "")
