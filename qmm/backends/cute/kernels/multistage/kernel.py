"""The `multistage` kernel: all warps fill a ring of stages by `cp.async`, and each multiplies with `mma.sync`.

A stage is a chunk or a K tile. Each k-step's operands are read while the step before multiplies, so the CTA's one
barrier a stage comes before the last step, and the stage is refilled at once.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import addresses, dequant, epilogue, narrow, pipeline, scheduler, slots, warp_tile
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.dequant import Decoder
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.warp_tile import Warp
from qmm.backends.cute.kernels.multistage.variant import Multistage
from qmm.instructions import ptx
from qmm.layouts.groups import TILE_K


class Thread(NamedTuple):
    """A thread's place, and what it copies: 16 of every `16 * threads` bytes. Addresses are the first stage's."""

    index: Int32
    warp: Warp
    work: WorkTile
    shared: Int32
    tokens: Int64
    codes: list
    records: list
    policy: Int64
    activations: KernelArgs  # Their M spaces the tokens' scales.


class Fragments(NamedTuple):
    """A 16-bit k-step's operands: the weights by strip, and the tokens by octet."""

    codes: list
    records: list
    tokens: list


def _pieces(p: KernelArgs, v: Multistage, work: WorkTile, thread: Int32, nbytes: int, block_address: Callable):
    """A tile that overhangs the weight reads its last block again."""
    sources = []
    for start in range(0, nbytes, 16 * v.threads):
        byte = start + 16 * thread
        block = cutlass.min(work.block + byte // (nbytes // v.n_blocks), addresses.n_blocks(p) - 1)
        sources.append(block_address(p, v, block) + Int64(byte % (nbytes // v.n_blocks)))
    return sources


def _token_piece(v: Multistage, index: Int32):
    """The first row of the tile that a thread copies from, and the byte in it."""
    lanes = v.row_bytes // 16
    return index >> (lanes.bit_length() - 1), 16 * (index & (lanes - 1))


def _place_thread(whole: KernelArgs, p: KernelArgs, v: Multistage, work: WorkTile, index: Int32):
    shared, (row, byte) = addresses.shared_base(), _token_piece(v, index)
    tokens = p.a + Int64(byte) + (0 if v.gathers else Int64(work.token + row) * p.a_stride)
    codes = _pieces(p, v, work, index, v.code_bytes, addresses.block_codes)
    records = _pieces(p, v, work, index, v.record_bytes, addresses.block_records)
    warp = warp_tile.place_warp(v, cute.arch.make_warp_uniform(index >> 5), index & 31)
    policy = ptx.cache_policy(work.read_once)
    return Thread(index, warp, work, shared, tokens, codes, records, policy, slots.of_activations(whole, v))


def _fetch(p: KernelArgs, v: Multistage, thread: Thread, step: Int32, stage: Int32):
    """Start the copies of the `step`-th stage along K, as one group; past the work tile's end the group is empty."""
    live, base = step < v.stages_per_round * thread.work.k_stop, thread.shared + stage * v.slot_bytes
    k_tile, sweep = step >> (v.stages_per_round - 1), 16 * v.threads
    record = k_tile * addresses.record_step(p)
    parts = (v.codes_at, v.code_bytes, thread.codes, step), (v.records_at, v.record_bytes, thread.records, record)
    for start, nbytes, sources, index in parts:
        for i, first in enumerate(sources):
            inside = live if (i + 1) * sweep <= nbytes else live & (16 * thread.index < nbytes - i * sweep)
            source = first + Int64(index) * (nbytes // v.n_blocks)
            ptx.copy_16(base + 16 * thread.index + (start + i * sweep), source, thread.policy, inside)
    if v.act_group_scales:
        token = slots.source(p, v, thread.work.token + thread.index)
        source = addresses.float_scales(thread.activations, k_tile) + 4 * Int64(token)
        ptx.copy_4(base + v.token_scales_at + 4 * thread.index, source, live & (thread.index < v.tile_m))
    # Tokens past M are left as they are: they only reach sums that are never stored.
    own_row, byte = _token_piece(v, thread.index)
    present = v.row_bytes * step + byte < (Int32(p.a_stride) if v.act_quantized else 2 * p.k)
    tokens_left = cutlass.select_(live, cutlass.min(p.m - thread.work.token, v.tile_m) - own_row, 0)
    target, source = base + ptx.swizzled(16 * thread.index, v.panel_bytes), thread.tokens + Int64(step * v.panel_bytes)
    offsets = {row: row * p.a_stride for row in range(0, v.tile_m, sweep // v.row_bytes)}
    if v.gathers:  # There are no registers to keep these in, so they come from L1 each time.
        first = thread.work.token + own_row
        offsets = {row: slots.source_offset(p, slots.source(p, v, first + row)) for row in offsets}
    for row, offset in offsets.items():
        ptx.copy_16_or_zeros(target + row * v.panel_bytes, source + offset, present, row < tokens_left)
    cute.arch.cp_async_commit_group()


def _load(v: Multistage, thread: Thread, stage: Int32, step: int, held: Fragments):
    base, encoding, warp = thread.shared + stage * v.slot_bytes, v.encoding, thread.warp
    if v.act_quantized:
        return narrow.load(v, warp, base, step, held if step else None)
    tokens = warp_tile.load_tokens(v, warp, base, step % v.steps_per_stage)
    if step % v.steps_per_stage:
        return held._replace(tokens=tokens)
    codes, records = [], []
    for i in range(v.warp_strips):
        place = v.codes_at + warp_tile.strip_place(v, warp, i, v.code_bytes, encoding.chunk_bytes)
        codes.append(dequant.load_codes(v, base + place, warp.lane))
        place = v.records_at + warp_tile.strip_place(v, warp, i, v.record_bytes, encoding.record_bytes)
        records.append(dequant.load_record(encoding, base + place, warp.lane))
    return Fragments(codes, records, tokens)


def _multiply(v: Multistage, decoder: Decoder, prescales: list, held: Fragments, step: int, quads: dict, parts: dict):
    if v.act_quantized:
        narrow.multiply(v, held, step, quads, parts)
        return
    for strip in range(v.warp_strips):
        weights = dequant.fragment(decoder, held.codes[strip], held.records[strip], step, prescales[strip])
        for octet, tokens in enumerate(held.tokens):
            quads[strip, octet] = ptx.mma(v.operand, quads[strip, octet], weights, tokens)


def _round(p: KernelArgs, v: Multistage, thread: Thread, tile: Int32, state: tuple, acc: cute.Tensor, mmas: Callable):
    """Multiply a K tile."""
    (stage, held), steps, quads, parts = state, TILE_K // v.step_k, warp_tile.get_quads(v, acc), {}
    for step in range(steps):
        if ends_stage := (step + 1) % v.steps_per_stage == 0:
            cute.arch.cp_async_wait_group(v.stages - 2)
            cute.arch.barrier()
            freed, stage = stage, pipeline.next_stage(v, stage)
        following = _load(v, thread, stage, (step + 1) % steps, held)
        if ends_stage:
            _fetch(p, v, thread, v.stages_per_round * tile + (step // v.steps_per_stage + v.stages), freed)
        mmas(held, step, quads, parts)
        held = following
    warp_tile.set_quads(acc, quads)
    return stage, held


@cute.jit
def _mainloop(p: KernelArgs, v: Constexpr[Multistage], thread: Thread, acc: cute.Tensor, decoder: Constexpr[Decoder]):
    features = [] if const_expr(v.act_quantized) else warp_tile.features(v, thread.warp, thread.work)
    prescales = [epilogue.load_factors(p, v, feature)[0] for feature in features]
    cute.arch.cp_async_wait_group(v.stages - 1)
    cute.arch.barrier()
    stage, multiply = Int32(0), functools.partial(_multiply, v, decoder, prescales)
    held = _load(v, thread, stage, 0, None)
    for tile in cutlass.range(thread.work.k_start, thread.work.k_stop, unroll=1):
        stage, held = _round(p, v, thread, tile, (stage, held), acc, multiply)


@cute.kernel
def kernel(whole: KernelArgs, v: Constexpr[Multistage], maps: list):
    index = cute.arch.thread_idx()[0]
    p, work = scheduler.claim(whole, v, index)
    thread = _place_thread(whole, p, v, work, index)
    narrow.store_tables(v, index)
    ptx.pdl_wait()
    for stage in cutlass.range_constexpr(v.stages):
        _fetch(p, v, thread, v.stages_per_round * work.k_start + stage, stage)
    ptx.pdl_launch_dependents()

    inputs = warp_tile.load_epilogue_inputs(p, v, thread.warp, work) if const_expr(v.preloads_epilogue) else None
    acc = warp_tile.new_acc(v)
    dequant.with_decoder(v, dequant.load_foldable(p, v), functools.partial(_mainloop, p, v, thread, acc))
    warp_tile.reduce_and_finish(p, v, thread.warp, work, acc, inputs)
