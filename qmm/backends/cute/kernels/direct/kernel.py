"""The `direct` kernel: FP8 by FP8 with both operands read from shared memory, and so with tokens as the MMA's rows.

Arithmetic beside a running MMA takes nearly a cycle from it. Here a thread has two tokens of each 64 and all features,
so it scales a K tile's sums by a few numbers, at one instruction a sum; with tokens as columns that takes nearly two.
"""

import functools
from collections.abc import Callable

import cutlass
from cutlass import Boolean, Constexpr, Float32, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.common import dequant, epilogue, pipeline, scheduler
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.pipeline import State
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.common.variant import STEP_BYTES
from qmm.backends.cute.hopper import cluster, drain, roles
from qmm.backends.cute.hopper.roles import Warp
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.kernels.direct.variant import Direct
from qmm.instructions import ptx, ptxas, wgmma
from qmm.layouts.fragments import STRIP_ROWS

_MMA_TOKENS = 64
_WORD_BYTES = 128  # One word of every lane is 8 features by 16 columns, which the MMA calls a core matrix.


def _first_token(v: Direct, warp_index: Int32):
    """A warpgroup's first token within the tile."""
    return (warp_index >> 2) * (v.tile_m // v.warpgroups)


def _token(v: Direct, warp_index: Int32, lane: Int32, row: Int32):
    """One of a thread's tokens within the tile. It has two, eight apart, in each of its warpgroup's MMAs."""
    first = _first_token(v, warp_index) + 16 * (warp_index & 3) + (lane >> 2)
    return first + _MMA_TOKENS * (row >> 1) + 8 * (row & 1)


def _rows(v: Direct):
    """The tokens of a thread, counted."""
    return range(2 * v.tile_m // v.warpgroups // _MMA_TOKENS)


def _load_scales(v: Direct, smem: Smem, warp: Warp, stage: Int32):
    """The scales of the thread's tokens, and those of the tile's 64-row blocks; either may be empty."""
    tokens, blocks = [], []
    if v.act_group_scales:
        first = smem.token_scales + stage * v.token_scale_bytes
        tokens = [ptx.load("shared", first + 4 * _token(v, warp.index, warp.lane, i), 4, Float32)[0] for i in _rows(v)]
    if v.scales_2d and v.record_bytes:
        step = 2 if v.tile_n % 128 == 0 else 1  # Such tiles start on a block of scales.
        first = smem.records + stage * v.record_bytes
        places = [first + 4 * i * v.encoding.record_bytes for i in range(0, v.n_blocks, step)]
        records = [dequant.load_record(v.encoding, place, 0) for place in places]
        blocks = [dequant.tile_scales(v.encoding, records[i // step])[0] for i in range(v.n_blocks)]
    return tokens, blocks


def _pieces(v: Direct):
    """Each MMA's first token of the thread, and its first feature."""
    return [(row, start) for row in _rows(v)[::2] for start in range(0, v.tile_n, v.mma_n)]


def _multiply(v: Direct, smem: Smem, warp: Warp, stage: Int32, piece: tuple[int, int], part: list | None = None):
    """Start one piece's MMAs over a stage. A `part` is given only for ptxas to reuse its registers."""
    part, keep = ([Float32(0.0)] * (v.mma_n // 2), False) if part is None else (part, ptxas.never(stage))
    if piece == (0, 0):
        pipeline.show_to_mmas(v)
    token, strip = _first_token(v, warp.index) + piece[0] // 2 * _MMA_TOKENS, piece[1] // STRIP_ROWS
    tokens = smem.token_descriptor + stage * (v.activation_bytes >> 4) + token * (128 >> 4)
    weights = ((smem.codes & 0x3FFFF) + stage * v.code_bytes >> 4) + (_WORD_BYTES >> 4 << 16)
    warpgroup.fence()
    for step in range(v.steps):
        chunk, odd = divmod(step, 2)
        place = (chunk * v.strips + strip) * v.encoding.chunk_bytes + 2 * odd * _WORD_BYTES
        starts = tokens + (step * STEP_BYTES >> 4), weights + (place >> 4)
        part = wgmma.multiply_from_shared(part, *starts, 4 * _WORD_BYTES, step > 0 or keep)
    warpgroup.commit_group()
    return part


def _stage(
    v: Direct, smem: Smem, warp: Warp, stage: Int32, acc: list, part: list, behind_last: Callable, scales: tuple = ()
):
    """Another warpgroup multiplies while this one adds, and all that can wait happens behind this one's MMAs.

    `acc` is [token, feature], and `part` the first piece, which is running. Returns both, and `behind_last()`.
    """
    acc, pieces = [list(values) for values in acc], _pieces(v)
    tokens, blocks = scales or _load_scales(v, smem, warp, stage)
    for row, start in pieces:
        if (row, start) != pieces[0]:
            part = _multiply(v, smem, warp, stage, (row, start), part)
        if last := (row, start) == pieces[-1]:
            result = behind_last()
        warpgroup.wait_group(0)
        part = ptxas.fence_accumulators(part)
        if last:
            pipeline.release(v, smem.ring, stage)
        for j, value in enumerate(part):
            # The MMA's octets are a strip's even features, then its odd ones.
            strip, own, index = start // STRIP_ROWS + (j >> 3), row + (j >> 1 & 1), 2 * (j & 1) + (j >> 2 & 1)
            acc[own][4 * strip + index] += wgmma.promoted(value, tokens[own : own + 1] + blocks[strip >> 2 :][:1])
    return acc, part, result


@cute.jit
def _mainloop(v: Constexpr[Direct], smem: Smem, work: WorkTile, warp: Warp, acc: list, at: State):
    ready = Boolean(False)
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        if not ready:
            pipeline.wait_full(v, smem.ring, at)
        stage, at = at.stage, pipeline.advance(v, smem.ring, at)
        scales = _load_scales(v, smem, warp, stage) if const_expr(v.reads_scales_first) else ()
        part = _multiply(v, smem, warp, stage, (0, 0))
        peek = functools.partial(pipeline.is_full, v, smem.ring, at)
        acc, _part, ready = _stage(v, smem, warp, stage, acc, part, peek, scales)
    return acc, at


@cute.jit
def _mainloop_starting_ahead(v: Constexpr[Direct], smem: Smem, work: WorkTile, warp: Warp, acc: list, at: State):
    """The loop's own instructions then run behind an MMA too."""
    pipeline.wait_full(v, smem.ring, at)
    part = _multiply(v, smem, warp, at.stage, (0, 0))
    for _ in cutlass.range(work.k_start + 1, work.k_stop, unroll=1):
        stage, at = at.stage, pipeline.advance(v, smem.ring, at)
        acc, part = _stage(v, smem, warp, stage, acc, part, functools.partial(pipeline.wait_full, v, smem.ring, at))[:2]
        part = _multiply(v, smem, warp, at.stage, (0, 0), part)
    return _stage(v, smem, warp, at.stage, acc, part, tuple)[0], pipeline.advance(v, smem.ring, at)


def _load_epilogue_inputs(p: KernelArgs, v: Direct, warp: Warp, work: WorkTile):
    features = cluster.tile_features(v, work, warp.lane)
    factors, biases = [epilogue.load_factors(p, v, feature) for feature in features], epilogue.load_biases(p, features)
    tokens = [epilogue.load_token_scale(p, v, work.token + _token(v, warp.index, warp.lane, i)) for i in _rows(v)]
    return [[pre[i] * post[i] for i in range(2)] for pre, post in factors], biases, tokens


def _of_strip(pairs: list, strip: Int32, lane: Int32):
    """The values of the lane's four features in a strip."""
    return [x for i in range(2) for x in cluster.pair_of(pairs, strip, 2 * (lane & 3) + i)]


def _rescaled_runs(v: Direct, lane: Int32, acc: list, inputs: tuple):
    """Runs of four features, by strip and then by token. Each comes with its bias, unless K is split."""
    postscales, biases, token_scales = inputs
    for strip in range(v.strips):
        post, bias = _of_strip(postscales, strip, lane), None if v.split else _of_strip(biases, strip, lane)
        for values, scale in zip(acc, token_scales, strict=True):
            yield [values[4 * strip + i] * scale * post[i] for i in range(4)], bias


def _place(v: Direct, work: WorkTile, lane: Int32, warp_index: Int32, first: Int32, i: int):
    """The token and first feature of a warp's run `first + i`."""
    strip, row = ptx.divide(first + i, len(_rows(v)))
    token = work.token + _token(v, warp_index, lane, row)
    return token, scheduler.strip_of(v, work, strip) * STRIP_ROWS + 4 * (lane & 3)


def _finish_reduced(
    p: KernelArgs,
    v: Direct,
    work: WorkTile,
    lane: Int32,
    biases: list,
    first: Int32,
    warp_index: Int32,
    runs: list,
    _: list,
):
    last, indices = v.quads // v.warps - 1, [first + i * p.split_k for i in range(len(runs))]
    places = [_place(v, work, lane, warp_index, index, 0) for index in indices]
    places = [(cutlass.select_(i <= last, token, p.m), x) for i, (token, x) in zip(indices, places, strict=True)]
    own = [_of_strip(biases, ptx.divide(cutlass.min(i, last), len(_rows(v)))[0], lane) for i in indices]
    epilogue.finish_runs(p, v, places.__getitem__, zip(runs, own, strict=True))


def _runs_to_shared(v: Direct, work: WorkTile, warp: Warp, to_shared: Callable, runs: list):
    aheads = [_token(v, 0, 0, row) for row in _rows(v)]
    for first in range(0, len(runs), len(aheads)):
        token, feature = _place(v, work, warp.lane, warp.index, 0, first)
        to_shared(token, feature >> v.epilogue.gated, dict(zip(aheads, runs[first:], strict=False)))


def _reduce_and_finish(
    p: KernelArgs,
    v: Direct,
    smem: Smem,
    warp: Warp,
    work: WorkTile,
    acc: list,
    inputs: tuple,
    to_shared: Callable | None,
):
    runs = _rescaled_runs(v, warp.lane, acc, inputs)
    if not v.split:
        to_shared = to_shared and functools.partial(_runs_to_shared, v, work, warp, to_shared)
        return epilogue.finish_runs(p, v, functools.partial(_place, v, work, warp.lane, warp.index, 0), runs, to_shared)
    sums, finish = [run for run, _ in runs], functools.partial(_finish_reduced, p, v, work, warp.lane, inputs[1])
    cluster.wait_for_room(v)
    cluster.send(p, v, smem, work.part, warp.index, warp.lane, sums)
    cluster.reduce(p, v, smem, work.part, warp.index, warp.lane, finish, [])


@cute.jit
def _consume(whole: KernelArgs, v: Constexpr[Direct], smem: Smem, schedule: Schedule, warp: Warp):
    at, mainloop = pipeline.start(smem.ring), _mainloop_starting_ahead if const_expr(v.starts_ahead) else _mainloop
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        inputs = _load_epilogue_inputs(p, v, warp, work) if const_expr(v.preloads_epilogue) else None
        acc, at = mainloop(v, smem, work, warp, [[Float32(0.0)] * (v.tile_n // 4) for _ in _rows(v)], at)
        if const_expr(not v.preloads_epilogue):
            inputs = _load_epilogue_inputs(p, v, warp, work)
        finish = functools.partial(_reduce_and_finish, p, v, smem, warp, work, acc, inputs)
        at = drain.with_stages(v, smem, work, at, finish)


@cute.kernel
def kernel(p: KernelArgs, v: Constexpr[Direct], maps: list):
    roles.run(p, v, maps, _consume)
