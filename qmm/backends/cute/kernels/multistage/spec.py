"""What the `multistage` kernel takes."""

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.kernels.multistage.variant import Multistage
from qmm.backends.cute.planning.spec import KernelSpec
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.groups import TILE_K


class MultistageSpec(KernelSpec):
    variant, sizes = Multistage, ((16, 32, 64, 128), (64, 128, 256), (CHUNK_K, TILE_K), (4, 8))
    has_hopper_prices = False  # `wgmma` beats it everywhere.

    def serves(self, problem: Problem) -> bool:
        has_rival = problem.invariant and problem.target.capability == 90  # One kernel must serve every M.
        takes_act = problem.act is None or problem.target.capability < 90
        return takes_act and not problem.weight.sparse and not has_rival

    def check(self, problem: Problem, tiling: Tiling) -> None:
        if problem.act is None:
            require(tiling, "tile_k", (CHUNK_K,))
        super().check(problem, tiling)

    def stages(self, tiling: Tiling, kernel: Multistage, half: int, whole: int) -> int:
        return min(half if kernel.ctas_per_sm > 1 and half >= 3 else whole, 8 if kernel.acc_registers <= 32 else 4)
