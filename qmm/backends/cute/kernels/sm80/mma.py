"""The kernel for few tokens, where latency is everything: `cp.async` and `mma.sync`, with no barrier in the loop.

A block owns a few strips of the weight over all of K. Its warps take K tiles in turn, each through a private ring of
stages, so all of them have loads in flight from the first cycle. They meet once, to add their sums in a fixed order.
"""

import itertools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32, Int64, const_expr

from qmm.backends.cute.kernels import decode, operands, ptx, tiles
from qmm.backends.cute.kernels.decode import Decoder
from qmm.backends.cute.kernels.variants import QUAD_BYTES
from qmm.formats import ceil_div, round_up
from qmm.layouts.fragments import STRIP_ROWS
from qmm.layouts.groups import TILE_K
from qmm.layouts.rows import always_foldable

_TOKEN_BYTES = 2 * TILE_K


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    ring: Int32
    token: Int32  # the tile's first
    strip: Int32  # the tile's first


class Sources(NamedTuple):
    """This lane's global addresses in the first K tile."""

    codes: list  # for each strip
    records: list  # for each 32 pieces of 16 bytes
    tokens: Int64
    policy: Int64


def _strip_address(p, v, strip, block_address, strip_bytes):
    """A tile that overhangs the weight reads its last strip again."""
    strip = cutlass.min(strip, 4 * operands.row_blocks(p) - 1)
    return block_address(p, v, strip >> 2) + Int64((strip & 3) * strip_bytes)


def _sources(p, v, warp, read_once):
    encoding, lane = v.encoding, warp.lane
    codes = [
        _strip_address(p, v, warp.strip + i, operands.block_codes, encoding.chunk_bytes) + Int64(16 * lane)
        for i in range(v.strips)
    ]
    records = []
    for start in range(0, v.record_bytes, 512):
        byte = start + 16 * lane
        strip, within = warp.strip + byte // encoding.record_bytes, byte % encoding.record_bytes
        records.append(_strip_address(p, v, strip, operands.block_records, encoding.record_bytes) + Int64(within))
    tokens = p.a + Int64(warp.token + (lane >> 4)) * p.a_stride + Int64(16 * (lane & 15))
    return Sources(codes, records, tokens, ptx.cache_policy(read_once))


def _fetch(p, v, warp, sources, tile, stage):
    """Start the copies of one K tile, as one group; past the end of K the group is empty."""
    chunk_bytes, lane, live = v.encoding.chunk_bytes, warp.lane, tile < operands.k_tiles(p)
    target = warp.ring + stage * round_up(v.stage_bytes, 128)
    for strip, first in enumerate(sources.codes):
        source = first + Int64(tile) * v.encoding.tile_bytes
        for chunk in range(v.encoding.chunks):
            for start in range(0, chunk_bytes, 512):
                inside = live if start + 512 <= chunk_bytes else live & (16 * lane < chunk_bytes - start)
                place = v.activation_bytes + (v.encoding.chunks * strip + chunk) * chunk_bytes + start
                ptx.copy_16(
                    target + 16 * lane + place, source + (4 * chunk * chunk_bytes + start), sources.policy, inside
                )
    for i, first in enumerate(sources.records):
        source = first + Int64(tile * operands.record_step(p) * (4 * v.encoding.record_bytes))
        place = v.activation_bytes + v.code_bytes + 512 * i
        ptx.copy_16_or_zeros(target + 16 * lane + place, source, True, live & (16 * lane < v.record_bytes - 512 * i))
    # Tokens past M are left as they are: they only reach sums that are never stored.
    present = TILE_K * tile + 8 * (lane & 15) < p.k
    source = sources.tokens + Int64(tile * _TOKEN_BYTES)
    for pair in range(v.tile_m // 2):
        row = 2 * pair + (lane >> 4)
        place = row * _TOKEN_BYTES + 16 * ((lane & 15) ^ (row & 7))  # swizzled, for ldmatrix
        ptx.copy_16_or_zeros(target + place, source + 2 * pair * p.a_stride, present, live & (warp.token + row < p.m))
    cute.arch.cp_async_commit_group()


def _multiply(v, decoder, warp, stage, sums, pre):
    encoding, lane = v.encoding, warp.lane
    tokens = warp.ring + stage * round_up(v.stage_bytes, 128)
    codes, row = tokens + v.activation_bytes, lane & (min(v.tile_m, 8) - 1)
    records = [
        decode.load_record(encoding, codes + v.code_bytes + i * encoding.record_bytes, lane) for i in range(v.strips)
    ]
    for pair in range(4):  # of dense k-steps, which is one sparse step
        if pair % (4 // encoding.chunks) == 0:
            chunks = [codes + (encoding.chunks * i + pair // 2) * encoding.chunk_bytes for i in range(v.strips)]
            words = [decode.load_for_pairs(encoding, chunk, lane) for chunk in chunks]
            metadata = [[decode.load_metadata(encoding, x, lane, i) for i in range(2) if v.sparse] for x in chunks]
        place = tokens + row * _TOKEN_BYTES + 16 * ((4 * pair + (lane >> 3)) ^ row)
        octets = [ptx.load_matrices(place + 8 * i * _TOKEN_BYTES) for i in range(v.token_octets)]
        steps = {pair: slice(4)} if v.sparse else {2 * pair: slice(2), 2 * pair + 1: slice(2, 4)}
        for (step, columns), strip in itertools.product(steps.items(), range(v.strips)):
            weights = decode.fragment(decoder, words[strip], records[strip], step, pre[strip])
            kept = (metadata[strip][step // 2], step % 2) if v.sparse else ()
            for octet, registers in enumerate(octets):
                quad = sums[None, strip * v.token_octets + octet]
                result = ptx.mma(v.operand, [quad[i] for i in range(4)], weights, registers[columns], *kept)
                for i in range(4):
                    quad[i] = result[i]


@cute.jit
def _main_loop(p, v: Constexpr, decoder: Constexpr, warp, sources, sums, pre):
    stage = Int32(0)
    for tile in cutlass.range(warp.index, operands.k_tiles(p), v.warps, unroll=1):
        cute.arch.cp_async_wait_group(v.stages - 1)
        cute.arch.sync_warp()
        _multiply(v, decoder, warp, stage, sums, pre)
        cute.arch.sync_warp()
        _fetch(p, v, warp, sources, tile + v.stages * v.warps, stage)
        stage = cutlass.select_(stage == v.stages - 1, Int32(0), stage + 1)


@cute.jit
def _prefetch(p, v: Constexpr, warp):
    """Pull the start of the weight into L2, which is safe even while an earlier kernel still writes it.

    A block of 64 rows is contiguous, so each of its four strips fetches every fourth piece for all of them.
    """
    count, tile_bytes = cutlass.min(p.prefetch_tiles, operands.k_tiles(p)), v.encoding.tile_bytes
    for i in cutlass.range_constexpr(v.strips):
        strip = cutlass.min(warp.strip + i, 4 * operands.row_blocks(p) - 1)
        with cute.arch.elect_one():
            for tile in cutlass.range(4 * warp.index + (strip & 3), count, 4 * v.warps, unroll=1):
                ptx.prefetch_bulk(operands.block_codes(p, v, strip >> 2) + Int64(tile * tile_bytes), tile_bytes)
            if const_expr(v.record_bytes > 0):
                nbytes = cutlass.min(count, p.record_tiles) * (4 * v.encoding.record_bytes)
                ptx.prefetch_bulk(
                    operands.block_records(p, v, strip >> 2), nbytes, (warp.index == 0) & (strip & 3 == 0)
                )
        ptx.prefetch_line(operands.factors_address(p, v, STRIP_ROWS * strip))
    ptx.prefetch_line(p.foldable)


def _feature(warp, strip):
    return STRIP_ROWS * (warp.strip + strip) + 2 * (warp.lane >> 2)


def _total(v, address):
    parts = [ptx.load("shared", address + i * v.ring_bytes, 16, Float32) for i in range(v.warps)]
    return [sum(values[1:], values[0]) for values in zip(*parts, strict=True)]


@cute.kernel
def kernel(whole, v: Constexpr):
    thread, shared = cute.arch.thread_idx()[0], Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint())
    index, (p, tile) = cute.arch.make_warp_uniform(thread >> 5), tiles.claim(whole, v, thread)
    warp = Warp(index, thread & 31, shared + index * v.ring_bytes, tile.token, tile.strip)
    sources = _sources(p, v, warp, tile.alone)
    if const_expr(not v.stacked):
        if const_expr(ptx.has_dependent_launch()):
            _prefetch(p, v, warp)
        ptx.wait_for_previous_kernel()
    for stage in cutlass.range_constexpr(v.stages):
        _fetch(p, v, warp, sources, index + stage * v.warps, stage)
    ptx.launch_dependents()

    # What the epilogue needs is read now, while the first stage is on its way.
    quads = v.strips * v.token_octets
    mine = [index + i * v.warps for i in range(ceil_div(quads, v.warps))]
    posts = [operands.load_factors(p, v, _feature(warp, quad // v.token_octets))[1] for quad in mine]
    pre = [operands.load_factors(p, v, _feature(warp, strip))[0] for strip in range(v.strips)]
    foldable = operands.load_foldable(p)
    biases = [operands.load_bias(p, _feature(warp, quad // v.token_octets)) for quad in mine]
    sums = cute.make_rmem_tensor((4, quads), Float32)
    sums.fill(0.0)
    plain, folded = Decoder(v.encoding, v.operand), Decoder(v.encoding, v.operand, folded=True)
    if const_expr(plain.fold is None or always_foldable(v.encoding)):
        _main_loop(p, v, plain if const_expr(plain.fold is None) else folded, warp, sources, sums, pre)
    else:
        if foldable:
            _main_loop(p, v, folded, warp, sources, sums, pre)
        else:
            _main_loop(p, v, plain, warp, sources, sums, pre)

    for quad in cutlass.range_constexpr(quads):
        ptx.store("shared", warp.ring + quad * QUAD_BYTES + 16 * warp.lane, [sums[i, quad] for i in range(4)])
    cute.arch.barrier()
    for i in cutlass.range_constexpr(len(mine)):
        token = 8 * (mine[i] % v.token_octets) + 2 * (warp.lane & 3)
        if (mine[i] < quads) & (token < v.tile_m):
            values = operands.finish_quad(
                _total(v, shared + mine[i] * QUAD_BYTES + 16 * warp.lane), posts[i], biases[i]
            )
            operands.store_quads(p, v, warp.token + token, _feature(warp, mine[i] // v.token_octets), [values])


@cute.jit
def launch(p, v: Constexpr, stream):
    kernel(p, v).launch(
        grid=(p.grid, 1, 1),
        block=(32 * v.warps, 1, 1),
        smem=v.shared_bytes,
        stream=stream,
        use_pdl=ptx.has_dependent_launch(),
        min_blocks_per_mp=v.resident,
        preferred_smem_carveout=100,
    )
