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

_BATCH = 128  # The slots whose loads a warp has in flight.
_MOST_WARPS = 32


def _warps(p: KernelArgs):
    return cutlass.min(ptx.ceil_div(p.m, _BATCH), _MOST_WARPS)


def _load(p: KernelArgs, first: Int32):
    return {start: slots.expert_of(p, first + start) for start in range(0, _BATCH, 32)}


def _count(p: KernelArgs, expert: Int32, first: Int32, earlier: Int32, own: Int32):
    for chosen in _load(p, first).values():
        earlier, own = earlier + Int32(chosen < expert), own + Int32(chosen == expert)
    return earlier, own


def _place(p: KernelArgs, expert: Int32, first: Int32, next_row: Int32):
    lower_lanes = (Int32(1) << cute.arch.lane_idx()) - 1
    for start, chosen in _load(p, first).items():
        slot, hits = first + start, ptx.ballot(chosen == expert)
        row = next_row + ptx.count_ones(hits & lower_lanes)
        ptx.store("global", slots.token_entry(p, row), [ptx.divide(slot, p.top_k)[0]], chosen == expert)
        ptx.store("global", slots.row_entry(p, slot), [row], chosen == expert)
        next_row += ptx.count_ones(hits)
    return next_row


@cute.kernel
def _sort(p: KernelArgs):
    expert, thread, shared = cute.arch.block_idx()[0], cute.arch.thread_idx()[0], addresses.shared_base()
    warp, lane, share = thread >> 5, thread & 31, _BATCH * ptx.ceil_div(p.m, _BATCH * _warps(p))
    start, stop = warp * share, cutlass.min((warp + 1) * share, p.m)
    ptx.pdl_launch_dependents()
    ptx.pdl_wait()
    earlier, own = Int32(0), Int32(0)
    for first in cutlass.range(start, stop, _BATCH, unroll=2):
        earlier, own = _count(p, expert, first + lane, earlier, own)
    ptx.store("shared", shared + 8 * warp, [ptx.warp_sum(earlier), ptx.warp_sum(own)], lane == 0)
    cute.arch.barrier()

    counts = ptx.load("shared", shared + 8 * cutlass.min(lane, _warps(p) - 1), 8)
    before, owned = [cutlass.select_(lane < _warps(p), count, Int32(0)) for count in counts]
    ptx.store("global", p.ends + 4 * expert, [ptx.warp_sum(before + owned)], thread == 0)
    row = ptx.warp_sum(before + cutlass.select_(lane < warp, owned, Int32(0)))
    for first in cutlass.range(start, cutlass.select_(ptx.warp_sum(own) > 0, stop, start), _BATCH, unroll=1):
        row = _place(p, expert, first + lane, row)


def launch(p: KernelArgs, stream: CUstream):
    block, most = (32 * _warps(p), 1, 1), (32 * _MOST_WARPS, 1, 1)
    options = {"smem": 8 * _MOST_WARPS, "stream": stream, "use_pdl": ptx.has_pdl()}
    _sort(p).launch(grid=(p.experts, 1, 1), block=block, max_number_threads=most, **options)
