"""What the kernels that give each warp a rectangle of the tile share: its place, its tokens and its epilogue.

A warp owns `warp_strips` neighbouring strips and every `token_warps`-th octet of tokens. A k-step is 32 bytes of a
token's row, whatever the operand.
"""

from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr

from qmm.backends.cute.kernels import operands, partial_sums, ptx, tiles
from qmm.backends.cute.kernels.variants import STEP_BYTES
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS


class Warp(NamedTuple):
    lane: Int32
    token: Int32  # its first, within the tile
    strip: Int32  # the same


class Job(NamedTuple):
    """A tile, and the rounds of K that one block sums for it."""

    token: Int32
    block: Int32
    alone: Boolean
    part: Int32
    start: Int32
    stop: Int32


def place_warp(v, index, lane):
    return Warp(lane, 8 * (index % v.token_warps), index // v.token_warps * v.warp_strips)


def job_count(p, v):
    return tiles.count(p, v) * parts(p, v)


def parts(p, v):
    return p.split_k if v.split else 1


def span(p, v, index):
    """A job's part of its tile, and its first and last rounds."""
    part = ptx.divide(index, parts(p, v))[1]
    return part, *tiles.share(ptx.ceil_div(p.k, v.round_k), part, parts(p, v))


def locate_job(p, v, index):
    """The operands as a job sees them, and the job."""
    own, tile = tiles.locate(p, v, ptx.divide(index, parts(p, v))[0])
    return own, Job(tile.token, tile.block, tile.alone, *span(p, v, index))


def claim_job(p, v, thread):
    own, tile = tiles.claim(p, v, thread, parts(p, v))
    return own, Job(tile.token, tile.block, tile.alone, *span(p, v, cute.arch.block_idx()[0]))


def strip_place(v, warp, strip, stage_bytes, strip_bytes):
    """Where one of the warp's strips starts, in a part of a stage that goes block by block."""
    return (warp.strip >> 2) * (stage_bytes // v.blocks) + (warp.strip & 3) * strip_bytes + strip * strip_bytes


def swizzled(v, place):
    """TMA's swizzle of a panel of tokens, which lets `ldmatrix` read eight rows at once."""
    return place ^ ((place >> 3) & (v.panel_bytes - 16))


def load_tokens(v, warp, base, step):
    """Each octet's two registers, for a k-step of the stage."""
    panel, column = divmod(STEP_BYTES * step, v.panel_bytes)
    row = warp.token + (warp.lane & 7) + (warp.lane >> 4) * v.octet_stride
    first = base + swizzled(v, row * v.panel_bytes + column + 2 * (warp.lane & 8))
    octets = []
    for octet in range(0, v.warp_octets, 2):
        registers = ptx.load_matrices(first + (panel * v.tile_m + octet * v.octet_stride) * v.panel_bytes)
        octets += [registers[:2], registers[2:]]
    return octets


def load_sparse_tokens(v, warp, base, step):
    """Four registers for each of half the octets: the first half at an even k-step, and the rest at the next."""
    panel, column = divmod(STEP_BYTES * (step & -2), v.panel_bytes)
    first = base + swizzled(v, (warp.token + (warp.lane & 7)) * v.panel_bytes + column + 16 * (warp.lane >> 3))
    rows = [panel * v.tile_m + octet * v.octet_stride for octet in step_octets(v, step)]
    return [ptx.load_matrices(first + row * v.panel_bytes) for row in rows]


def step_octets(v, step):
    half = v.warp_octets // 2
    return range(step % 2 * half, (step % 2 + 1) * half) if v.sparse else range(v.warp_octets)


def new_sums(v):
    sums = cute.make_rmem_tensor((4, v.warp_strips, v.warp_octets), Float32)
    for i in range(cute.size(sums)):  # `fill` would make them 64-bit pairs, which ptxas copies around a sparse MMA
        sums[i] = Float32(0.0)
    return sums


def get_quad(sums, strip, octet):
    return [sums[i, strip, octet] for i in range(4)]


def set_quad(sums, strip, octet, quad):
    for i, value in enumerate(quad):
        sums[i, strip, octet] = value


def features(v, warp, job):
    first = job.block * BLOCK_ROWS + warp.strip * STRIP_ROWS + 2 * (warp.lane >> 2)
    return [first + STRIP_ROWS * strip for strip in range(v.warp_strips)]


def _first_token(warp, job):
    return job.token + warp.token + 2 * (warp.lane & 3)


def load_ends(p, v, warp, job):
    """What `finish` needs: each strip's factors and biases, and each octet's token scales."""
    factors = [operands.load_factors(p, v, feature) for feature in features(v, warp, job)]
    posts, token_scales = [post for _, post in factors], [None] * v.warp_octets
    if v.narrow:  # its main loop has no use for `pre`
        posts = [[pre[i] * post[i] for i in range(2)] for pre, post in factors]
        tokens = [_first_token(warp, job) + octet * v.octet_stride for octet in range(v.warp_octets)]
        token_scales = [[operands.load_token_scale(p, token + odd) for odd in range(2)] for token in tokens]
    biases = [operands.load_bias(p, feature) for feature in features(v, warp, job)]
    if v.split:
        biases = [[cutlass.select_(job.part == 0, x, Float32(0.0)) for x in pair] for pair in biases]
    return posts, biases, token_scales


def _transposed(words, lane):
    """Exchange the index in `words` with the low bits of the lane's row pair."""
    words = list(words)
    for bit in (bit for bit in (1, 2) if bit < len(words)):
        upper = lane & (4 * bit) != 0
        for low, high in ((i, i | bit) for i in range(len(words)) if not i & bit):
            other = cute.arch.shuffle_sync_bfly(cutlass.select_(upper, words[low], words[high]), 4 * bit)
            words[low], words[high] = (
                cutlass.select_(upper, other, words[low]),
                cutlass.select_(upper, words[high], other),
            )
    return words


def _store_wide(p, v, warp, job, quads):
    """Lanes trade pairs until each has one strip's neighbours, so that a token's row is written in whole lines."""
    strip = (warp.lane >> 2) & (v.warp_strips - 1)
    token, feature = _first_token(warp, job), features(v, warp, job)[0] + (STRIP_ROWS - 2) * strip
    tokens_left = cutlass.select_(feature < p.n, p.m - token, Int32(0))
    first = p.out + Int64(token) * p.out_stride + Int64(feature) * 2
    for octet in range(v.warp_octets):
        for odd in range(2):
            words = _transposed([ptx.to_pair(v.out_dtype, *row[octet][odd::2]) for row in quads], warp.lane)
            ahead = octet * v.octet_stride + odd
            ptx.store("global", first + ahead * p.out_stride, words, ahead < tokens_left)


def _store_by_strip(p, v, warp, job, quads, dtype, paired):
    for feature, row in zip(features(v, warp, job), quads, strict=True):
        operands.store_quads_as(p, dtype, _first_token(warp, job), feature, row, paired, v.octet_stride)


@cute.jit
def finish(p, v: Constexpr, warp, job, sums, ends):
    posts, biases, token_scales = ends
    quads = [
        [operands.finish_quad(get_quad(sums, i, j), posts[i], biases[i], token_scales[j]) for j in range(v.warp_octets)]
        for i in range(v.warp_strips)
    ]
    if const_expr(v.split):
        _store_by_strip(partial_sums.into_part(p, job.part), v, warp, job, quads, "float32", True)
    else:
        if operands.can_store(p, v.out_dtype, 2 if const_expr(v.out_dtype == "float32") else 2 * v.warp_strips):
            if const_expr(v.out_dtype == "float32"):
                _store_by_strip(p, v, warp, job, quads, v.out_dtype, True)
            else:
                _store_wide(p, v, warp, job, quads)
        else:
            _store_by_strip(p, v, warp, job, quads, v.out_dtype, False)
