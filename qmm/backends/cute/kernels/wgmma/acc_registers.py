"""A warpgroup's accumulators, where they stay put for a whole tile: PTX registers that are known by name.

As values, they would pass through every group of MMAs, and tracing and LLVM would take seconds over that.
"""

from cutlass import Float32, Int32

from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.instructions import ptx


def names(v: Wgmma):
    """The registers of each of the warpgroup's blocks."""
    count = v.tile_m // 2
    return [[f"sum{block * count + i}" for i in range(count)] for block in range(v.warpgroup_blocks)]


def declare(v: Wgmma):
    """Declare them before the kernel's first branch, so that this precedes every use in the PTX."""
    ptx.asm(f".reg .{'s32' if v.operand == 'int8' else 'f32'} sum<{sum(map(len, names(v)))}>;")


def clear(v: Wgmma):
    ptx.asm(" ".join(f"mov.b32 {name}, 0;" for block in names(v) for name in block))


def read(v: Wgmma):
    """Their values, once the MMAs have been waited for."""
    kind = Int32 if v.operand == "int8" else Float32
    moves = [" ".join(f"mov.b32 ${i}, {name};" for i, name in enumerate(block)) for block in names(v)]
    return [ptx.asm(text, returns=[kind] * (v.tile_m // 2)) for text in moves]
