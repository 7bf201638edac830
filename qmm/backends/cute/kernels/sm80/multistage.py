"""The weight-only kernel for many tokens where there is no `wgmma`: a ring of `cp.async` stages into `mma.sync`.

A stage is one chunk of K. Each k-step's operands are read while the step before multiplies, so the block's one barrier
a stage comes before the last step, and the stage is refilled at once.
"""

import itertools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Int32, Int64, const_expr

from qmm.backends.cute.kernels import decode, operands, partial_sums, ptx, warp_tile
from qmm.backends.cute.kernels.decode import Decoder
from qmm.layouts.fragments import CHUNK_K
from qmm.layouts.rows import always_foldable

_STEPS = CHUNK_K // 16


class Thread(NamedTuple):
    """What a thread copies: 16 bytes of every `16 * threads` of a stage. Addresses are those of the first chunk."""

    index: Int32
    shared: Int32
    tokens: Int64
    codes: list
    records: list
    policy: Int64


class Fragments(NamedTuple):
    codes: list  # for each strip
    records: list
    tokens: list  # for each octet


def _pieces(p, v, job, thread, nbytes, block_address):
    """A tile that overhangs the weight reads its last block again."""
    sources = []
    for start in range(0, nbytes, 16 * v.threads):
        byte = start + 16 * thread
        block = cutlass.min(job.block + byte // (nbytes // v.blocks), operands.row_blocks(p) - 1)
        sources.append(block_address(p, v, block) + Int64(byte % (nbytes // v.blocks)))
    return sources


def _place_thread(p, v, job, index):
    return Thread(
        index,
        Int32(cute.arch.get_dyn_smem(cutlass.Uint8, 1024).toint()),
        p.a + Int64(job.token + (index >> 3)) * p.a_stride + Int64(16 * (index & 7)),
        _pieces(p, v, job, index, v.code_bytes, operands.block_codes),
        _pieces(p, v, job, index, v.record_bytes, operands.block_records),
        ptx.cache_policy(job.alone),
    )


def _fetch(p, v, job, thread, chunk, stage):
    """Start the copies of one chunk, as one group; past the job's end the group is empty."""
    live, base, sweep = chunk < 2 * job.stop, thread.shared + stage * v.slot_bytes, 16 * v.threads
    record = (chunk >> 1) * operands.record_step(p)
    for start, nbytes, sources, index in (
        (v.activation_bytes, v.code_bytes, thread.codes, chunk),
        (v.activation_bytes + v.code_bytes, v.record_bytes, thread.records, record),
    ):
        for i, first in enumerate(sources):
            inside = live if (i + 1) * sweep <= nbytes else live & (16 * thread.index < nbytes - i * sweep)
            source = first + Int64(index) * (nbytes // v.blocks)
            ptx.copy_16(base + 16 * thread.index + (start + i * sweep), source, thread.policy, inside)
    # Tokens past M are left as they are: they only reach sums that are never stored.
    present = CHUNK_K * chunk + 8 * (thread.index & 7) < p.k
    tokens_left = cutlass.select_(live, cutlass.min(p.m - job.token, v.tile_m) - (thread.index >> 3), Int32(0))
    target, source = base + warp_tile.swizzled(v, 16 * thread.index), thread.tokens + Int64(chunk * v.panel_bytes)
    for row in range(0, v.tile_m, v.threads // 8):
        ptx.copy_16_or_zeros(target + row * v.panel_bytes, source + row * p.a_stride, present, row < tokens_left)
    cute.arch.cp_async_commit_group()


def _load(v, thread, warp, stage, step, held):
    base, encoding = thread.shared + stage * v.slot_bytes, v.encoding
    tokens = warp_tile.load_tokens(v, warp, base, step)
    if step > 0:
        return held._replace(tokens=tokens)
    codes, records = [], []
    for i in range(v.warp_strips):
        place = v.activation_bytes + warp_tile.strip_place(v, warp, i, v.code_bytes, encoding.chunk_bytes)
        codes.append(decode.load_codes(encoding, base + place, warp.lane))
        place = (
            v.activation_bytes + v.code_bytes + warp_tile.strip_place(v, warp, i, v.record_bytes, encoding.record_bytes)
        )
        records.append(decode.load_record(encoding, base + place, warp.lane))
    return Fragments(codes, records, tokens)


def _multiply(v, decoder, held, step, quads, pre):
    for strip in range(v.warp_strips):
        weights = decode.fragment(decoder, held.codes[strip], held.records[strip], step, pre[strip])
        for octet, tokens in enumerate(held.tokens):
            quads[strip, octet] = ptx.mma(v.operand, quads[strip, octet], weights, tokens)


def _round(p, v, decoder, job, thread, warp, tile, stage, held, sums, pre):
    """The two chunks of a K tile. `sums` is read and written once, since each access takes long to compile."""
    places = itertools.product(range(v.warp_strips), range(v.warp_octets))
    quads = {place: warp_tile.get_quad(sums, *place) for place in places}
    for step in range(2 * _STEPS):
        if step % _STEPS == _STEPS - 1:
            cute.arch.cp_async_wait_group(v.stages - 2)
            cute.arch.barrier()
            freed, stage = stage, cutlass.select_(stage == v.stages - 1, Int32(0), stage + 1)
        following = _load(v, thread, warp, stage, (step + 1) % _STEPS, held)
        if step % _STEPS == _STEPS - 1:
            _fetch(p, v, job, thread, 2 * tile + (step // _STEPS + v.stages), freed)
        _multiply(v, decoder, held, step, quads, pre)
        held = following
    for place, quad in quads.items():
        warp_tile.set_quad(sums, *place, quad)
    return stage, held


@cute.jit
def _main_loop(p, v: Constexpr, decoder: Constexpr, job, thread, warp, sums):
    pre = [operands.load_factors(p, v, feature)[0] for feature in warp_tile.features(v, warp, job)]
    cute.arch.cp_async_wait_group(v.stages - 1)
    cute.arch.barrier()
    stage = Int32(0)
    held = _load(v, thread, warp, stage, 0, None)
    for tile in cutlass.range(job.start, job.stop, unroll=1):
        stage, held = _round(p, v, decoder, job, thread, warp, tile, stage, held, sums, pre)


@cute.kernel
def kernel(whole, v: Constexpr):
    index = cute.arch.thread_idx()[0]
    p, job = warp_tile.claim_job(whole, v, index)
    thread = _place_thread(p, v, job, index)
    warp = warp_tile.place_warp(v, cute.arch.make_warp_uniform(index >> 5), index & 31)
    ptx.wait_for_previous_kernel()
    for stage in cutlass.range_constexpr(v.stages):
        _fetch(p, v, job, thread, 2 * job.start + stage, stage)
    ptx.launch_dependents()

    ends = warp_tile.load_ends(p, v, warp, job) if const_expr(v.loads_ends_first) else None
    sums = warp_tile.new_sums(v)
    plain, folded = Decoder(v.encoding, v.operand), Decoder(v.encoding, v.operand, folded=True)
    if const_expr(plain.fold is None or always_foldable(v.encoding)):
        _main_loop(p, v, plain if const_expr(plain.fold is None) else folded, job, thread, warp, sums)
    else:
        if operands.load_foldable(p):
            _main_loop(p, v, folded, job, thread, warp, sums)
        else:
            _main_loop(p, v, plain, job, thread, warp, sums)
    warp_tile.finish(
        p, v, warp, job, sums, ends if const_expr(v.loads_ends_first) else warp_tile.load_ends(p, v, warp, job)
    )


@cute.jit
def launch(p, v: Constexpr, stream):
    kernel(p, v).launch(
        grid=(p.grid, 1, 1),
        block=(v.threads, 1, 1),
        smem=v.shared_bytes,
        stream=stream,
        use_pdl=ptx.has_dependent_launch(),
        min_blocks_per_mp=v.resident,
        preferred_smem_carveout=100,
    )
    if const_expr(v.split):
        partial_sums.launch(p, v, stream)
