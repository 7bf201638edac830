"""Writing outputs, and reading a residual in the same pattern. Features and `p.n` count the output's columns here."""

from collections.abc import Sequence

import cutlass
from cutlass import Int32, Int64, cute

from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import WarpTiled
from qmm.instructions import ptx
from qmm.instructions.ptx import Floats, Words
from qmm.layouts.fragments import STRIP_ROWS

Quads = Sequence[Floats]


def size_of(dtype: str):
    return 4 if dtype == "float32" else 2


def can_store(p: KernelArgs, dtype: str, count: int):
    """Whether a run of `count` features makes one aligned store."""
    return (Int32(p.out | p.out_stride) & (count * size_of(dtype) - 1)) | (p.n & (count - 1)) == 0


def _store_run(dtype: str, address: Int64, run: Floats, inside: Sequence[ptx.When], whole: bool):
    """Store each feature that is `inside` the output; in one store if `whole`."""
    size = size_of(dtype)
    if whole:
        pairs = zip(run[::2], run[1::2], strict=True)
        ptx.store("global", address, run if size == 4 else [ptx.to_pair(dtype, *pair) for pair in pairs], inside[0])
        return
    for i, value in enumerate(run):
        if size == 4:
            ptx.store("global", address + 4 * i, [value], inside[i])
        else:
            ptx.store_half(address + 2 * i, ptx.to_pair(dtype, value, value), inside[i])


def store_run(p: KernelArgs, dtype: str, token: Int32, feature: Int32, run: Floats, whole: bool):
    address = p.out + Int64(token) * p.out_stride + Int64(feature) * size_of(dtype)
    _store_run(dtype, address, run, [(token < p.m) & (feature + i < p.n) for i in range(len(run))], whole)


def place(p: KernelArgs, dtype: str, token: Int32, feature: Int32, count: int):
    """Past an edge this gives another run, for outputs that are not stored."""
    row = p.out + Int64(cutlass.min(token, p.m - 1)) * p.out_stride
    return row + Int64(cutlass.min(feature, p.n - count)) * size_of(dtype)


def floats(dtype: str, words: Words):
    if dtype == "float32":
        return [ptx.as_float(word) for word in words]
    return [x for word in words for x in ptx.from_pair(dtype, word)]


def load_run(p: KernelArgs, dtype: str, token: Int32, feature: Int32, count: int, whole: bool):
    step, run = count if whole else 1, []
    for i in range(0, count, step):
        words = ptx.load("global", place(p, dtype, token, feature + i, step), step * size_of(dtype))
        run += floats(dtype, words)[:step]
    return run


def store_quads(p: KernelArgs, dtype: str, token: Int32, feature: Int32, quads: Quads, whole: bool, stride: int = 8):
    """Store quads of the same features, for tokens that go up by `stride`."""
    first = p.out + Int64(token) * p.out_stride + Int64(feature) * size_of(dtype)
    tokens_left = [cutlass.select_(feature + i < p.n, p.m - token, Int32(0)) for i in range(len(quads[0]) // 2)]
    rows, step = [first, first + p.out_stride], Int64(stride) * p.out_stride
    for octet, quad in enumerate(quads):
        for odd, address in enumerate(rows):
            _store_run(dtype, address, quad[odd::2], [stride * octet + odd < left for left in tokens_left], whole)
        rows = [address + step for address in rows]


def store_strips(p: KernelArgs, v: WarpTiled, dtype: str, token: Int32, feature: Int32, strips: list, whole: bool):
    for i, quads in enumerate(strips):
        store_quads(p, dtype, token, feature + STRIP_ROWS * i, quads, whole, v.octet_stride)


def store_lines(p: KernelArgs, v: WarpTiled, lane: Int32, token: Int32, feature: Int32, strips: list):
    """Lanes trade pairs until each has one strip's neighbours, so that a token's row is written in whole lines."""
    feature += (STRIP_ROWS - 2) * ((lane >> 2) & (v.warp_strips - 1))
    tokens_left = cutlass.select_(feature < p.n, p.m - token, Int32(0))
    first = p.out + Int64(token) * p.out_stride + Int64(feature) * 2
    for octet in range(v.warp_octets):
        for odd in range(2):
            words = _transposed([ptx.to_pair(v.out_dtype, *quads[octet][odd::2]) for quads in strips], lane)
            ahead = octet * v.octet_stride + odd
            ptx.store("global", first + ahead * p.out_stride, words, ahead < tokens_left)


def _transposed(words: Words, lane: Int32):
    """Exchange the index in `words` with the low bits of the lane's row pair."""
    words = list(words)
    for bit in (bit for bit in (1, 2) if bit < len(words)):
        upper = lane & (4 * bit) != 0
        for low, high in ((i, i | bit) for i in range(len(words)) if not i & bit):
            other = cute.arch.shuffle_sync_bfly(cutlass.select_(upper, words[low], words[high]), 4 * bit)
            words[low] = cutlass.select_(upper, other, words[low])
            words[high] = cutlass.select_(upper, words[high], other)
    return words
