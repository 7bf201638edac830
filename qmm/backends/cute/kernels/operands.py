"""The run-time arguments of every kernel, and the reads and writes at either end of a main loop."""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
import torch
from cutlass import Float32, Int32, Int64

from qmm.backends.cute.kernels import ptx
from qmm.backends.cute.kernels.variants import BIAS_KINDS
from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.groups import TILE_K
from qmm.layouts.rows import GIVEN_PLANE, PLANES


class Operands(NamedTuple):
    """In the order that `cute.launcher` passes them. Int64s are addresses, or strides in bytes."""

    a: Int64
    a_stride: Int64
    token_scales: Int64
    tile_scales: Int64
    words: Int64
    groups: Int64
    rows: Int64
    foldable: Int64
    bias: Int64
    bias_kind: Int32
    out: Int64
    out_stride: Int64
    partials: Int64
    ends: Int64
    experts: Int32
    m: Int32
    n: Int32
    k: Int32
    record_tiles: Int32
    split_k: Int32
    grid: Int32
    prefetch_tiles: Int32
    tile_tokens: Int32
    token_tiles: Int32


def k_tiles(p):
    return (p.k + (TILE_K - 1)) >> 7


def row_blocks(p):
    return (p.n + (BLOCK_ROWS - 1)) >> 6


def record_step(p):
    """1 if each K tile has a record of its own, 0 if they share one."""
    return Int32(p.record_tiles > 1)


def block_codes(p, variant, block):
    return p.words + Int64(block) * Int64(k_tiles(p)) * variant.encoding.tile_bytes


def block_records(p, variant, block):
    return p.groups + Int64(block) * Int64(p.record_tiles) * (4 * variant.encoding.record_bytes)


def of_expert(p, variant, expert, stop):
    """The operands with one expert's weight, and with M at the end of its rows."""
    block, bias_size = expert * row_blocks(p), cutlass.select_(p.bias_kind == BIAS_KINDS["float32"], Int32(4), Int32(2))
    return p._replace(
        words=block_codes(p, variant, block),
        groups=block_records(p, variant, block),
        rows=p.rows + Int64(block) * ((GIVEN_PLANE + 1) * BLOCK_ROWS * 8),
        bias=p.bias + Int64(expert * p.n) * Int64(bias_size),
        m=stop,
    )


def factors_address(p, variant, feature):
    padded = row_blocks(p) * BLOCK_ROWS
    plane = PLANES[torch.float16 if variant.operand == "float16" else torch.bfloat16]
    return p.rows + Int64(plane * padded + cutlass.min(feature, padded - 2)) * 8


def load_factors(p, variant, feature):
    """`pre` and `post` of an even feature and the next."""
    values = ptx.load("global", factors_address(p, variant, feature), 16, Float32)
    return values[0::2], values[1::2]


def load_token_scale(p, token):
    return ptx.load("global", p.token_scales + 4 * Int64(cutlass.min(token, p.m - 1)), 4, Float32)[0]


def float_scales(p, k_tile):
    """The address of every token's float scale for a K tile."""
    return p.tile_scales + 4 * Int64(k_tile) * Int64((p.m + 3) & -4)


def float_scale_bytes(p, variant, token):
    """Of those, what the tile that starts at `token` has."""
    return 4 * cutlass.min(((p.m + 3) & -4) - token, variant.tile_m)


def load_foldable(p):
    return cute.arch.make_warp_uniform(ptx.load("global", p.foldable, 4)[0]) != 0


@cute.jit
def load_bias(p, feature):
    """Of an even feature and the next."""
    first, second = Float32(0.0), Float32(0.0)
    if p.bias_kind != 0:
        indices = [Int64(cutlass.min(feature + i, p.n - 1)) for i in range(2)]
        if p.bias_kind == BIAS_KINDS["float32"]:
            first, second = [ptx.load("global", p.bias + 4 * i, 4, Float32)[0] for i in indices]
        else:
            halves = [ptx.load("global", p.bias + 2 * i, 2)[0] for i in indices]
            pair = halves[0] | (halves[1] << 16)
            first, second = ptx.from_pair("bfloat16", pair)
            if p.bias_kind == BIAS_KINDS["float16"]:
                first, second = ptx.from_pair("float16", pair)
    return first, second


def finish_quad(sums, post, bias, token_scales=None):
    """A quad is an MMA's accumulator: two tokens of one feature, then the same of the next feature."""
    if token_scales is not None:
        return [x * token_scales[i % 2] * post[i // 2] + bias[i // 2] for i, x in enumerate(sums)]
    return [x * post[i // 2] + bias[i // 2] for i, x in enumerate(sums)]


def size_of(dtype):
    return 4 if dtype == "float32" else 2


def can_store(p, dtype, count):
    """Whether `count` neighbouring features make one aligned store."""
    return (Int32(p.out | p.out_stride) & (count * size_of(dtype) - 1)) | (p.n & (count - 1)) == 0


def store_run(dtype, address, values, inside, whole):
    """Neighbouring features of one token, each if it is `inside` the output; in one store if `whole`."""
    size = size_of(dtype)
    if whole:
        pairs = zip(values[::2], values[1::2], strict=True)
        ptx.store("global", address, values if size == 4 else [ptx.to_pair(dtype, *pair) for pair in pairs], inside[0])
        return
    for i, value in enumerate(values):
        if size == 4:
            ptx.store("global", address + 4 * i, [value], inside[i])
        else:
            ptx.store_half(address + 2 * i, ptx.to_pair(dtype, value, value), inside[i])


def store_quads_as(p, dtype, token, feature, quads, paired, stride=8):
    """Store quads of one pair of features, for tokens that go up by `stride`."""
    first = p.out + Int64(token) * p.out_stride + Int64(feature) * size_of(dtype)
    tokens_left = [cutlass.select_(feature + i < p.n, p.m - token, Int32(0)) for i in range(2)]
    addresses, step = [first, first + p.out_stride], stride * p.out_stride
    for octet, quad in enumerate(quads):
        for odd, address in enumerate(addresses):
            store_run(dtype, address, quad[odd::2], [stride * octet + odd < left for left in tokens_left], paired)
        addresses = [address + step for address in addresses]


@cute.jit
def store_quads(p, variant: cutlass.Constexpr, token, feature, quads):
    if can_store(p, variant.out_dtype, 2):
        store_quads_as(p, variant.out_dtype, token, feature, quads, True)
    else:
        store_quads_as(p, variant.out_dtype, token, feature, quads, False)
