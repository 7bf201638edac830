"""The `mma` kernel, where latency is everything: `cp.async` and `mma.sync`, with no barrier in the mainloop.

A CTA owns a few strips of the weight over all of K. Its warps take K tiles in turn, each through a private ring of
stages, so all of them have loads in flight from the first cycle. They meet once, to add their sums in a fixed order.

In an expert layer's second product for a few tokens, a CTA has one token, and its warps are shared out among that
token's experts. Their meeting is then the layer's weighted sum too.
"""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import addresses, combine, dequant, epilogue, pipeline, scheduler, slots
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.dequant import Decoder
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import QUAD_BYTES
from qmm.backends.cute.kernels.mma import quantizer
from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.elements import E4M3
from qmm.formats import ceil_div
from qmm.instructions import ptx
from qmm.layouts.codecs.byte import cute as byte
from qmm.layouts.fragments import STRIP_ROWS
from qmm.layouts.groups import TILE_K


class Warp(NamedTuple):
    turn: Int32  # Its place among the `turns` warps that share a weight's K.
    turns: Int32
    lane: Int32
    ring: Int32
    work: WorkTile


class Sources(NamedTuple):
    """This lane's global addresses in the first K tile."""

    codes: list  # There is one for each strip.
    records: list  # There is one for each 512 bytes.
    tokens: list  # There is one for each of `v.copied_rows`.
    policy: Int64


def _strip_address(p: KernelArgs, v: Mma, strip: Int32, block_address: Callable, strip_bytes: int):
    """A tile that overhangs the weight reads its last strip again."""
    strip = cutlass.min(strip, 4 * addresses.n_blocks(p) - 1)
    return block_address(p, v, strip >> 2) + Int64((strip & 3) * strip_bytes)


def _token_share(v: Mma, lane: Int32):
    """A lane's row among those of one copy, and which 16 bytes of it."""
    return lane >> (v.row_lanes.bit_length() - 1), lane & (v.row_lanes - 1)


def _sources(p: KernelArgs, v: Mma, warp: Warp):
    encoding, lane = v.encoding, warp.lane
    strips = [warp.work.strip + i for i in range(v.strips)]
    codes = [_strip_address(p, v, x, addresses.block_codes, encoding.chunk_bytes) + Int64(16 * lane) for x in strips]
    records = []
    for start in range(0, v.record_bytes, 512):
        offset = start + 16 * lane
        strip, within = warp.work.strip + offset // encoding.record_bytes, offset % encoding.record_bytes
        records.append(_strip_address(p, v, strip, addresses.block_records, encoding.record_bytes) + Int64(within))
    own, piece = _token_share(v, lane)
    first, rows, column = warp.work.token + own, v.copied_rows, p.a + Int64(16 * piece)
    if v.gathers:
        tokens = [column + slots.source_offset(p, slots.source(p, v, first + row)) for row in rows]
    else:
        tokens = [column + Int64(first) * p.a_stride + row * p.a_stride for row in rows]
    return Sources(codes, records, tokens, ptx.cache_policy(warp.work.read_once))


def _token_places(v: Mma, warp: Warp, stage: Int32):
    """Those of this lane's part of each copy. The swizzle serves `ldmatrix`."""
    own, piece = _token_share(v, warp.lane)
    rows = [first + own for first in v.copied_rows]
    return [warp.ring + stage * v.slot_bytes + row * v.row_bytes + 16 * (piece ^ (row & 7)) for row in rows]


def _fetch(p: KernelArgs, v: Mma, warp: Warp, sources: Sources, tile: Int32, stage: Int32):
    """Start the copies of one K tile, as one group; past the work tile's end the group is empty."""
    chunk_bytes, lane, live = v.encoding.chunk_bytes, warp.lane, tile < warp.work.k_stop
    target = warp.ring + stage * v.slot_bytes
    for strip, first in enumerate(sources.codes):
        source = first + Int64(tile) * v.encoding.tile_bytes
        for chunk in range(v.encoding.chunks):
            for start in range(0, chunk_bytes, 512):
                inside = live if start + 512 <= chunk_bytes else live & (16 * lane < chunk_bytes - start)
                place = v.codes_at + (v.encoding.chunks * strip + chunk) * chunk_bytes + start
                offset = 4 * chunk * chunk_bytes + start
                ptx.copy_16(target + 16 * lane + place, source + offset, sources.policy, inside)
    for i, first in enumerate(sources.records):
        source = first + Int64(tile * addresses.record_step(p) * (4 * v.encoding.record_bytes))
        place = v.records_at + 512 * i
        ptx.copy_16_or_zeros(target + 16 * lane + place, source, True, live & (16 * lane < v.record_bytes - 512 * i))
    # Tokens past M are left as they are: they only reach sums that are never stored.
    own, piece = _token_share(v, lane)
    present = TILE_K * tile + TILE_K // v.row_lanes * piece < p.k
    if v.tile_m < v.copied_rows.step:
        live &= own < v.tile_m
    for row, first, place in zip(v.copied_rows, sources.tokens, _token_places(v, warp, stage), strict=True):
        inside = live & (warp.work.token + row + own < p.m)
        ptx.copy_16_or_zeros(place, first + Int64(tile * v.row_bytes), present, inside)
    cute.arch.cp_async_commit_group()


def _widened(words: ptx.Words, pair: int):
    """The bf16 registers of a pair of k-steps, from FP8 codes that have a word for each of four."""
    gap = ptx.constant("bfloat16", 2.0 ** (127 - E4M3.bias))
    registers = byte.minifloats("bfloat16", E4M3, words, pair)
    return [ptx.pair_mul("bfloat16", registers[i], gap) for i in (0, 2, 1, 3)]


def _multiply(v: Mma, warp: Warp, acc: cute.Tensor, prescales: list, row_scales: list, decoder: Decoder, stage: Int32):
    if v.quantizer:
        quantizer.in_place(v, _token_places(v, warp, stage), row_scales)
    cute.arch.sync_warp()
    encoding, lane = v.encoding, warp.lane
    tokens = warp.ring + stage * v.slot_bytes
    codes, row = tokens + v.codes_at, lane & (min(v.tile_m, 8) - 1)
    records = [codes + v.code_bytes + i * encoding.record_bytes for i in range(v.strips)]
    records = [dequant.load_record(encoding, place, lane) for place in records]
    for pair in range(4):  # A pair of dense k-steps is one sparse step.
        if pair % (4 // encoding.chunks) == 0:
            chunks = [codes + (encoding.chunks * i + pair // 2) * encoding.chunk_bytes for i in range(v.strips)]
            words = [dequant.load_codes(v, chunk, lane) for chunk in chunks]
            metadata = [[dequant.load_metadata(encoding, x, lane, i) for i in range(2) if v.sparse] for x in chunks]
        if not (v.reads_codes and pair % 2):
            place = tokens + row * v.row_bytes + 16 * ((v.row_lanes // 4 * pair + (lane >> 3)) ^ row)
            loaded = [ptx.load_matrices(place + 8 * i * v.row_bytes) for i in range(v.token_octets)]
        octets = [_widened(own, pair % 2) for own in loaded] if v.reads_codes else loaded
        steps = {pair: slice(4)} if v.sparse else {2 * pair: slice(2), 2 * pair + 1: slice(2, 4)}
        for (step, columns), strip in itertools.product(steps.items(), range(v.strips)):
            weights = dequant.fragment(decoder, words[strip], records[strip], step, prescales[strip])
            kept = (metadata[strip][step // 2], step % 2) if v.sparse else ()
            for octet, registers in enumerate(octets):
                quad = acc[None, strip * v.token_octets + octet]
                result = ptx.mma(v.operand, [quad[i] for i in range(4)], weights, registers[columns], *kept)
                for i in range(4):
                    quad[i] = result[i]


@cute.jit
def _mainloop(p: KernelArgs, v: Constexpr, warp: Warp, sources: Sources, multiply: Constexpr, decoder: Constexpr):
    stage = Int32(0)
    for tile in cutlass.range(warp.work.k_start + warp.turn, warp.work.k_stop, warp.turns, unroll=1):
        cute.arch.cp_async_wait_group(v.stages - 1)
        multiply(decoder, stage)
        cute.arch.sync_warp()
        _fetch(p, v, warp, sources, tile + v.stages * warp.turns, stage)
        stage = pipeline.next_stage(v, stage)


@cute.jit
def _prefetch(p: KernelArgs, v: Constexpr[Mma], warp: Warp):
    """Pull the start of the weight into L2, which is safe even while an earlier kernel still writes it.

    A block of 64 rows is contiguous, so each of its four strips fetches every fourth piece for all of them.
    """
    count, tile_bytes = cutlass.min(p.prefetch_tiles, warp.work.k_stop), v.encoding.tile_bytes
    for i in cutlass.range_constexpr(v.strips):
        strip = cutlass.min(warp.work.strip + i, 4 * addresses.n_blocks(p) - 1)
        with cute.arch.elect_one():
            for tile in cutlass.range(4 * warp.turn + (strip & 3), count, 4 * warp.turns, unroll=1):
                ptx.prefetch_bulk(addresses.block_codes(p, v, strip >> 2) + Int64(tile * tile_bytes), tile_bytes)
            if const_expr(v.record_bytes > 0):
                nbytes = cutlass.min(count, p.record_tiles) * (4 * v.encoding.record_bytes)
                leads = (warp.turn == 0) & (strip & 3 == 0) & (count > 0)
                ptx.prefetch_bulk(addresses.block_records(p, v, strip >> 2), nbytes, leads)
        ptx.prefetch_line(addresses.row_factors(p, v, STRIP_ROWS * strip))
    ptx.prefetch_line(p.foldable)


def _feature(warp: Warp, strip: Int32):
    return STRIP_ROWS * (warp.work.strip + strip) + 2 * (warp.lane >> 2)


def _token(v: Mma, warp: Warp, quad: Int32):
    return warp.work.token + 8 * (quad % v.token_octets) + 2 * (warp.lane & 3)


def _residuals(p: KernelArgs, v: Mma, warp: Warp, quad: Int32):
    place = _token(v, warp, quad), _feature(warp, quad // v.token_octets)
    return epilogue.preload_residuals(p, v, *place, 1) if v.preloads_residual else []


def _token_scales(p: KernelArgs, v: Mma, warp: Warp, quad: Int32, row_scales: list):
    token = _token(v, warp, quad)
    if v.quantizer:
        return quantizer.token_scales(row_scales, (token - warp.work.token) >> 1)
    return [epilogue.load_token_scale(p, v, token + odd) for odd in range(2)] if v.scales_tokens else None


def _reduce(v: Mma, address: Int32):
    """Add up one quad over the warps."""
    parts = [ptx.load("shared", address + i * v.ring_bytes, 16, Float32) for i in range(v.warps)]
    return [sum(values[1:], values[0]) for values in zip(*parts, strict=True)]


def _claim(whole: KernelArgs, v: Mma, thread: Int32, index: Int32):
    """The arguments as a warp sees them, and the warp."""
    ring = addresses.shared_base() + index * v.ring_bytes
    if not v.combines_in_cta:
        p, work = scheduler.claim(whole, v, thread)
        return p, Warp(index, v.warps, thread & 31, ring, work)
    turns = ptx.divide(v.warps, whole.top_k)[0]
    choice, turn = ptx.divide(index, turns)
    p, work = scheduler.claim_choice(whole, v, choice)
    return p, Warp(turn, turns, thread & 31, ring, work)


def _weighted(v: Mma, warp: Warp, acc: cute.Tensor, quad: int, scales: tuple, bias: list, weight: Float32):
    """A warp's share of its token's output. One of an expert's warps adds the bias."""
    sums = epilogue.rescale([acc[i, quad] for i in range(4)], *scales)
    sums = [cutlass.select_(warp.turn == 0, x + bias[i // 2], x) * weight for i, x in enumerate(sums)]
    return [cutlass.select_(warp.work.exists, x, Float32(0.0)) for x in sums]


@cute.kernel
def kernel(whole: KernelArgs, v: Constexpr[Mma], maps: list):
    thread, shared = cute.arch.thread_idx()[0], addresses.shared_base()
    index = cute.arch.make_warp_uniform(thread >> 5)
    p, warp = _claim(whole, v, thread, index)
    sources = _sources(p, v, warp)
    if const_expr(v.knows_work_early):
        if const_expr(ptx.has_pdl()):
            _prefetch(p, v, warp)
        ptx.pdl_wait()
    for stage in cutlass.range_constexpr(v.stages):
        _fetch(p, v, warp, sources, warp.work.k_start + warp.turn + stage * warp.turns, stage)
    ptx.pdl_launch_dependents()

    # What the epilogue needs is read now, while the first stage is on its way.
    mine = [index + i * v.warps for i in range(ceil_div(v.quads, v.warps))]
    scaled = list(range(v.quads)) if const_expr(v.combines_in_cta) else mine
    postscales = [epilogue.load_factors(p, v, _feature(warp, quad // v.token_octets))[1] for quad in scaled]
    prescales = [epilogue.load_factors(p, v, _feature(warp, strip))[0] for strip in range(v.strips)]
    weight = combine.load_weight(whole, warp.work.token) if const_expr(v.combines_in_cta) else None
    foldable = dequant.load_foldable(p, v)
    biases = epilogue.load_biases(p, [_feature(warp, quad // v.token_octets) for quad in scaled])
    residuals = [_residuals(p, v, warp, quad) for quad in mine]
    row_scales = quantizer.row_scales(p, v, warp, sources.tokens) if const_expr(v.quantizer) else []
    scales = [(postscales[i], _token_scales(p, v, warp, scaled[i], row_scales)) for i in range(len(scaled))]
    acc = cute.make_rmem_tensor((4, v.quads), Float32)
    acc.fill(0.0)
    multiply = functools.partial(_multiply, v, warp, acc, prescales, row_scales)
    dequant.with_decoder(v, foldable, functools.partial(_mainloop, p, v, warp, sources, multiply))

    for quad in cutlass.range_constexpr(v.quads):
        if const_expr(v.combines_in_cta):
            sums = _weighted(v, warp, acc, quad, scales[quad], biases[quad], weight)
        else:
            sums = [acc[i, quad] for i in range(4)]
        ptx.store("shared", warp.ring + quad * QUAD_BYTES + 16 * warp.lane, sums)
    cute.arch.barrier()
    for i in cutlass.range_constexpr(len(mine)):
        token = 8 * (mine[i] % v.token_octets) + 2 * (warp.lane & 3)
        if (mine[i] < v.quads) & (token < v.tile_m):
            total = _reduce(v, shared + mine[i] * QUAD_BYTES + 16 * warp.lane)
            feature = _feature(warp, mine[i] // v.token_octets)
            if const_expr(v.combines_in_cta):
                row = ptx.divide(warp.work.token, p.top_k)[0]
                epilogue.finish_quads(p._replace(m=row + 1), v, row + token, feature, [total], [Float32(0.0)] * 2)
            else:
                total = epilogue.rescale(total, *scales[i])
                epilogue.finish_quads(p, v, warp.work.token + token, feature, [total], biases[i], residuals[i])
