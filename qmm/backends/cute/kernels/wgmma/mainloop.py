"""The `wgmma` kernel's mainloop for all but promoted FP8. Its accumulators stay put for a whole tile."""

import itertools
from typing import NamedTuple

import cutlass
from cutlass import Constexpr, Int32, const_expr, cute
from cutlass.cute.nvgpu import warpgroup

from qmm.backends.cute.common import dequant, pipeline
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.dequant import Decoder
from qmm.backends.cute.common.pipeline import State
from qmm.backends.cute.common.scheduler import WorkTile
from qmm.backends.cute.common.variant import STEP_BYTES
from qmm.backends.cute.hopper.smem import Smem
from qmm.backends.cute.kernels.wgmma import acc_registers, e5m2
from qmm.backends.cute.kernels.wgmma.variant import Wgmma
from qmm.instructions import ptx, ptxas, wgmma
from qmm.instructions.ptx import Words
from qmm.instructions.wgmma import Step


class Warp(NamedTuple):
    index: Int32
    lane: Int32
    block: Int32  # Its warpgroup's first block within the tile.
    exponent_offsets: tuple = ()  # For each of its blocks of the tile at hand, if weights become E5M2.


class Tile(NamedTuple):
    """What stays the same through one tile's mainloop."""

    smem: Smem
    warp: Warp
    prescales: list
    width: Int32  # An index of `v.token_widths`.


class Loaded(NamedTuple):
    """This lane's part of one block in one stage."""

    chunks: list
    record: dict
    metadata: list  # An 8-bit MMA's. A 16-bit one reads its own with each group of k-steps.


def share(v: Wgmma, warp: Warp, i: int):
    """The block of the tile, its strip and the lane whose fragments this thread takes for its `i`-th MMA.

    Any thread can multiply any of them. With `v.joins_blocks`, a thread gets four neighbouring features.
    """
    if not v.joins_blocks:
        return warp.block + i, warp.index & 3, warp.lane
    lane = 2 * (warp.lane & 12) + (warp.lane & 3) + 4 * i
    return warp.block + (warp.index >> 1 & 1), 2 * (warp.index & 1) + (warp.lane >> 4), lane


def _codes(v: Wgmma, smem: Smem, warp: Warp, stage: Int32, i: int):
    block, strip, _ = share(v, warp, i)
    return smem.codes + stage * v.code_bytes + block * v.encoding.tile_bytes + strip * v.encoding.chunk_bytes


def load_stage(v: Wgmma, smem: Smem, warp: Warp, stage: Int32):
    encoding, loaded = v.encoding, []
    pipeline.show_to_mmas(v)
    for i in range(v.warpgroup_blocks):
        codes, (block, strip, lane) = _codes(v, smem, warp, stage, i), share(v, warp, i)
        record = smem.records + stage * v.record_bytes + (4 * block + strip) * encoding.record_bytes
        record = dequant.load_record(encoding, record, lane)
        if v.table_bytes:
            record = dequant.codec(encoding).load_tables(smem.tables, record)
        if v.to_e5m2:
            record["exponent_offsets"] = [warp.exponent_offsets[i]]
        words = [dequant.load_codes(v, codes + 4 * j * encoding.chunk_bytes, lane) for j in range(encoding.chunks)]
        place = codes + encoding.metadata_start + 8 * lane
        loaded.append(Loaded(words, record, ptx.load("shared", place, 8) if v.act_quantized and v.sparse else []))
    return loaded


def byte_fragment(v: Wgmma, loaded: Loaded, step: int):
    words = loaded.chunks[step // 2]
    if v.to_e5m2:
        registers = e5m2.fragment(v, words, step % 2, e5m2.factors(loaded.record, step))
    else:
        registers = dequant.codec(v.encoding).byte_fragment(words, step % 2, loaded.record)
    return [ptxas.pinned(register) for register in registers]


def _fragment(v: Wgmma, decoder: Decoder, loaded: Loaded, step: int, prescales: ptx.Floats):
    if v.decodes_to is None:
        return byte_fragment(v, loaded, step)
    if v.rounds_weights:
        registers = dequant.rounded_fragment(decoder, loaded.chunks[step // 2], loaded.record, step, prescales)
    else:
        registers = dequant.fragment(decoder, loaded.chunks[step // 4], loaded.record, step, prescales)
    return [ptxas.pinned(register) for register in registers]


def token_descriptor(v: Wgmma, smem: Smem, stage: Int32, step: int, piece: int = 0):
    panel, column = divmod(step * STEP_BYTES << v.sparse, 128)
    first = smem.token_descriptor + stage * (v.activation_bytes >> 4)
    return first + ((128 * (panel * v.tile_m + piece * v.mma_n) + column) >> 4)


def wait_for_mmas(stage: Int32, pending: int, metadata: Words):
    """Wait until only `pending` groups are running. `metadata` is what the others have read."""
    warpgroup.wait_group(pending)
    ptxas.keep_live(stage, metadata)


def _dequantize(v: Wgmma, decoder: Decoder, tile: Tile, loaded: list, stage: Int32, first: int, count: int):
    """The MMAs of some k-steps, and the metadata that they read."""
    chunks = [_codes(v, tile.smem, tile.warp, stage, i) for i in range(len(loaded)) if v.sparse]
    metadata = [dequant.load_metadata(v.encoding, chunk, tile.warp.lane, first // 2) for chunk in chunks]
    steps = []
    for step, i in itertools.product(range(first, first + count), range(len(loaded))):
        fragment = _fragment(v, decoder, loaded[i], step, tile.prescales[i])
        steps.append(Step(fragment, token_descriptor(v, tile.smem, stage, step), metadata[i : i + 1], step % 2))
    return steps, metadata


def _start_mmas(v: Wgmma, steps: list[Step], widths: range, choice: Int32):
    """Start the MMAs, and return how many groups they make."""
    acc = acc_registers.names(v)
    if v.fixed_n:
        wgmma.multiply_group(v.mma_type, acc, steps, [v.fixed_n], 0)
        steps = [step._replace(tokens=step.tokens + (128 * v.fixed_n >> 4)) for step in steps]
        acc, widths = [names[v.fixed_n // 2 :] for names in acc], [width - v.fixed_n for width in widths]
    wgmma.multiply_group(v.mma_type, acc, steps, widths, choice)
    return 2 if v.fixed_n else 1


def wait_and_load(v: Wgmma, smem: Smem, warp: Warp, at: State):
    pipeline.wait_full(v, smem.ring, at)
    return load_stage(v, smem, warp, at.stage)


def _multiply_stage(
    v: Wgmma, decoder: Decoder, tile: Tile, loaded: list, stage: Int32, previous: Int32, in_use: Words, ahead: State
):
    """Each group of k-steps is dequantized while the one before multiplies, so the last is still running on return.

    `in_use` is the metadata of the MMAs that are running. That is returned too, with the words of the stage `ahead`.
    """
    # The rare second decoder gets only the widest MMA, which serves any tile and compiles sooner alone.
    widths, following = v.token_widths if decoder == dequant.decoders(v)[0] else v.token_widths[:1], []
    for first in range(0, v.steps, v.k_unroll):
        steps, metadata = _dequantize(v, decoder, tile, loaded, stage, first, v.k_unroll)
        if v.reads_ahead and first + v.k_unroll == v.steps:  # The warp would be slow to get here after its MMAs.
            following = wait_and_load(v, tile.smem, tile.warp, ahead)
        wait_for_mmas(stage, _start_mmas(v, steps, widths, tile.width), in_use)
        in_use = metadata
        if first == 0:
            pipeline.release(v, tile.smem.ring, previous, previous >= 0)
    return in_use, following


def width_choice(p: KernelArgs, v: Wgmma, work: WorkTile):
    """Which of `v.token_widths` covers the tile's rows. A jump is fastest on one value for the whole launch."""
    spare = cutlass.max(v.tile_m - (p.m - work.token), 0) if v.grouped else v.tile_m - p.tile_tokens
    choice = ptx.divide(spare, -v.token_widths.step)[0]
    return cutlass.min(choice, len(v.token_widths) - 1) if v.grouped else choice


@cute.jit
def _overlapped_loop(v: Constexpr[Wgmma], decoder: Constexpr[Decoder], tile: Tile, work: WorkTile, at: State):
    ring, previous, in_use = tile.smem.ring, Int32(-1), [Int32(0)] * (v.warpgroup_blocks * v.sparse)
    if const_expr(v.reads_ahead):
        loaded = wait_and_load(v, tile.smem, tile.warp, at)
        for following in cutlass.range(work.k_start + 1, work.k_stop + 1, unroll=1):
            after = pipeline.advance(v, ring, at)
            # The last stage is read twice, which takes less time than a branch.
            ahead = State(*[cutlass.select_(following < work.k_stop, after[i], at[i]) for i in range(2)])
            in_use, loaded = _multiply_stage(v, decoder, tile, loaded, at.stage, previous, in_use, ahead)
            previous, at = at.stage, after
    else:
        for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
            words = wait_and_load(v, tile.smem, tile.warp, at)
            in_use = _multiply_stage(v, decoder, tile, words, at.stage, previous, in_use, at)[0]
            previous, at = at.stage, pipeline.advance(v, ring, at)
    wait_for_mmas(at.stage, 0, in_use)
    pipeline.release(v, ring, previous)
    return at


def _multiply_two_steps(v: Wgmma, stage: Int32, registers: list):
    """`registers` are those of each `Step`, since only registers can leave a branch."""
    steps = [Step(own[:4], own[4], own[5:], i // v.warpgroup_blocks) for i, own in enumerate(registers)]
    _start_mmas(v, steps, v.token_widths[:1], 0)
    wait_for_mmas(stage, 0, [word for step in steps[: v.warpgroup_blocks] for word in step.metadata])


@cute.jit
def _compact_loop(v: Constexpr[Wgmma], decoder: Constexpr[Decoder], tile: Tile, work: WorkTile, at: State):
    """A slower loop that compiles sooner: ptxas takes long over each group of wide MMAs, and this has one."""
    for _ in cutlass.range(work.k_start, work.k_stop, unroll=1):
        loaded = wait_and_load(v, tile.smem, tile.warp, at)
        for turn in cutlass.range(0, v.steps, 2, unroll=1):
            registers = [[Int32(0)] * (5 + v.sparse)] * (2 * v.warpgroup_blocks)
            for first in cutlass.range_constexpr(0, v.steps, 2):
                if turn == first:
                    registers = [x.registers for x in _dequantize(v, decoder, tile, loaded, at.stage, first, 2)[0]]
            _multiply_two_steps(v, at.stage, registers)
        pipeline.release(v, tile.smem.ring, at.stage)
        at = pipeline.advance(v, tile.smem.ring, at)
    return at


@cute.jit
def run(v: Constexpr[Wgmma], decoder: Constexpr[Decoder], tile: Tile, work: WorkTile, at: State, foldable: ptx.When):
    """A work tile's accumulators, and the pipeline's next state."""
    acc_registers.clear(v)
    if const_expr(foldable is None):
        at = _overlapped_loop(v, decoder, tile, work, at)
    else:
        if foldable:
            at = _overlapped_loop(v, decoder, tile, work, at)
        else:
            at = _compact_loop(v, dequant.decoders(v)[1], tile, work, at)
    return acc_registers.read(v), at
