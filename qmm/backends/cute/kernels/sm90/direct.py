"""FP8 by FP8 with both operands read from shared memory, and so with tokens as the MMA's rows.

Arithmetic beside a running MMA takes nearly a cycle from it. Here a thread has two tokens of each 64 and all features,
so it scales a K tile's sums by a few numbers, at one instruction a sum; with tokens as columns that takes nearly two.
"""

import functools

import cutlass
import cutlass.cute as cute
from cutlass import Boolean, Constexpr, Float32, Int32, Int64, const_expr
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.kernels import decode_narrow, operands, ptx, tiles
from qmm.backends.cute.kernels.decode import load_record
from qmm.backends.cute.kernels.sm90 import cluster_sum, instructions, stages
from qmm.backends.cute.kernels.sm90.promote import scaled
from qmm.backends.cute.kernels.sm90.stages import Position
from qmm.backends.cute.kernels.variants import STEP_BYTES
from qmm.layouts.fragments import STRIP_ROWS

_MMA_TOKENS = 64
_WORD_BYTES = 128  # one word of every lane: 8 features by 16 columns, which the MMA calls a core matrix


def _first_token(v, warp_index):
    """Of a warpgroup, within the tile."""
    return (warp_index >> 2) * (v.tile_m // v.warpgroups)


def _token(v, warp_index, lane, row):
    """Within the tile. A thread has two tokens, eight apart, in each of its warpgroup's MMAs."""
    first = _first_token(v, warp_index) + 16 * (warp_index & 3) + (lane >> 2)
    return first + _MMA_TOKENS * (row >> 1) + 8 * (row & 1)


def _rows(v):
    """The tokens of a thread, counted."""
    return range(2 * v.tile_m // v.warpgroups // _MMA_TOKENS)


def _load_scales(v, shared, warp, stage):
    """Those of the thread's tokens, and those of the tile's 64-row blocks; either may be empty."""
    tokens, blocks = [], []
    if v.grouped_tokens:
        first = shared.token_scales + stage * v.token_scale_bytes
        tokens = [ptx.load("shared", first + 4 * _token(v, warp.index, warp.lane, i), 4, Float32)[0] for i in _rows(v)]
    if v.block_scales and v.record_bytes:
        step = 2 if v.tile_n % 128 == 0 else 1  # tiles then start on a block of scales
        first = shared.records + stage * v.record_bytes
        records = [
            load_record(v.encoding, first + 4 * i * v.encoding.record_bytes, 0) for i in range(0, v.blocks, step)
        ]
        blocks = [decode_narrow.tile_scales(v.encoding, records[i // step])[0] for i in range(v.blocks)]
    return tokens, blocks


def _pieces(v):
    """Each MMA's first token of the thread, and its first feature."""
    return [(row, start) for row in _rows(v)[::2] for start in range(0, v.tile_n, v.piece)]


def _multiply(v, shared, warp, stage, piece, part=None):
    """A `part` is given only for ptxas to reuse its registers: it cannot tell that `keep` is false."""
    part, keep = ([Float32(0.0)] * (v.piece // 2), False) if part is None else (part, stage < 0)
    token, strip = _first_token(v, warp.index) + piece[0] // 2 * _MMA_TOKENS, piece[1] // STRIP_ROWS
    tokens = shared.token_descriptor + stage * (v.activation_bytes >> 4) + token * (128 >> 4)
    weights = ((shared.codes & 0x3FFFF) + stage * v.code_bytes >> 4) + (_WORD_BYTES >> 4 << 16)
    warpgroup.fence()
    for step in range(v.steps):
        chunk, odd = divmod(step, 2)
        place = (chunk * v.strips + strip) * v.encoding.chunk_bytes + 2 * odd * _WORD_BYTES
        starts = tokens + (step * STEP_BYTES >> 4), weights + (place >> 4)
        part = instructions.multiply_from_shared(part, *starts, 4 * _WORD_BYTES, step > 0 or keep)
    warpgroup.commit_group()
    return part


def _stage(v, shared, warp, stage, sums, part, behind_last):
    """Another warpgroup multiplies while this one adds, and all that can wait happens behind this one's MMAs.

    `sums` is [token, feature], and `part` the first piece, which is running. Returns both, and `behind_last()`.
    """
    sums, pieces = [list(values) for values in sums], _pieces(v)
    tokens, blocks = _load_scales(v, shared, warp, stage)
    for row, start in pieces:
        if (row, start) != pieces[0]:
            part = _multiply(v, shared, warp, stage, (row, start), part)
        if last := (row, start) == pieces[-1]:
            result = behind_last()
        warpgroup.wait_group(0)
        part = instructions.settled(part)
        if last:
            stages.release(shared, stage)
        for j, value in enumerate(part):
            # The MMA's octets are a strip's even features, then its odd ones.
            strip, own, index = start // STRIP_ROWS + (j >> 3), row + (j >> 1 & 1), 2 * (j & 1) + (j >> 2 & 1)
            sums[own][4 * strip + index] += scaled(value, tokens[own : own + 1] + blocks[strip >> 2 :][:1])
    return sums, part, result


@cute.jit
def _sum(v: Constexpr, shared, work, warp, sums, at):
    ready = Boolean(False)
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        if not ready:
            stages.wait_for(shared, at)
        stage, at = at.stage, stages.advance(v, at)
        part = _multiply(v, shared, warp, stage, (0, 0))
        sums, _part, ready = _stage(
            v, shared, warp, stage, sums, part, functools.partial(stages.has_arrived, shared, at)
        )
    return sums, at


@cute.jit
def _sum_starting_ahead(v: Constexpr, shared, work, warp, sums, at):
    """The loop's own instructions then run behind an MMA too."""
    stages.wait_for(shared, at)
    part = _multiply(v, shared, warp, at.stage, (0, 0))
    for _ in cutlass.range(work.k_start + 1, work.k_stop, unroll=1):
        stage, at = at.stage, stages.advance(v, at)
        sums, part = _stage(v, shared, warp, stage, sums, part, functools.partial(stages.wait_for, shared, at))[:2]
        part = _multiply(v, shared, warp, at.stage, (0, 0), part)
    return _stage(v, shared, warp, at.stage, sums, part, tuple)[0], stages.advance(v, at)


def _load_ends(p, v, work, warp, tile):
    """A lane takes two features of each block; the epilogue shuffles them to where they are needed."""
    features = [tiles.strip_of(v, tile, 4 * i) * STRIP_ROWS + 2 * warp.lane for i in range(v.blocks)]
    factors = [operands.load_factors(p, v, feature) for feature in features]
    biases = [operands.load_bias(p, feature) for feature in features]
    biases = [[cutlass.select_(work.rank == 0, x, Float32(0.0)) for x in pair] for pair in biases]
    tokens = [operands.load_token_scale(p, tile.token + _token(v, warp.index, warp.lane, i)) for i in _rows(v)]
    return [[pre[i] * post[i] for i in range(2)] for pre, post in factors], biases, tokens


def _finished(v, lane, sums, posts, biases, token_scales):
    """Quads, by strip and then by token."""
    quads = []
    for strip in range(v.strips):
        owners = [8 * (strip & 3) + 2 * (lane & 3) + (i >> 1) for i in range(4)]
        post, bias = (
            [cute.arch.shuffle_sync(pairs[strip >> 2][i & 1], owners[i]) for i in range(4)] for pairs in (posts, biases)
        )
        for values, scale in zip(sums, token_scales, strict=True):
            quads.append([values[4 * strip + i] * scale * post[i] + bias[i] for i in range(4)])
    return quads


def _store_as(p, v, tile, lane, warp_index, first, quads, whole):
    size = operands.size_of(v.out_dtype)
    for i, quad in enumerate(quads):
        strip, row = ptx.divide(first + i, len(_rows(v)))
        token = tile.token + _token(v, warp_index, lane, row)
        feature = tiles.strip_of(v, tile, strip) * STRIP_ROWS + 4 * (lane & 3)
        address = p.out + Int64(token) * p.out_stride + Int64(feature) * size
        operands.store_run(v.out_dtype, address, quad, [(token < p.m) & (feature + j < p.n) for j in range(4)], whole)


@cute.jit
def _store(p, v: Constexpr, tile, lane, warp_index, first, quads):
    if operands.can_store(p, v.out_dtype, 4):
        _store_as(p, v, tile, lane, warp_index, first, quads, True)
    else:
        _store_as(p, v, tile, lane, warp_index, first, quads, False)


def _store_quad(p, v, tile, lane, index, quad):
    _store(p, v, tile, lane, *ptx.divide(index, v.quads // v.warps), [quad])


@cute.jit
def consume(whole, v: Constexpr, shared, work, warp):
    at = Position(Int32(0), Int32(0))
    for index in cutlass.range(work.first, stages.tile_count(whole, v, work), work.stride, unroll=1):
        p, tile = tiles.locate(whole, v, index)
        ends = _load_ends(p, v, work, warp, tile) if const_expr(v.loads_ends_first) else None
        sums = [[Float32(0.0)] * (v.tile_n // 4) for _ in _rows(v)]
        sums, at = (_sum_starting_ahead if const_expr(v.starts_ahead) else _sum)(v, shared, work, warp, sums, at)
        if const_expr(not v.loads_ends_first):
            ends = _load_ends(p, v, work, warp, tile)
        quads = _finished(v, warp.lane, sums, *ends)
        if const_expr(v.split):
            cluster_sum.wait_for_inboxes(v)
            cluster_sum.send(p, v, shared, work.rank, warp.index, warp.lane, quads)
            store = functools.partial(_store_quad, p, v, tile, warp.lane)
            cluster_sum.collect(p, v, shared, work.rank, warp.index, warp.lane, store)
        else:
            _store(p, v, tile, warp.lane, warp.index, 0, quads)
