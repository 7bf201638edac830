"""Putting the zeros back into a sparse weight's tile. `layouts.metadata` says where the bits are."""

import triton
import triton.language as tl


@triton.jit
def _nibbles(blocks, step, v: tl.constexpr):
    """[tile_n, fours] with each four's nibble in the low bits, and the rows as `dequant` orders them."""
    w: tl.constexpr = v.weight
    strips: tl.constexpr = v.tile_n // 16
    per_lane: tl.constexpr = 2 // w.sparse_unit
    word = tl.arange(0, 128 * per_lane)
    place = word // (32 * per_lane) * w.chunk_words + word % (32 * per_lane) + 32 * w.element.bits
    x = tl.load(blocks[:, None] + step * (4 * w.chunk_words) + place[None, :])
    if w.element.is_integer:
        x = tl.join(x, x >> 16).reshape(strips, 8, 4, 2, 2).permute(0, 4, 1, 3, 2)  # from strip, g, t, word, row
        return (x.reshape(v.tile_n, 8, 1) >> 4 * tl.arange(0, 4)[None, None, :]).reshape(v.tile_n, 32)
    else:
        x = x.reshape(strips, 8, 2, 2, per_lane).permute(0, 3, 1, 4, 2)  # from strip, g, half, row, word
        x = x.reshape(v.tile_n, 2 * per_lane, 1) >> 4 * tl.arange(0, 8)[None, None, :]
        return x.reshape(v.tile_n, 16 * per_lane)


@triton.jit
def expand(kept, blocks, step, v: tl.constexpr):
    """[tile_n, 64] kept values, of a type whose zero has no bits set, to [tile_n, 128]."""
    unit: tl.constexpr = v.weight.sparse_unit
    first, second = tl.split(kept.reshape(v.tile_n, 32 // unit, 2, unit).permute(0, 1, 3, 2))
    nibbles, zero = _nibbles(blocks, step, v)[:, :, None], tl.zeros_like(first)
    low, high = nibbles & 3, nibbles & 12
    # The indices ascend, so the first is never 3 and the second never 0.
    at0, at3 = tl.where(low == 0, first, zero), tl.where(high == 12, second, zero)
    at1 = tl.where(low == 1, first, tl.where(high == 4, second, zero))
    at2 = tl.where(low == 2, first, tl.where(high == 8, second, zero))
    return tl.join(tl.join(at0, at2), tl.join(at1, at3)).permute(0, 1, 3, 4, 2).reshape(v.tile_n, 128)
