"""What the `mma` kernel takes, and its candidate tilings."""

from collections.abc import Iterator

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.backends.cute.planning.spec import BESIDE_ANOTHER, KernelSpec
from qmm.formats import ceil_div, round_up
from qmm.layouts.groups import TILE_K


def _exclusive_width(problem: Problem) -> int | None:
    """For an MLP's down projection, the `tile_n` that gives each SM at most one CTA of 16 warps, if that fits.

    Such a product starts, by PDL, while the gated one before it holds most SMs. Smaller CTAs then pile up on the few
    that are free, and take up to twice as long.
    """
    weight, width = problem.weight, max(32, round_up(ceil_div(problem.weight.n, problem.target.processors), 16))
    bits, is_dense = weight.kind.element.bits, problem.target.capability == 90 and not problem.grouped
    fits = width * bits <= 256 and (width < 64 or problem.m <= 2)  # In shared memory, and without spills.
    return width if is_dense and fits and weight.k > 2 * weight.n >= 896 * bits else None


class MmaSpec(KernelSpec):
    variant, most_parts = Mma, 1
    sizes = ((2, 4, 8, 16, 24, 32), (16, 32, 48, 64), (TILE_K,), (1, 2, 4, 8, 16))

    def serves(self, problem: Problem) -> bool:
        """Its warps share K, so it is batch-invariant only with itself, where it is the only kernel."""
        is_alone = problem.weight.sparse and problem.target.capability != 90
        return problem.act is None and (is_alone or not problem.invariant)

    def check(self, problem: Problem, tiling: Tiling) -> None:
        super().check(problem, tiling)
        if problem.invariant:
            require(tiling, "warps", (4,), " to be batch-invariant")
        if top_k := problem.routing and problem.routing.top_k:
            require(
                tiling, "warps", [count for count in self.sizes[3] if count >= top_k], f" with {top_k} experts a token"
            )

    def stages(self, tiling: Tiling, kernel: Mma, half: int, whole: int) -> int:
        return min(half if tiling.stages == BESIDE_ANOTHER or half >= 5 else whole, 3 if tiling.warps > 4 else 4)

    def candidates(self, problem: Problem, everything: bool) -> Iterator[Tiling]:
        m, tiles = problem.m, []
        if problem.by_slot:
            m, tiles = 1, [(2, tile_n, 16, 3) for tile_n in (16, 32)] + [(2, 16, 8, 3)]
        elif problem.grouped:  # This leaves room for an expert with several times its share.
            m = next((size for size in (2, 8, 16) if 4 * m <= size * (problem.weight.experts or 1)), m)
        if m <= 8 and not everything and (width := _exclusive_width(problem)):
            tiles = [(max(m, 2), width, 16, 2)]
        elif m <= 16 or everything:
            shapes = ((16, 8, 3), (32, 8, 3), (32, 4, BESIDE_ANOTHER), (48, 8, BESIDE_ANOTHER), (64, 8, BESIDE_ANOTHER))
            tiles += [(min(max(m, 2), 16), *shape) for shape in (*shapes, (32, 8, 2))]
        elif problem.weight.sparse and problem.target.capability != 90:  # No other kernel takes it here.
            tiles = [(32, 64, warps, 2) for warps in (2, 4)]
        return (Tiling(Mma.name, tile_m, tile_n, TILE_K, warps, stages) for tile_m, tile_n, warps, stages in tiles)

    def traits(self, kernel: Mma) -> list[str]:
        """Every warp reads all of the tokens, and a sparse MMA reads twice as many for each weight."""
        return ["two_sparse_octets" if kernel.sparse else "two_octets"] * (kernel.token_octets > 1)
