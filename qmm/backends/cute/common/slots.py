"""Reading a router's choices. A slot is one choice of one token, and a row of an expert layer's products.

`p.ends` is the table that `sort` writes: each expert's end, then each row's token, then each slot's row. A few slots
are not sorted (`v.by_slot`), and each is then a tile of its own.

The second product and the weighted sum start only after the first product's PDL wait. So they may read the ids and
the table `early`, which is before their own.
"""

import cutlass
from cutlass import Int32, Int64, Uint32

from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx


def load_word(address: Int64, early: bool):
    """An early load goes past L1, which may still hold what was there before."""
    return ptx.load("relaxed.gpu.global" if early else "global", address, 4)[0]


def expert_of(p: KernelArgs, slot: Int32, early: bool = False):
    """E for an id out of range, and for a slot past M."""
    address = p.ids + Int64(cutlass.min(slot, p.m - 1)) * Int64(p.id_bytes)
    low, high = load_word(address, early), load_word(address + Int64(p.id_bytes - 4), early)
    named = (Uint32(low) < Uint32(p.experts)) & ((high == 0) | (p.id_bytes == 4)) & (slot < p.m)
    return cutlass.select_(named, low, p.experts)


def token_entry(p: KernelArgs, row: Int32):
    return p.ends + 4 * Int64(p.experts + row)


def row_entry(p: KernelArgs, slot: Int32):
    return token_entry(p, p.m) + 4 * Int64(slot)


def source(p: KernelArgs, v: Variant, row: Int32):
    """The row of the activations that a row of the product reads. One past M reads the last."""
    row = cutlass.min(row, p.m - 1)
    if not v.gathers:
        return row
    return ptx.divide(row, p.top_k)[0] if v.by_slot else load_word(token_entry(p, row), False)


def source_offset(p: KernelArgs, row: Int32):
    """Gathered rows are contiguous, so their stride fits 32 bits, and this is one instruction."""
    return Int64(Uint32(row)) * Int64(Uint32(p.a_stride))


def of_activations(p: KernelArgs, v: Variant):
    """The arguments with M as the rows of the activations."""
    return p._replace(m=ptx.divide(p.m, p.top_k)[0]) if v.gathers else p
