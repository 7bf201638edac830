"""The kernels that cases are drawn over. The CuTe ones are among those that the suite compiles."""

from dataclasses import dataclass, replace

import torch

import qmm
from qmm.backends import cute
from qmm.backends.base import Problem, Target
from qmm.epilogue import PLAIN
from qmm.formats import BLOCK, FORMATS
from qmm.layouts.packing import describe
from qmm.ops import layer
from qmm.ops.checks import resolve_act
from tests import model, tilings
from tests.support import BF16, FP16, FP32, KINDS, SPARSE_KINDS, Kind

HOPPER = "sm_90"
SWIGLU = qmm.Epilogue("silu", gated=True)
# The epilogue and the residual's dtype of a use.
FUSIONS = {"gated": (qmm.Epilogue("relu", gated=True, limit=40), BF16), "residual": (PLAIN, BF16)}
LAYER_USES = ("unsorted-layer", "layer")
GIVEN_FP8 = ("fast", "codes")  # These uses pass `Activations`.
OTHER_TILING = tilings.wgmma(32, 128, 8, 3)  # A batch-invariant row must get the same bits from it.


@dataclass(frozen=True)
class Kernel:
    kind: Kind
    config: qmm.Config  # a split stands for every split
    dtype: torch.dtype = BF16
    out_dtype: torch.dtype = BF16
    arch: str = HOPPER  # any other runs through `tests.model`
    grouped: bool = False
    # Run-time values in CuTe. Triton compiles them in, so each of its kernels has one.
    bias_dtypes: tuple = (None, BF16, FP16, FP32)
    aligned_outs: tuple = (False, True)
    use: str | None = None  # One of `FUSIONS` or `LAYER_USES`, or "fast", "codes", "invariant" or "gradient".

    @property
    def backend(self):
        return "triton" if self.config.kernel == "dot" else "cute"

    @property
    def split(self):
        return (self.config.split_k or 1) > 1

    @property
    def family(self):
        """Kernels of one family load, wait and store in the same way."""
        act = self.kind.act if self.config.kernel == "wgmma" or self.kind.act == "int8" else self.kind.act and "act"
        large = self.config.kernel in ("wgmma", "direct") and self.config.tile_m > 64 and "large"
        traits = [act, large, self.split and "split", self.grouped and "grouped", self.kind.sparse and "sparse"]
        traits.append((self.kind, self.config) in tilings.DRAINED and self.use in FUSIONS and "drained")
        return "-".join([self.backend, self.config.kernel, *filter(None, [*traits, self.use])])

    @property
    def has_two_decoders(self):
        kind = self.kind
        grouped = isinstance(FORMATS[kind.format].resolve_group_size(kind.group_size, kind.sparse), int)
        plain = kind.act is None and kind.offsets is None and kind.format not in ("nvfp4", "int4_fp8")
        return grouped and plain and kind.scales in (BF16, FP32) and self.dtype == BF16

    def __str__(self):
        return " ".join(map(tilings.name, [self.family, self.arch, self.kind, self.dtype, self.out_dtype, self.config]))

    def problems(self, spec, m):
        """The kernel's one problem, or the two of an expert layer."""
        plain = Problem(spec, m, self.dtype, self.out_dtype, Target.named(self.arch), *resolve_act(spec, None, None))
        if self.use in LAYER_USES:
            first, second = layer.routings(self.use == "layer", 1)
            return [replace(plain, epilogue=SWIGLU, routing=first), replace(plain, routing=second)]
        if self.use in GIVEN_FP8:
            return [replace(plain, act="fp8", act_group=None, fast=self.use == "fast", quantized_already=True)]
        epilogue, residual_dtype = FUSIONS.get(self.use, (PLAIN, None))
        return [replace(plain, epilogue=epilogue, residual_dtype=residual_dtype)]

    def compiled_as(self):
        """The CuTe variants, each with its architecture."""
        spec = replace(describe(self.kind.random(8, 4096, device="cpu")), experts=2 if self.grouped else None)
        return [kernel for x in self.problems(spec, 1) for kernel in cute._kernels(x, cute.plan(x, self.config))]

    def compile(self):
        for kernel in self.compiled_as():
            (cute.cache if self.arch == HOPPER else model).ensure(*kernel)


def _cute_configs(parameters):
    return [parameter.values[1] for parameter in parameters if hasattr(parameter, "values")]


def _cute_kernels():
    loops, pair_tiles = _cute_configs(tilings.MAIN_LOOPS), _cute_configs(tilings.PAIR_TILINGS)
    for index, kind in enumerate(KINDS):
        yield Kernel(kind, loops[index % 3], *[(BF16, FP16)[index % 2]] * 2)
    for config in _cute_configs(tilings.TILINGS)[::2]:
        yield Kernel(Kind("int4", global_scale="rows"), config)
    for config, out_dtype in zip(loops, (FP16, FP32, FP32), strict=True):
        yield Kernel(Kind("int4"), config, BF16, out_dtype)
    for index, (kind, act) in enumerate(tilings.CUTE_PAIRS):
        yield Kernel(replace(kind, act=act), pair_tiles[index % len(pair_tiles)])
    for kind, config in tilings.DIRECT + tilings.UNFILLED[2:] + tilings.TWO_DECODERS[3:]:
        yield Kernel(kind, config)
    for kind, dtype, config in tilings.HOPPER_SPARSE[::3]:
        yield Kernel(kind, config, dtype, dtype)
    families = {}
    for arch, kind, config in tilings.GROUPED:
        kernel = Kernel(kind, config, arch=arch, grouped=True)
        families.setdefault(kernel.family, kernel)
    yield from families.values()
    for kind, tile in [case for case in tilings.sm120_tiles(False) if case[0].act][::5]:
        yield Kernel(kind, replace(tile, split_k=1), arch="sm_120")
    for arch, kind, config in tilings.BYTE_PAIRS:
        yield Kernel(kind, config, arch=arch)
    for arch, kind, tile_m, dtype in tilings.QUANTIZING:
        yield Kernel(kind, tilings.few_rows(tile_m), dtype, FP32, arch)
    yield Kernel(tilings.SM120_PAIRS[0], replace(tilings.blockscaled(32, 64, 128), split_k=3), arch="sm_121")


def _triton_kernels():
    pairs = [
        Kind("int4", act="fp8"),
        Kind("fp8", BLOCK, FP32, act="fp8"),
        Kind("int8", scales=FP32, act="int8"),
        Kind("nvfp4", global_scale="rows", act="nvfp4"),
        Kind("mxfp4", act="mxfp8"),
        Kind("mxfp6_e2m3", act="mxfp6_e2m3"),
    ]
    sparse_pairs = [Kind("fp8", scales=FP32, act="fp8", sparse=True), Kind("mxfp4", act="mxfp4", sparse=True)]
    dense = [*KINDS[::2], *pairs, *SPARSE_KINDS[::4], *sparse_pairs]
    stacked = [Kind("int4", 64, zeros=True, group_index="even"), Kind("mxfp4"), pairs[1], pairs[3], SPARSE_KINDS[0]]
    tiles = [(32, 64, 64, 1), (16, 64, 128, 2), (64, 128, 64, 1), (64, 64, 128, 1), (128, 128, 64, 2)]
    for index, kind in enumerate(dense + stacked):
        (tile_m, tile_n, tile_k, split_k), grouped = tiles[index % len(tiles)], index >= len(dense)
        sizes = {"tile_m": tile_m, "tile_n": tile_n, "tile_k": 128 if kind.sparse else tile_k}
        config = qmm.Config(kernel="dot", **sizes, warps=4, stages=3, split_k=1 if grouped else split_k)
        dtype = (BF16, FP16)[index % 2]
        ends = ((None, BF16, FP16, FP32)[index // 2 % 4],), (index % 3 == 0,)
        yield Kernel(kind, config, dtype, FP32 if index % 7 == 6 else dtype, HOPPER, grouped, *ends)


def _other_uses():
    aligned = {"bias_dtypes": (BF16,), "aligned_outs": (True,)}
    for index, (arch, kind, config) in enumerate(tilings.EPILOGUES):
        ends = aligned if config.kernel == "dot" else {}
        yield from (Kernel(kind, config, arch=arch, **ends, use=use) for use in FUSIONS)
        if index in (0, 2, 4, 6, 8, 9):
            yield Kernel(kind, config, arch=arch, grouped=True, **ends, use="gated")
    for index, (kind, config) in enumerate(tilings.DRAINED):
        yield Kernel(kind, config, use="residual")
        yield Kernel(kind, config, grouped=index % 2 == 0, use="gated")
    for arch, kind, config, is_sorted in tilings.LAYERS:
        biases = (BF16,) if config.kernel == "dot" else Kernel.bias_dtypes
        yield Kernel(kind, config, BF16, BF16, arch, True, biases, use=LAYER_USES[is_sorted])
    for kind, config in tilings.FAST:
        yield Kernel(kind, config, BF16, FP32, use="fast")
    for index, (kind, config) in enumerate(tilings.READING_CODES):
        yield Kernel(kind, config, BF16, FP32, grouped=index % 2 == 1, use="codes")
    for config in (tilings.wgmma(256, 128, 8, 3), tilings.wgmma(128, 256, 8, 4), OTHER_TILING):
        yield Kernel(Kind("int4"), config, use="invariant")
    dot = tilings.EPILOGUES[0][2]
    for index, kind in enumerate(KINDS[::3]):
        yield Kernel(kind, dot, grouped=index % 2 == 0, **aligned, use="gradient")


KERNELS = [*_triton_kernels(), *_cute_kernels(), *_other_uses()]
