"""The launch ahead of an expert layer's first product, which sorts the slots by expert. See `slots` for its table.

Each expert's CTA reads every id. It counts the slots of earlier experts and then places its own, so no CTA waits for
another.
"""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Int32, cute

from qmm.backends.cute.common import addresses, slots
from qmm.backends.cute.common.args import KernelArgs
from qmm.instructions import ptx

_BATCH = 256  # The slots whose loads a warp has in flight.
_MOST_WARPS = 32
_COUNT_BYTES = 8 * _MOST_WARPS  # Two counts for each warp. Then comes a bit for each slot.


def _warps(p: KernelArgs):
    return cutlass.min(ptx.ceil_div(p.m, _BATCH), _MOST_WARPS)


def _mark(p: KernelArgs, expert: Int32, first: Int32, marks: Int32, earlier: Int32, own: Int32):
    """Count a batch of slots, and store a bit for each that says whether it is this expert's."""
    lane = cute.arch.lane_idx()
    chosen = [slots.expert_of(p, first + start + lane) for start in range(0, _BATCH, 32)]
    words = [ptx.ballot(x == expert) for x in chosen]
    for i in range(0, len(words), 4):
        ptx.store("shared", marks + (first >> 3) + 4 * i, words[i : i + 4], lane == 0)
    return earlier + sum(Int32(x < expert) for x in chosen), own + sum(map(ptx.count_ones, words))


def _place(p: KernelArgs, first: Int32, word: Int32, row: Int32):
    """Give a row to the lowest marked slot of a word, and return the rest."""
    slot = first + ptx.count_ones(~word & (word - 1))
    ptx.store("global", slots.token_entry(p, row), [ptx.divide(slot, p.top_k)[0]], word != 0)
    ptx.store("global", slots.row_entry(p, slot), [row], word != 0)
    return word & (word - 1)


@cute.kernel
def _sort(p: KernelArgs):
    expert, thread, shared = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], addresses.shared_base()
    warp, lane, share = thread >> 5, thread & 31, _BATCH * ptx.ceil_div(p.m, _BATCH * _warps(p))
    start, stop, marks = warp * share, cutlass.min((warp + 1) * share, p.m), shared + _COUNT_BYTES
    ptx.pdl_launch_dependents()
    ptx.pdl_wait()
    earlier, own = Int32(0), Int32(0)
    for first in cutlass.range(start, stop, _BATCH, unroll=1):
        earlier, own = _mark(p, expert, first, marks, earlier, own)
    ptx.store("shared", shared + 8 * warp, [ptx.warp_sum(earlier), own], lane == 0)
    cute.arch.barrier()

    counts = ptx.load("shared", shared + 8 * cutlass.min(lane, _warps(p) - 1), 8)
    before, owned = [cutlass.select_(lane < _warps(p), count, Int32(0)) for count in counts]
    ptx.store("global", p.ends + 4 * expert, [ptx.warp_sum(before + owned)], thread == 0)
    next_row = ptx.warp_sum(before + cutlass.select_(lane < warp, owned, Int32(0)))
    for base in cutlass.range(start, stop, 32 * 32, unroll=1):
        slot = base + 32 * lane
        word = ptx.load("shared", marks + 4 * (cutlass.min(slot, stop - 1) >> 5), 4)[0]
        word = cutlass.select_(slot < stop, word, Int32(0))
        count = ptx.count_ones(word)
        row = next_row + ptx.running_sum(count, lane) - count
        for i in cutlass.range(ptx.warp_max(count), unroll=1):
            word = _place(p, slot, word, row + i)
        next_row += ptx.warp_sum(count)


def launch(p: KernelArgs, stream: CUstream):
    block, most = (32 * _warps(p), 1, 1), (32 * _MOST_WARPS, 1, 1)
    options = {
        "smem": _COUNT_BYTES + ptx.ceil_div(p.m, _BATCH) * (_BATCH // 8),
        "stream": stream,
        "use_pdl": ptx.has_pdl(),
        "min_blocks_per_mp": 1,  # Or ptxas spills, to make room for two.
    }
    _sort(p).launch(grid=(p.experts, 1, 1), block=block, max_number_threads=most, **options)
