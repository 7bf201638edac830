"""What the `direct` kernel takes."""

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.hopper.spec import HopperSpec
from qmm.backends.cute.kernels.direct.variant import Direct
from qmm.backends.cute.planning import pairs
from qmm.formats import BLOCK
from qmm.layouts.groups import TILE_K


class DirectSpec(HopperSpec):
    variant, sizes = Direct, ((128, 192, 256), tuple(range(64, 257, 32)), (TILE_K,), (8, 12))

    def serves(self, problem: Problem) -> bool:
        weight, is_fp8 = problem.weight, problem.weight.format == problem.act == "fp8"
        shares_scales = problem.encoding.scale_dtype is None or weight.group_size == BLOCK
        is_wanted = pairs.promotes(problem) and not problem.invariant  # It rounds in another order than `wgmma`.
        return super().serves(problem) and is_fp8 and shares_scales and not weight.sparse and is_wanted

    def check(self, problem: Problem, tiling: Tiling) -> None:
        super().check(problem, tiling)
        require(tiling, "warps", (12,) if tiling.tile_m == 192 else (8,), f" with tile_m={tiling.tile_m}")

    def traits(self, kernel: Direct) -> list[str]:
        name = "narrow_scaled_halves" if kernel.mma_n < 96 and kernel.act_group_scales else "narrow_halves"
        return [name] * (kernel.mma_n < min(kernel.tile_n, 128))  # Each half of such a tile reads the tokens again.
