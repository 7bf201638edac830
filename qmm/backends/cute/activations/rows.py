"""A thread's runs of a row, and their places in the layout of `tensors.activations`."""

from collections.abc import Callable
from typing import NamedTuple

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from qmm.backends.cute.activations.variant import HELD, MOST_THREADS, RowArgs, RowVariant
from qmm.backends.cute.common import addresses, slots
from qmm.instructions import ptx
from qmm.tensors.activations import K_MULTIPLE, SCALE_TILE, TOKEN_MULTIPLE


class Part(NamedTuple):
    token: Int32
    thread: Int32  # Its index in the team.
    start: Int32
    stop: Int32
    columns: list  # The first of each of this thread's runs.


@cute.jit
def _clear_scales(p: RowArgs, v: Constexpr[RowVariant], token: Int32, thread: Int32):
    for slot in cutlass.range(4 * thread, _slots(p, v), 4 * p.threads, unroll=1):
        ptx.store("global", _slot_address(p, v, token, slot), [Int32(0)])


@cute.jit
def claim(p: RowArgs, v: Constexpr[RowVariant]):
    """This team's part, once the previous kernel has finished. Those past the last row pad the scales, and exit."""
    ptx.pdl_launch_dependents()
    thread = cute.arch.thread_idx()[0]
    team = cute.arch.block_idx()[0] * p.teams + cutlass.select_(p.teams > 1, thread >> 5, Int32(0))
    (token, index), thread = ptx.divide(team, p.parts), cutlass.select_(p.teams > 1, thread & 31, thread)
    start = index * p.columns
    stop = cutlass.min(start + p.columns, (p.k + (SCALE_TILE - 1)) & -SCALE_TILE)
    columns = [start + v.run * (thread + i * p.threads) for i in range(HELD // v.run)]
    live = p.m
    if p.live_rows != 0:  # This follows an expert layer's first product, so it may read the table early.
        live = slots.load_word(p.live_rows, True)
    ptx.pdl_wait(columns[0] >= 0)  # That always holds, and keeps ptxas from moving the division after the wait.
    if cutlass.const_expr(v.tiles_scales):
        spare = p.m + team - p.m * p.parts
        if (token >= p.m) & (spare < (p.m + (SCALE_TILE - 1)) & -SCALE_TILE):
            _clear_scales(p, v, spare, thread)
    ptx.exit_if(token >= live)
    return Part(token, thread, start, stop, columns)


@cute.jit
def for_each_run(p: RowArgs, v: Constexpr[RowVariant], part: Part, work: Constexpr[Callable]):
    """Call `work(i)` in whole warps, if any thread of the team has an `i`-th run."""
    work(0)
    for i in cutlass.range_constexpr(1, HELD // v.run):
        if part.start + i * v.run * p.threads < part.stop:
            work(i)


@cute.jit
def row_max(p: RowArgs, x: Int32):
    """The largest of the team's values, none of which is negative."""
    x, lane, shared = ptx.warp_max(x), cute.arch.lane_idx(), addresses.shared_base()
    if p.threads > 32:
        ptx.store("shared", shared + 4 * (cute.arch.thread_idx()[0] >> 5), [x], lane == 0)
        cute.arch.barrier()
        x = ptx.warp_max(ptx.load("shared", shared + 4 * cutlass.min(lane, (p.threads >> 5) - 1), 4)[0])
    return x


def load_multiplier(p: RowArgs, token: Int32):
    address = p.multipliers + Int64(token) * Int64(p.multiplier_stride)
    return ptx.load_if(address, 4, p.multipliers != 0, Float32(1.0))[0]


def store_token_scale(p: RowArgs, part: Part, scale: Float32):
    ptx.store("global", p.token_scales + 4 * Int64(part.token), [scale], part.columns[0] == 0)


def padded_k(p: RowArgs):
    return (p.k + (K_MULTIPLE - 1)) & -K_MULTIPLE


def _slots(p: RowArgs, v: RowVariant):
    return ptx.ceil_div(p.k, SCALE_TILE) * max(4, SCALE_TILE // v.group)


def _slot_address(p: RowArgs, v: RowVariant, token: Int32, slot: Int32):
    tile = Int64(token >> 7) * Int64(_slots(p, v) >> 2) + Int64(slot >> 2)
    return p.group_scales + 512 * tile + Int64(16 * (token & 31) + 4 * ((token >> 5) & 3) + (slot & 3))


def scale_address(p: RowArgs, v: RowVariant, token: Int32, column: Int32):
    group = column >> (v.group.bit_length() - 1)
    if v.scale == "float":
        return p.group_scales + 4 * (Int64(group) * Int64((p.m + TOKEN_MULTIPLE - 1) & -TOKEN_MULTIPLE) + Int64(token))
    return _slot_address(p, v, token, group + (group & -2) if v.group == 64 else group)


def store_group_scale(p: RowArgs, v: RowVariant, part: Part, column: Int32, stored: Int32 | Float32):
    address, leads = scale_address(p, v, part.token, column), (column < part.stop) & (column & (v.group - 1) == 0)
    if v.scale == "float":
        return ptx.store("global", address, [stored], leads)
    ptx.store_byte(address, cutlass.select_(column < p.k, stored, Int32(0)), leads)
    if v.group == 64:  # Half of a tile's slots are spare.
        ptx.store_byte(address + 2, 0, leads)


def stored_order(v: RowVariant):
    """For each word of a stored run, the columns of its four bytes, or of their low and then their high nibbles."""
    order = list(range(16)) if v.natural else [column + half for column in range(8) for half in (0, 8)]
    if v.element.bits > 4:
        return [[order[i : i + 4]] for i in range(0, 16, 4)]
    return [[x[0::2], x[1::2]] if v.natural else [x[:4], x[4:]] for x in (order[:8], order[8:])]


def _store_run(p: RowArgs, v: RowVariant, part: Part, column: Int32, words: ptx.Words):
    index = (Int64(part.token) * Int64(padded_k(p)) + Int64(column)) >> (v.run.bit_length() - 1)
    inside = column < cutlass.min(part.stop, padded_k(p))
    for i in range(0, len(words), 4):
        ptx.store("global", p.codes + index * (4 * len(words)) + 4 * i, words[i : i + 4], inside)


def join_bytes(four: ptx.Words):
    return ptx.permute(ptx.permute(*four[:2], 0x40), ptx.permute(*four[2:], 0x40), 0x5410)


def store_codes(p: RowArgs, v: RowVariant, part: Part, column: Int32, codes: ptx.Words):
    """Each code is the low byte of its word."""
    words = []
    for fours in stored_order(v):
        low, *high = [join_bytes([codes[i] for i in four]) for four in fours]
        words.append(ptx.select_bits(0x0F * ptx.BYTES, low, high[0] << 4) if high else low)
    _store_run(p, v, part, column, words)


def store_values(p: RowArgs, v: RowVariant, part: Part, column: Int32, values: ptx.Floats):
    _store_run(p, v, part, column, [ptx.to_pair("bfloat16", *values[i : i + 2]) for i in range(0, v.run, 2)])


def scale_value(v: RowVariant, stored: Int32 | Float32):
    if v.scale == "e8m0":
        return ptx.as_float(cutlass.max(stored << 23, Int32(0x00400000)))
    return ptx.as_float(stored << 20) * 2.0**120 if v.scale == "e4m3" else stored


def launch(kernel: Callable, p: RowArgs, v: RowVariant, stream: CUstream):
    kernel(p, v).launch(
        grid=(p.grid, 1, 1),
        block=(p.threads * p.teams, 1, 1),
        max_number_threads=(MOST_THREADS, 1, 1),
        smem=4 * MOST_THREADS // 32,
        stream=stream,
        use_pdl=ptx.has_pdl(),
        min_blocks_per_mp=1,
        preferred_smem_carveout=100,  # An SM must drain to change this, and the products all ask for it.
    )
