"""What Hopper's warp-specialised kernels tell the planner alike."""

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling
from qmm.backends.cute.hopper.variant import LARGEST_CLUSTER, Hopper
from qmm.backends.cute.planning.spec import BESIDE_ANOTHER, KernelSpec


class HopperSpec(KernelSpec):
    most_parts, depths = LARGEST_CLUSTER, (BESIDE_ANOTHER, 0)

    def serves(self, problem: Problem) -> bool:
        return problem.target.capability == 90

    def stages(self, tiling: Tiling, kernel: Hopper, half: int, whole: int) -> int:
        spills = tiling.tile_n == 256 and not kernel.act_quantized  # It would, on half of an SM's registers.
        return min(half if (tiling.stages == BESIDE_ANOTHER or half >= 5) and not spills else whole, 8)
