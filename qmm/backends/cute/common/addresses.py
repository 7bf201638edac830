"""Where a weight's parts and the activations' scales lie in global memory. A block is 64 rows of the weight."""

import cutlass
import torch
from cutlass import Boolean, Int32, Int64, cute

from qmm.backends.cute.common.args import BIAS_KINDS, KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.groups import TILE_K
from qmm.layouts.rows import GIVEN_PLANE, PLANES, always_foldable


def shared_base():
    return Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())


def k_tiles(p: KernelArgs):
    return (p.k + (TILE_K - 1)) >> (TILE_K.bit_length() - 1)


def n_blocks(p: KernelArgs):
    return (p.n + (BLOCK_ROWS - 1)) >> (BLOCK_ROWS.bit_length() - 1)


def record_step(p: KernelArgs):
    """1 if each K tile has a scale record of its own, and 0 if they share one."""
    return Int32(p.record_tiles > 1)


def block_codes(p: KernelArgs, v: Variant, block: Int32):
    return p.words + Int64(block) * Int64(k_tiles(p)) * v.encoding.tile_bytes


def block_records(p: KernelArgs, v: Variant, block: Int32):
    return p.groups + Int64(block) * Int64(p.record_tiles) * (4 * v.encoding.record_bytes)


def of_expert(p: KernelArgs, v: Variant, expert: Int32, stop: Int32):
    """The arguments with one expert's weight, and with M at the end of its rows."""
    block, size = expert * n_blocks(p), cutlass.select_(p.bias_kind == BIAS_KINDS["float32"], Int32(4), Int32(2))
    words, groups = block_codes(p, v, block), block_records(p, v, block)
    rows = p.rows + Int64(block) * ((GIVEN_PLANE + 1) * BLOCK_ROWS * 8)
    return p._replace(words=words, groups=groups, rows=rows, bias=p.bias + Int64(expert * p.n) * Int64(size), m=stop)


def row_factors(p: KernelArgs, v: Variant, feature: Int32, in_fp16: Boolean | None = None):
    """`in_fp16` overrides what the variant says of the range that weights are scaled into."""
    padded = n_blocks(p) * BLOCK_ROWS
    if in_fp16 is None:
        in_fp16 = v.rounds_weights or v.to_e5m2 or (v.operand == "float16" and not always_foldable(v.encoding))
    plane = (int if isinstance(in_fp16, bool) else Int32)(in_fp16) * PLANES[torch.float16]
    return p.rows + Int64(plane * p.plane_rows + cutlass.min(feature, padded - 2)) * 8


def float_scales(p: KernelArgs, k_tile: Int32):
    """The address of every token's float scale for a K tile."""
    return p.act_group_scales + 4 * Int64(k_tile) * Int64((p.m + 3) & -4)


def float_scale_bytes(p: KernelArgs, v: Variant, token: Int32):
    """The size of the float scales that the tile which starts at `token` has for one K tile."""
    return 4 * cutlass.min(((p.m + 3) & -4) - token, v.tile_m)
