"""A plain Triton product on row-major block-scaled operands, as a yardstick with none of qmm's layouts in the way."""

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def _product(a, a_scales, b, b_scales, out, size: tl.constexpr, tile_k: tl.constexpr, element: tl.constexpr):
    per_byte: tl.constexpr = 2 if element == "e2m1" else 1
    group: tl.constexpr = 16 if element == "e2m1" else 32
    rows, columns = 128 * tl.program_id(0) + tl.arange(0, 128), 128 * tl.program_id(1) + tl.arange(0, 128)
    sums = tl.zeros((128, 128), tl.float32)
    for step in range(size // tile_k):
        byte = step * (tile_k // per_byte) + tl.arange(0, tile_k // per_byte)[None, :]
        scale = step * (tile_k // group) + tl.arange(0, tile_k // group)[None, :]
        x = tl.load(a + rows[:, None] * (size // per_byte) + byte)
        y = tl.load(b + columns[:, None] * (size // per_byte) + byte)
        x_scales = tl.load(a_scales + rows[:, None] * (size // group) + scale)
        y_scales = tl.load(b_scales + columns[:, None] * (size // group) + scale)
        sums = tl.dot_scaled(x, x_scales, element, y.T, y_scales, element, sums)
    tl.store(out + rows[:, None] * size + columns[None, :], sums.to(tl.bfloat16))


def compile_for_sm120(format: str, size: int, tile_k: int, warps: int) -> bytes:
    element, scales = ("e2m1", "*fp8e4nv") if format == "nvfp4" else ("e4m3", "*u8")
    constants = {"size": size, "tile_k": tile_k, "element": element}
    pointers = {"a": "*u8", "a_scales": scales, "b": "*u8", "b_scales": scales, "out": "*bf16"}
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(pointers))}
    source = ASTSource(_product, pointers | dict.fromkeys(constants, "constexpr"), constants, aligned)
    return triton.compile(source, GPUTarget("cuda", 120, 32), {"num_warps": warps, "num_stages": 3}).asm["cubin"]
