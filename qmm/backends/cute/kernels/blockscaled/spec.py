"""What the `blockscaled` kernel takes."""

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.kernels.blockscaled.variant import BlockScaled
from qmm.backends.cute.planning.spec import KernelSpec
from qmm.formats import FORMATS


class BlockScaledSpec(KernelSpec):
    variant, sizes = BlockScaled, ((16, 32, 64, 128, 256), (64, 128, 256), (64, 128, 256), (4, 8))

    def serves(self, problem: Problem) -> bool:
        return problem.act is not None and problem.target.capability >= 120

    def check(self, problem: Problem, tiling: Tiling) -> None:
        super().check(problem, tiling)
        require(tiling, "tile_n", (64, 128) if tiling.tile_m <= 64 else (128, 256), f" with tile_m={tiling.tile_m}")
        require(tiling, "warps", (8,) if tiling.tile_m * tiling.tile_n >= 8192 else (4,), " with this tile")
        weight_scales = problem.encoding.scale_dtype and not problem.weight.kind.rounded_to
        if FORMATS[str(problem.act)].scale == "float" and (problem.act_group or weight_scales):
            require(tiling, "tile_k", (128, 256), " with float scales in groups")

    def stages(self, tiling: Tiling, kernel: BlockScaled, half: int, whole: int) -> int:
        return min(half if kernel.ctas_per_sm > 1 and half >= 3 else whole, 8)
