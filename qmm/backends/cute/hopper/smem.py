"""The shared memory of a Hopper kernel, at the places that its variant gives."""

from typing import NamedTuple

from cutlass import Int32, cute

from qmm.backends.cute.common import addresses
from qmm.backends.cute.common.pipeline import Pipeline
from qmm.backends.cute.hopper.variant import Hopper


class Smem(NamedTuple):
    tokens: Int32  # These are [stage, panel, token].
    token_descriptor: Int32  # The low word of a matrix descriptor of the tokens.
    codes: Int32
    records: Int32
    token_scales: Int32
    tables: Int32
    partials: Int32
    delivered: Int32  # The barrier that counts the bytes of `partials`.
    ring: Pipeline


def carve(v: Hopper):
    base = cute.arch.make_warp_uniform(addresses.shared_base())  # Or ptxas works it out again in the mainloop.
    full, delivered = base + v.barriers_at, base + (v.barriers_at + 2 * v.empty_offset)
    planes = (base + start for start in (*v.planes, v.partials_at))
    return Smem(base, (base & 0x3FFFF) >> 4, *planes, delivered, Pipeline(Int32(0), full))
