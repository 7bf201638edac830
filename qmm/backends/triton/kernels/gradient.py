"""The input's gradient, `grad @ w`, from the packed weight. It sums over N, and a tile has 128 columns of K.

As in `product`, the weight is the operand that stays in registers. A word holds two neighbouring rows of four columns,
so it is a lane's part of the transposed fragments too, if the tile's columns are taken in another order.
"""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import addresses, dequant, pdl, scheduler
from qmm.instructions import numbers


@triton.jit
def _transposed(tile, v: tl.constexpr):
    """[128, tile_n], with the weight's rows in their natural order."""
    tile = tile.reshape(v.tile_n // 16, 2, 8, 2, 4, 2, 2, 2, 2)  # strip, row, g, chunk, step, upper, t1, t0, odd
    return tile.permute(5, 3, 6, 8, 7, 4, 0, 2, 1).reshape(128, v.tile_n)


@triton.jit
def _by_token(sums, v: tl.constexpr):
    """Undo the order that `_transposed` gave the columns."""
    return sums.reshape(2, 2, 2, 2, 2, 4, v.tile_m).permute(6, 1, 5, 0, 2, 4, 3).reshape(v.tile_m, 128)


@triton.jit
def gradient(grad, words, groups, factors, units, ends, out, stride, m, n, k, record_tiles, experts, v: tl.constexpr):
    """One tile of one part of N. `out` is [parts, M, K rounded up to 8], and `stride` counts 8 elements.

    Row factors that differ go into the weights, as multiples of each expert's entry in any `units`.
    """
    row_blocks, k_tiles, steps = tl.cdiv(n, 64), tl.cdiv(k, 128), tl.cdiv(n, v.tile_n)
    part, parts, sizes = tl.program_id(1), tl.num_programs(1), (row_blocks, k_tiles, record_tiles)
    step, tile = tl.program_id(0) % k_tiles, tl.program_id(0) // k_tiles
    first_token, stop_token, expert, routed = tile * v.tile_m, m, 0, True
    pdl.wait(v)
    if ends is not None:
        expert, first_token, stop_token = scheduler.route(ends, experts, tile, m, v)
        if first_token >= stop_token:
            return
        routed = expert < experts
        steps, expert = tl.where(routed, steps, 0), tl.minimum(expert, experts - 1).to(tl.int64)
        words, groups, factors = addresses.of_expert((words, groups, factors), expert, sizes, v)
    token = first_token + tl.arange(0, v.tile_m)
    rows = grad + tl.minimum(token, stop_token - 1).to(tl.int64) * stride * 8
    if v.mma == "float16" and v.weight.scale != "e4m3":
        factors += 2 * 64 * row_blocks.to(tl.int64)
    if v.by_row:
        post = 1.0 if units is None else tl.load(units + expert)
    else:  # NVFP4's decoder applies its constant `pre` itself.
        post = tl.load(factors + 1) * (1.0 if v.weight.scale == "e4m3" else tl.load(factors))

    sums = tl.zeros((128, v.tile_m), tl.float32)
    for band in range(part * steps // parts, (part + 1) * steps // parts):
        feature = band * v.tile_n + tl.arange(0, v.tile_n)
        g = tl.load(rows[:, None] + feature[None, :], feature[None, :] < tl.cdiv(n, 8) * 8, other=0.0)
        blocks, records = addresses.of_tile(words, groups, band * v.tile_n, step, sizes, v)
        if v.by_row:
            own = factors + 2 * tl.minimum(dequant.features(band * v.tile_n, v), n - 1).to(tl.int64)
            w = dequant.halves(blocks, records, step, tl.load(own), False, v)
            factor = numbers.narrow(tl.load(own + 1) * (1 / post), w.dtype, v.machine)
            w = dequant.times(w, factor[:, None], v)
        else:
            w = dequant.halves(blocks, records, step, tl.full((v.tile_n,), 1.0, tl.float32), False, v)
        sums = numbers.dot(_transposed(w, v), g.T, sums, v.machine)

    y = _by_token(numbers.narrow(tl.where(routed, sums * post, 0.0), out.dtype.element_ty, v.machine), v)
    width, column = tl.cdiv(k, 8) * 8, step * 128 + tl.arange(0, 128)[None, :]
    inside = (token < stop_token)[:, None] & (column < width)
    tl.store(out + (part.to(tl.int64) * m + token[:, None]) * width + column, y, inside)
