"""How a warpgroup of the wgmma kernel decodes a stage and multiplies it, and its loop over K where sums stay put."""

import itertools
from typing import NamedTuple

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int32
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.kernels import decode, decode_narrow, ptx
from qmm.backends.cute.kernels.sm90 import held_sums, instructions, stages
from qmm.backends.cute.kernels.sm90.instructions import Step
from qmm.backends.cute.kernels.variants import STEP_BYTES


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    block: Int32  # the first of its warpgroup's, within the tile


def new_sums(v):
    """For each of the warpgroup's blocks."""
    return [[(Int32 if v.operand == "int8" else Float32)(0)] * (v.tile_m // 2) for _ in range(v.blocks_per_warpgroup)]


class Loaded(NamedTuple):
    """This lane's part of one block in one stage."""

    chunks: list
    record: dict
    metadata: list  # of an 8-bit MMA; a 16-bit one reads its own a batch at a time


def _codes(v, shared, warp, stage, block):
    first = shared.codes + stage * v.code_bytes + (warp.block + block) * v.encoding.tile_bytes
    return first + (warp.index & 3) * v.encoding.chunk_bytes


def load_stage(v, shared, warp, stage):
    encoding, loaded = v.encoding, []
    for i in range(v.blocks_per_warpgroup):
        codes, strip = _codes(v, shared, warp, stage, i), 4 * (warp.block + i) + (warp.index & 3)
        record = shared.records + stage * v.record_bytes + strip * encoding.record_bytes
        record = decode.load_record(encoding, record, warp.lane)
        if v.table_bytes:
            record = {"tables": decode_narrow.load_tables(shared.tables, record)}
        chunks = [codes + 4 * j * encoding.chunk_bytes for j in range(encoding.chunks)]
        words = [
            (decode.load_codes if v.narrow else decode.load_for_pairs)(encoding, chunk, warp.lane) for chunk in chunks
        ]
        place = codes + encoding.metadata_start + 8 * warp.lane
        loaded.append(Loaded(words, record, ptx.load("shared", place, 8) if v.narrow and v.sparse else []))
    return loaded


def fragment_of(v, decoder, loaded, step, pre):
    if v.narrow:
        registers = decode_narrow.fragment(v.encoding, loaded.chunks[step // 2], loaded.record, step)
    else:
        registers = decode.fragment(decoder, loaded.chunks[step // 4], loaded.record, step, pre)
    return [ptx.pinned(register) for register in registers]


def tokens_of(v, shared, stage, step, piece=0):
    panel, column = divmod(step * STEP_BYTES << v.sparse, 128)
    first = shared.token_descriptor + stage * (v.activation_bytes >> 4)
    return first + ((128 * (panel * v.tile_m + piece * v.piece) + column) >> 4)


def wait(stage, pending, metadata):
    """Until only `pending` groups are running.

    ptxas would reuse a register of `metadata` while an MMA still reads it, but for a store that never happens.
    """
    warpgroup.wait_group(pending)
    for word in metadata:
        ptx.store("shared", stage, [word], when=stage < 0)


def _batch(v, decoder, shared, warp, loaded, pre, stage, first, count):
    """The MMAs of some k-steps, and the metadata that they read."""
    chunks = [_codes(v, shared, warp, stage, i) for i in range(len(loaded)) if v.sparse]
    metadata = [decode.load_metadata(v.encoding, chunk, warp.lane, first // 2) for chunk in chunks]
    steps = []
    for step, i in itertools.product(range(first, first + count), range(len(loaded))):
        fragment = fragment_of(v, decoder, loaded[i], step, pre[i])
        steps.append(Step(fragment, tokens_of(v, shared, stage, step), metadata[i : i + 1], step % 2))
    return steps, metadata


def _start(v, steps, widths, choice):
    """Start a batch's MMAs, and return how many groups they make."""
    sums = held_sums.names(v)
    if v.head:
        instructions.multiply_group(v.operand, sums, steps, [v.head], 0)
        steps = [step._replace(tokens=step.tokens + (128 * v.head >> 4)) for step in steps]
        sums, widths = [names[v.head // 2 :] for names in sums], [width - v.head for width in widths]
    instructions.multiply_group(v.operand, sums, steps, widths, choice)
    return 2 if v.head else 1


def _stage_in_batches(v, decoder, shared, warp, pre, choice, stage, previous, in_use):
    """Each batch is decoded while the one before it multiplies, so the last is still running on return.

    `in_use` is the metadata of the batch that is running, as is the result.
    """
    loaded = load_stage(v, shared, warp, stage)
    is_rare = not v.narrow and decoder.fold is not None and not decoder.folded
    widths = v.widths[:1] if is_rare else v.widths  # the widest serves any tile, and compiles sooner alone
    for first in range(0, v.steps, v.batch):
        steps, metadata = _batch(v, decoder, shared, warp, loaded, pre, stage, first, v.batch)
        wait(stage, _start(v, steps, widths, choice), in_use)
        in_use = metadata
        if first == 0:
            stages.release(shared, previous, previous >= 0)
    return in_use


def width_choice(p, v, tile):
    """Which of `v.widths` covers the tile's rows. A jump is fastest on one value for the whole launch."""
    spare = cutlass.max(v.tile_m - (p.m - tile.token), 0) if v.stacked else v.tile_m - p.tile_tokens
    choice = ptx.divide(spare, -v.widths.step)[0]
    return cutlass.min(choice, len(v.widths) - 1) if v.stacked else choice


@cute.jit
def add_in_batches(v: Constexpr, decoder: Constexpr, shared, work, warp, pre, choice, at):
    """Add a tile's products to `held_sums`, and return the next position in the ring."""
    previous, in_use = Int32(-1), [Int32(0)] * (v.blocks_per_warpgroup * v.sparse)
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        stages.wait_for(shared, at)
        in_use = _stage_in_batches(v, decoder, shared, warp, pre, choice, at.stage, previous, in_use)
        previous, at = at.stage, stages.advance(v, at)
    wait(at.stage, 0, in_use)
    stages.release(shared, previous)
    return at


def _multiply_two_steps(v, stage, registers):
    """`registers` are those of each `Step`, since only registers can leave a branch."""
    blocks = v.blocks_per_warpgroup
    steps = [Step(own[:4], own[4], own[5:], i // blocks) for i, own in enumerate(registers)]
    _start(v, steps, v.widths[:1], 0)
    wait(stage, 0, [word for step in steps[:blocks] for word in step.metadata])


@cute.jit
def add_in_turns(v: Constexpr, decoder: Constexpr, shared, work, warp, pre, at):
    """The same, slower but compiled sooner: ptxas takes long over each group of wide MMAs, and this loop has one."""
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        stages.wait_for(shared, at)
        loaded = load_stage(v, shared, warp, at.stage)
        for turn in cutlass.range(0, v.steps, 2, unroll=1):
            registers = [[Int32(0)] * (5 + v.sparse)] * (2 * v.blocks_per_warpgroup)
            for first in cutlass.range_constexpr(0, v.steps, 2):
                if turn == first:
                    steps = _batch(v, decoder, shared, warp, loaded, pre, at.stage, first, 2)[0]
                    registers = [step.registers for step in steps]
            _multiply_two_steps(v, at.stage, registers)
        stages.release(shared, at.stage)
        at = stages.advance(v, at)
    return at
