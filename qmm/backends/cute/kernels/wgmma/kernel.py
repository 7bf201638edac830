"""The `wgmma` kernel. Each warpgroup takes 64-row blocks of the tile, and dequantizes them into registers.

It computes the transposed product, since only the MMA's A operand can come from registers.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from qmm.backends.cute.common import dequant, epilogue, pipeline, scheduler
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.pipeline import State
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.hopper import cluster, drain, roles
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.kernels.wgmma import acc_registers, e5m2, fp8_mainloop, mainloop
from qmm.backends.cute.kernels.wgmma.mainloop import Warp
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.formats import ceil_div, round_up
from qmm.instructions import ptx
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS


class Factors(NamedTuple):
    """What a tile needs beside its stages. The first three have a pair of features' values for each block."""

    prescales: list
    postscales: list
    biases: list
    lane_scales: list | None
    residuals: list


def _feature(v: Wgmma, work: WorkTile, warp: Warp, i: int):
    block, strip, lane = mainloop.share(v, warp, i)
    return (work.block + block) * BLOCK_ROWS + STRIP_ROWS * strip + 2 * (lane >> 2)


def _reduced_place(work: WorkTile, lane: Int32, octet: Int32, strip: Int32):
    """This lane's token and feature in one of the tile's quads."""
    return work.token + 8 * octet + 2 * (lane & 3), STRIP_ROWS * (work.strip + strip) + 2 * (lane >> 2)


def _load_residuals(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    """Those of all that this thread finishes after a split, if they are of one strip, or else of its first block."""
    if not v.split:
        token = work.token + 2 * (warp.lane & 3)
        return epilogue.preload_residuals(p, v, token, _feature(v, work, warp, 0), v.tile_m // 8)
    place = _reduced_place(work, warp.lane, *cluster.first_quad(p, v, work.part, warp.index))
    count = round_up(ceil_div(v.tile_m, 16), v.reduced_together) * (v.batches == v.warps)
    return epilogue.preload_residuals(p, v, *place, count, 8 * p.split_k)


def _load_token_scales(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    """A lane takes every 32nd token's scale, and shuffles later bring them to where they are needed."""
    return [epilogue.load_token_scale(p, v, work.token + start + warp.lane) for start in range(0, v.tile_m, 32)]


def _load_factors(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile, narrow: ptx.When):
    features = [_feature(v, work, warp, i) for i in range(v.warpgroup_blocks)]
    factors = [epilogue.load_factors(p, v, feature, narrow) for feature in features]
    prescales, postscales = [both[0] for both in factors], [both[1] for both in factors]
    if v.rounds_weights:
        prescales = [[x * dequant.fp8_shift(v) for x in pair] for pair in prescales]
        postscales = [[x * (1 / dequant.fp8_shift(v)) for x in pair] for pair in postscales]
    elif v.to_e5m2:
        shift = 2.0**e5m2.SHIFT
        shift = shift if narrow is None else cutlass.select_(narrow, Float32(shift), Float32(1.0))
        postscales = [[x * shift for x in pair] for pair in postscales]
    elif v.act_quantized:  # Scales are applied in fp32, so the prescale is only there to be undone.
        unit = getattr(dequant.codec(v.encoding), "FRAGMENT_UNIT", 1.0)
        postscales = [[both[0][j] * both[1][j] * (1 / unit) for j in range(2)] for both in factors]
    # After a split, any warp may finish any of the tile's features.
    biases = epilogue.load_biases(p, cluster.tile_features(v, work, warp.lane) if v.split else features)
    # A short tile cannot hide this load's latency later; a long one has no registers for it now.
    lane_scales = _load_token_scales(p, v, warp, work) if v.scales_tokens and v.tile_m <= 128 else None
    residuals = _load_residuals(p, v, warp, work) if v.holds_residual else []
    return Factors(prescales, postscales, biases, lane_scales, residuals)


def _finish_reduced(
    p: KernelArgs,
    v: Wgmma,
    work: WorkTile,
    lane: Int32,
    biases: list,
    octet: Int32,
    strip: Int32,
    quads: list,
    held: list,
):
    p, bias = p._replace(m=cutlass.min(p.m, work.token + v.tile_m)), cluster.pair_of(biases, strip, lane >> 2)
    epilogue.finish_quads(p, v, *_reduced_place(work, lane, octet, strip), quads, bias, held, 8 * p.split_k)


def _reduce_and_finish(
    p: KernelArgs,
    v: Wgmma,
    smem: Smem,
    warp: Warp,
    work: WorkTile,
    acc: list,
    factors: Factors,
    to_shared: Callable | None,
):
    token, octets = work.token + 2 * (warp.lane & 3), range(v.tile_m // 8)
    token_scales = [None for _ in octets]
    if v.scales_tokens:
        lane_scales = factors.lane_scales or _load_token_scales(p, v, warp, work)
        lanes = [[8 * i + 2 * (warp.lane & 3) + odd for odd in range(2)] for i in range(4)]
        token_scales = [[cute.arch.shuffle_sync(lane_scales[i // 4], lane) for lane in lanes[i % 4]] for i in octets]
    cluster.wait_for_room(v)
    step, held = 1 + v.joins_blocks, factors.residuals
    for i in range(0, len(acc), step):
        postscales, biases = ([x for pair in own[i : i + step] for x in pair] for own in factors[1:3])
        quads = [[Float32(block[4 * octet + j]) for block in acc[i : i + step] for j in range(4)] for octet in octets]
        quads = [epilogue.rescale(quads[octet], postscales, token_scales[octet]) for octet in octets]
        if v.split:
            cluster.send(p, v, smem, work.part, 4 * (warp.block + i) + (warp.index & 3), warp.lane, quads)
        else:
            epilogue.finish_quads(p, v, token, _feature(v, work, warp, i), quads, biases, held * (i == 0), 8, to_shared)
    if v.split:
        if v.preloads_residual and not held:
            held = _load_residuals(p, v, warp, work)
        finish = functools.partial(_finish_reduced, p, v, work, warp.lane, factors.biases)
        cluster.reduce(p, v, smem, work.part, warp.index, warp.lane, finish, held)


def _with_offsets(v: Wgmma, warp: Warp, prescales: list):
    return warp._replace(exponent_offsets=tuple(map(e5m2.exponent_offsets, prescales))) if v.to_e5m2 else warp


@cute.jit
def _promoting_loop(p: KernelArgs, v: Constexpr, smem: Smem, warp: Warp, work: WorkTile, at: State, narrow: ptx.When):
    if const_expr(narrow is None):
        acc, at = fp8_mainloop.run(v, smem, work, warp, at)
    else:
        features = [_feature(v, work, warp, i) for i in range(v.warpgroup_blocks)]
        prescales = [epilogue.load_factors(p, v, feature, narrow)[0] for feature in features]
        own, acc = _with_offsets(v, warp, prescales), [[Float32(0.0)] * (v.tile_m // 2) for _ in features]
        if narrow:
            acc, at = fp8_mainloop.run(v, smem, work, own, at)
        else:
            acc, at = fp8_mainloop.run_by_group(v, smem, work, own, prescales, at)
    return acc, at


@cute.jit
def _consume_with(
    whole: KernelArgs, v: Constexpr, smem: Smem, schedule: Schedule, warp: Warp, foldable: ptx.When, decoder: Constexpr
):
    """`foldable` is given if the weight may not suit `decoder`."""
    at, narrow = pipeline.start(smem.ring), e5m2.load_narrow(whole, v)
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        factors = _load_factors(p, v, warp, work, narrow) if const_expr(v.preloads_epilogue) else None
        if const_expr(v.promotes):
            acc, at = _promoting_loop(p, v, smem, warp, work, at, narrow)
        else:
            own = _with_offsets(v, warp, factors.prescales)
            tile = mainloop.Tile(smem, own, factors.prescales, mainloop.width_choice(p, v, work))
            acc, at = mainloop.run(v, decoder, tile, work, at, foldable)
        if const_expr(not v.preloads_epilogue):
            factors = _load_factors(p, v, warp, work, narrow)
        finish = functools.partial(_reduce_and_finish, p, v, smem, warp, work, acc, factors)
        at = drain.with_stages(v, smem, work, at, finish)


def _consume(p: KernelArgs, v: Wgmma, smem: Smem, schedule: Schedule, warp: roles.Warp):
    warp = Warp(*warp, (warp.index >> 2) * v.warpgroup_blocks)
    foldable, loop = dequant.load_foldable(p, v), functools.partial(_consume_with, p, v, smem, schedule, warp)
    if v.compiles_slowly:  # Then one loop over tiles holds both decoders.
        loop(foldable, dequant.decoders(v)[0])
    else:
        dequant.with_decoder(v, foldable, functools.partial(loop, None))


@cute.kernel
def kernel(p: KernelArgs, v: Constexpr[Wgmma], maps: list):
    if const_expr(not v.promotes):
        acc_registers.declare(v)
    roles.run(p, v, maps, _consume)
