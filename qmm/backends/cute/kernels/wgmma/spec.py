"""What the `wgmma` kernel takes, and its candidate tilings."""

from collections.abc import Iterator

from qmm.backends.base import Problem
from qmm.backends.candidates import Tiling, require
from qmm.backends.cute.hopper.spec import HopperSpec
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.backends.cute.planning import pairs
from qmm.backends.cute.planning.spec import token_tiles
from qmm.errors import UnsupportedError
from qmm.layouts.groups import TILE_K

_FEATURES = {4: (64, 128), 8: (128, 256), 12: (192,)}  # `tile_n`, by warps.
# More `tile_m` for FP8 activations, by the weight's bits and `tile_n`. Eight bits have `direct` too.
_FP8_TILES = {(4, 64): (144,), (4, 128): (144, 160, 176, 224, 288, 320), (4, 192): (144, 160), (4, 256): (112,)}
_FP8_TILES |= {(8, 64): (144,), (8, 128): (144, 160, 288), (8, 192): (144,)}


def _is_worth_compiling(problem: Problem, tiling: Tiling) -> bool:
    """False for tilings that another always matches, and that would only add kernels to the cache."""
    if (tiling.tile_m, tiling.warps) == (256, 4):
        return False
    if problem.act_group and (tiling.tile_m == 176 or (tiling.tile_m, tiling.tile_n) == (144, 64)):
        return False
    if pairs.is_unpromoted(problem) and not problem.grouped and (tiling.tile_m, tiling.tile_n) == (160, 256):
        return False
    if problem.grouped or pairs.promotes(problem):
        return problem.grouped or (tiling.tile_m, tiling.warps) != (32, 12)
    most_tokens = 32 if tiling.split_k > 1 else 128 if problem.weight.kind.element.bits > 4 else 256
    return tiling.tile_n < 256 or tiling.tile_m <= most_tokens


class WgmmaSpec(HopperSpec):
    variant, sizes = Wgmma, ((8, *range(16, 257, 16), 288, 320), (64, 128, 192, 256), (TILE_K,), (4, 8, 12))

    def check(self, problem: Problem, tiling: Tiling) -> None:
        require(tiling, "warps", _FEATURES)
        require(tiling, "tile_n", _FEATURES[tiling.warps], f" with {tiling.warps} warps")
        most_tokens = 192 if tiling.warps == 12 else 256  # ptxas holds one MMA to the registers at launch.
        others = (8, 288, 320) if pairs.promotes(problem) and tiling.warps < 12 else (8,)  # FP8 multiplies in pieces.
        if tiling.tile_m not in (*others, *range(16, most_tokens + 1, 16)):
            allowed = f"{', '.join(map(str, others))} or a multiple of 16 up to {most_tokens}"
            raise UnsupportedError(f"tile_m must be {allowed}, got {tiling.tile_m}")
        super().check(problem, tiling)

    def candidates(self, problem: Problem, everything: bool) -> Iterator[Tiling]:
        for tile_n, warps in ((64, 4), (128, 8), (192, 12), (256, 8)):
            more = _FP8_TILES.get((problem.weight.kind.element.bits, tile_n), ())
            for tile_m in token_tiles(problem, tile_n, everything, more):
                tile_m = 8 if problem.m <= 8 and tile_m == 16 and not (problem.grouped or everything) else tile_m
                splits = self.splits(problem, tile_m, tile_n, TILE_K, warps)
                yield from (tiling for tiling in splits if everything or _is_worth_compiling(problem, tiling))

    def traits(self, kernel: Wgmma) -> list[str]:
        # The estimate of registers is high for these tiles, which are promoted in small pieces.
        slacks = {144: 12, 160: 20 if kernel.widens else 4} if kernel.promotes and not kernel.grouped else {}
        slack = slacks.get(kernel.tile_m, 4)
        holds = {
            "spills": kernel.registers(1) > kernel.register_budget + slack,
            "two_stages": kernel.stages == 2 and not kernel.promotes,  # It frees a stage only during the next.
            "short_pieces": kernel.tile_m == 320,  # Its pieces of 80 tokens wait more often.
            "one_warpgroup": kernel.warps == 4,
        }
        return [name for name in holds if holds[name]]
