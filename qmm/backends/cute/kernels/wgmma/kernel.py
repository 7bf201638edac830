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
from qmm.instructions import ptx
from qmm.layouts.fragments import BLOCK_ROWS, STRIP_ROWS


class Factors(NamedTuple):
    """What a tile needs beside its stages. The first three have a pair of features' values for each block."""

    prescales: list
    postscales: list
    biases: list
    lane_scales: list | None


def _feature(work: WorkTile, warp: Warp, block: int):
    return (work.block + warp.block + block) * BLOCK_ROWS + STRIP_ROWS * (warp.index & 3) + 2 * (warp.lane >> 2)


def _load_token_scales(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    """A lane takes every 32nd token's scale, and shuffles later bring them to where they are needed."""
    return [epilogue.load_token_scale(p, v, work.token + start + warp.lane) for start in range(0, v.tile_m, 32)]


def _load_factors(p: KernelArgs, v: Wgmma, warp: Warp, work: WorkTile):
    features = [_feature(work, warp, i) for i in range(v.warpgroup_blocks)]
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
    return Factors(prescales, postscales, biases, lane_scales)


def _finish_reduced(p: KernelArgs, v: Wgmma, work: WorkTile, lane: Int32, biases: list, index: Int32, quad: ptx.Floats):
    strip, octet = ptx.divide(index, cluster.octets(p, v))
    token, feature = work.token + 8 * octet + 2 * (lane & 3), STRIP_ROWS * (work.strip + strip) + 2 * (lane >> 2)
    epilogue.finish_quads(p, v, token, feature, [quad], cluster.pair_of(biases, strip, lane >> 2))


def _reduce_and_finish(p: KernelArgs, v: Wgmma, smem: Smem, warp: Warp, work: WorkTile, acc: list, factors: Factors):
    token, octets = work.token + 2 * (warp.lane & 3), range(v.tile_m // 8)
    token_scales = [None for _ in octets]
    if v.scales_tokens:
        lane_scales = factors.lane_scales or _load_token_scales(p, v, warp, work)
        lanes = [[8 * i + 2 * (warp.lane & 3) + odd for odd in range(2)] for i in range(4)]
        token_scales = [[cute.arch.shuffle_sync(lane_scales[i // 4], lane) for lane in lanes[i % 4]] for i in octets]
    cluster.wait_for_room(v)
    for i, block in enumerate(acc):
        quads = [[Float32(block[4 * octet + j]) for j in range(4)] for octet in octets]
        quads = [epilogue.rescale(quads[octet], factors.postscales[i], token_scales[octet]) for octet in octets]
        if v.split:
            cluster.send(p, v, smem, work.part, 4 * (warp.block + i) + (warp.index & 3), warp.lane, quads)
        else:
            epilogue.finish_quads(p, v, token, _feature(work, warp, i), quads, factors.biases[i])
    if v.split:
        finish = functools.partial(_finish_reduced, p, v, work, warp.lane, factors.biases)
        cluster.reduce(p, v, smem, work.part, warp.index, warp.lane, finish)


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
