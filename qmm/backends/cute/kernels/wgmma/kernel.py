"""The `wgmma` kernel. Each warpgroup takes 64-row blocks of the tile, and dequantizes them into registers.

It computes the transposed product, since only the MMA's A operand can come from registers.
"""

import functools
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, const_expr, cute

from qmm.backends.cute.common import dequant, epilogue, pipeline, scheduler
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.scheduler import Schedule, WorkTile
from qmm.backends.cute.hopper import cluster, roles
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.kernels.wgmma import acc_registers, fp8_mainloop, mainloop
from qmm.backends.cute.kernels.wgmma.mainloop import Warp
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.formats import ceil_div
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


def _reduced_place(p: KernelArgs, v: Wgmma, work: WorkTile, lane: Int32, index: Int32):
    """The strip of the tile, the token and the feature of the quad at an index."""
    strip, octet = ptx.divide(index, cluster.octets(p, v))
    return strip, work.token + 8 * octet + 2 * (lane & 3), STRIP_ROWS * (work.strip + strip) + 2 * (lane >> 2)


def _load_residuals(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    """Those of all that this thread finishes after a split, and otherwise those of its first block."""
    if not v.split:
        token = work.token + 2 * (warp.lane & 3)
        return epilogue.preload_residuals(p, v, token, _feature(v, work, warp, 0), v.tile_m // 8)
    indices = [(warp.index + i * v.warps) * p.split_k + work.part for i in range(ceil_div(v.quads, 2 * v.warps))]
    places = [_reduced_place(p, v, work, warp.lane, index)[1:] for index in indices]
    return [word for place in places for word in epilogue.preload_residuals(p, v, *place, 1)]


def _load_token_scales(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    """A lane takes every 32nd token's scale, and shuffles later bring them to where they are needed."""
    return [epilogue.load_token_scale(p, v, work.token + start + warp.lane) for start in range(0, v.tile_m, 32)]


def _load_factors(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    features = [_feature(v, work, warp, i) for i in range(v.warpgroup_blocks)]
    factors = [epilogue.load_factors(p, v, feature) for feature in features]
    prescales, postscales = [both[0] for both in factors], [both[1] for both in factors]
    if v.rounds_weights:
        prescales = [[x * dequant.fp8_shift(v) for x in pair] for pair in prescales]
        postscales = [[x * (1 / dequant.fp8_shift(v)) for x in pair] for pair in postscales]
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
    p: KernelArgs, v: Wgmma, work: WorkTile, lane: Int32, biases: list, index: Int32, quad: ptx.Floats, held: list
):
    strip, token, feature = _reduced_place(p, v, work, lane, index)
    epilogue.finish_quads(p, v, token, feature, [quad], cluster.pair_of(biases, strip, lane >> 2), held)


def _reduce_and_finish(p: KernelArgs, v: Wgmma, smem: Smem, warp: Warp, work: WorkTile, acc: list, factors: Factors):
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
            epilogue.finish_quads(p, v, token, _feature(v, work, warp, i), quads, biases, held * (i == 0))
    if v.split:
        if v.preloads_residual and not held:
            held = _load_residuals(p, v, warp, work)
        finish = functools.partial(_finish_reduced, p, v, work, warp.lane, factors.biases)
        cluster.reduce(p, v, smem, work.part, warp.index, warp.lane, finish, held)


@cute.jit
def _consume_with(
    whole: KernelArgs, v: Constexpr, smem: Smem, schedule: Schedule, warp: Warp, foldable: ptx.When, decoder: Constexpr
):
    """`foldable` is given if the weight may not suit `decoder`."""
    at = pipeline.start(smem.ring)
    for index in cutlass.range(schedule.first, scheduler.count(whole, v, schedule), schedule.stride, unroll=1):
        p, work = scheduler.locate(whole, v, schedule, index)
        factors = _load_factors(p, v, warp, work) if const_expr(v.preloads_epilogue) else None
        if const_expr(v.promotes):
            acc, at = fp8_mainloop.run(v, smem, work, warp, at)
        else:
            tile = mainloop.Tile(smem, warp, factors.prescales, mainloop.width_choice(p, v, work))
            acc, at = mainloop.run(v, decoder, tile, work, at, foldable)
        if const_expr(not v.preloads_epilogue):
            factors = _load_factors(p, v, warp, work)
        _reduce_and_finish(p, v, smem, warp, work, acc, factors)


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
