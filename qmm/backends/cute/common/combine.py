"""The launch after an expert layer's second product, which adds each token's weighted rows in a fixed order."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import epilogue, slots, stores
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import WORKSPACE_FEATURES, Variant
from qmm.instructions import ptx

_THREADS = 128  # Each adds 16 bytes of a row.
_BATCH = 8  # The rows whose loads are in flight together.


def as_output(p: KernelArgs, v: Variant):
    """The arguments of the product, which writes a row for each slot to the workspace."""
    width = (p.n + (WORKSPACE_FEATURES - 1)) & -WORKSPACE_FEATURES
    return p._replace(out=p.workspace, out_stride=Int64(width) * stores.size_of(v.out_dtype))


def load_weight(p: KernelArgs, slot: Int32):
    return epilogue.load_biases(p._replace(bias=p.slot_weights, bias_kind=p.weight_kind, n=p.m), [slot])[0][0]


def _run(v: Variant):
    return 16 // stores.size_of(v.out_dtype)


def _ctas_per_row(p: KernelArgs, v: Variant):
    return ptx.ceil_div(p.n, _run(v) * _THREADS)


def _row(p: KernelArgs, v: Variant, token: Int32, choice: Int32):
    """The workspace's row for one of a token's choices, or -1."""
    slot = token * p.top_k + cutlass.min(choice, p.top_k - 1)
    row = slot if v.by_slot else slots.load_word(slots.row_entry(p, slot), True)
    return cutlass.select_((choice < p.top_k) & (slots.expert_of(p, slot, True) < p.experts), row, Int32(-1))


def _add(p: KernelArgs, v: Variant, sums: list, first: Int64, row: Int32, slot: Int32):
    """The first lanes each have one of a batch's rows and slots."""
    rows, stride = [cute.arch.shuffle_sync(row, i) for i in range(_BATCH)], as_output(p, v).out_stride
    runs = [ptx.load_16_or_zeros(first + Int64(own) * stride, own >= 0) for own in rows]
    weight = cutlass.select_(row >= 0, load_weight(p, slot), Float32(0.0))
    for i, words in enumerate(runs):
        factor = cute.arch.shuffle_sync(weight, i)
        values = stores.floats(v.out_dtype, words)
        sums = [total + factor * value for total, value in zip(sums, values, strict=True)]
    return sums


@cute.kernel
def _combine(p: KernelArgs, v: Constexpr[Variant]):
    thread, choice = cute.arch.thread_idx()[0], cute.arch.lane_idx() & (_BATCH - 1)
    token, piece = ptx.divide(cute.arch.block_idx()[0], _ctas_per_row(p, v))
    feature = (piece * _THREADS + thread) * _run(v)
    first = p.workspace + Int64(cutlass.min(feature, (p.n - 1) & -_run(v))) * stores.size_of(v.out_dtype)
    ptx.pdl_launch_dependents()
    row, sums = _row(p, v, token, choice), [Float32(0.0)] * const_expr(_run(v))
    ptx.pdl_wait()
    for start in cutlass.range(0, p.top_k, _BATCH, unroll=1):
        sums = _add(p, v, sums, first, row, token * p.top_k + start + choice)
        row = _row(p, v, token, start + _BATCH + choice)
    if stores.can_store(p, v.out_dtype, _run(v)):
        stores.store_run(p, v.out_dtype, token, feature, sums, True)
    else:
        stores.store_run(p, v.out_dtype, token, feature, sums, False)


def launch(p: KernelArgs, v: Variant, stream: CUstream):
    grid = (_ctas_per_row(p, v) * ptx.divide(p.m, p.top_k)[0], 1, 1)
    _combine(p, v).launch(grid=grid, block=(_THREADS, 1, 1), stream=stream, use_pdl=ptx.has_pdl())
