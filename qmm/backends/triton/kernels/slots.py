"""The launches around an expert layer's products: sorting the slots by expert, and each token's weighted sum.

The table has each expert's end, then each row's token, then each slot's row. An id takes `id_words` int32.
"""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import pdl
from qmm.instructions import numbers


@triton.jit
def expert_of(ids, id_words, slot, m, experts):
    """E for an id out of range, and for a slot past M."""
    place = ids + slot.to(tl.int64) * id_words
    low, high = tl.load(place, slot < m, other=-1), tl.load(place + (id_words - 1), slot < m, other=0)
    return tl.where((low >= 0) & (low < experts) & (high * (id_words - 1) == 0), low, experts)


@triton.jit
def sort(ids, table, id_words, top_k, m, experts, v: tl.constexpr):
    """Each expert's program counts the slots of earlier experts and then places its own, so none waits for another."""
    expert, counts = tl.program_id(0), tl.zeros((v.width,), tl.int32)
    pdl.launch_dependents(v)
    pdl.wait(v)
    for first in range(0, m, v.width):
        counts += (expert_of(ids, id_words, first + tl.arange(0, v.width), m, experts) < expert).to(tl.int32)
    end = tl.sum(counts, 0)
    for first in range(0, m, v.width):
        slot = first + tl.arange(0, v.width)
        owns = expert_of(ids, id_words, slot, m, experts) == expert
        row = end + tl.cumsum(owns.to(tl.int32), 0) - 1
        tl.store(table + experts + row, slot // top_k, owns)
        tl.store(table + experts + m + slot, row, owns)
        end += tl.sum(owns.to(tl.int32), 0)
    tl.store(table + expert, end)


@triton.jit
def combine(ids, table, weights, rows, out, id_words, top_k, m, experts, n, v: tl.constexpr):
    """`rows` is [M, N rounded up to 8], in the order of the slots if there is no table."""
    pieces, width = tl.cdiv(n, v.width), tl.cdiv(n, 8) * 8
    token = tl.program_id(0) // pieces
    feature = tl.program_id(0) % pieces * v.width + tl.arange(0, v.width)
    pdl.launch_dependents(v)
    pdl.wait(v)
    total = tl.zeros(feature.shape, tl.float32)
    for first in range(0, top_k, 4):
        for i in tl.static_range(4):
            slot = token * top_k + tl.minimum(first + i, top_k - 1)
            routed = (expert_of(ids, id_words, slot, m, experts) < experts) & (first + i < top_k)
            row = slot if table is None else tl.load(table + experts + m + slot)
            values = tl.load(rows + row.to(tl.int64) * width + feature, feature < tl.where(routed, width, 0), other=0.0)
            total += numbers.widen(values) * tl.where(routed, numbers.widen(tl.load(weights + slot)), 0.0)
    n = width if v.output.aligned else n
    tl.store(
        out + token.to(tl.int64) * n + feature, numbers.narrow(total, out.dtype.element_ty, v.machine), feature < n
    )
