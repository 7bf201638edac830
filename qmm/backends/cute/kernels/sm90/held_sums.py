"""A warpgroup's sums, where they stay put for a whole tile: PTX registers that are known by name.

As values, they would pass through every group of MMAs, and tracing and LLVM would take seconds over that.
"""

from cutlass import Float32, Int32

from qmm.backends.cute.kernels import ptx


def names(v):
    """For each of the warpgroup's blocks."""
    count = v.tile_m // 2
    return [[f"sum{block * count + i}" for i in range(count)] for block in range(v.blocks_per_warpgroup)]


def declare(v):
    """Before the kernel's first branch, so that this precedes every use in the PTX."""
    ptx.asm(f".reg .{'s32' if v.operand == 'int8' else 'f32'} sum<{sum(map(len, names(v)))}>;")


def clear(v):
    ptx.asm(" ".join(f"mov.b32 {name}, 0;" for block in names(v) for name in block))


def read(v):
    """Once the MMAs have been waited for."""
    kind = Int32 if v.operand == "int8" else Float32
    moves = [" ".join(f"mov.b32 ${i}, {name};" for i, name in enumerate(block)) for block in names(v)]
    return [ptx.asm(text, returns=[kind] * (v.tile_m // 2)) for text in moves]
