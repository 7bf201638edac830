"""The epilogue of every CuTe kernel, in two steps.

`rescale` is linear, so under split-K it runs on each part. A `finish_` function runs once, on complete sums: it calls
`apply` and stores the result. They differ only in which token and feature each register holds. A quad is one MMA's
accumulator: two tokens of an even feature, then the same of the next. A run is neighbouring features of one token.
"""

from collections.abc import Callable, Iterable, Sequence

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import addresses
from qmm.backends.cute.common.args import BIAS_KINDS, KernelArgs
from qmm.backends.cute.common.variant import Variant, WarpTiled
from qmm.instructions import ptx
from qmm.instructions.ptx import Floats, Words
from qmm.layouts.fragments import STRIP_ROWS

Quads = Sequence[Floats]


def load_factors(p: KernelArgs, v: Variant, feature: Int32):
    """The prescales, then the postscales, of an even feature and the next. See `layouts.rows`."""
    values = ptx.load("global", addresses.row_factors(p, v, feature), 16, Float32)
    return values[0::2], values[1::2]


def load_token_scale(p: KernelArgs, token: Int32):
    return ptx.load("global", p.token_scales + 4 * Int64(cutlass.min(token, p.m - 1)), 4, Float32)[0]


@cute.jit
def load_bias(p: KernelArgs, feature: Int32):
    """The bias of an even feature and the next."""
    first, second = Float32(0.0), Float32(0.0)
    if p.bias_kind != 0:
        indices = [Int64(cutlass.min(feature + i, p.n - 1)) for i in range(2)]
        if p.bias_kind == BIAS_KINDS["float32"]:
            first, second = [ptx.load("global", p.bias + 4 * i, 4, Float32)[0] for i in indices]
        else:
            halves = [ptx.load("global", p.bias + 2 * i, 2)[0] for i in indices]
            pair = halves[0] | (halves[1] << 16)
            first, second = ptx.from_pair("bfloat16", pair)
            if p.bias_kind == BIAS_KINDS["float16"]:
                first, second = ptx.from_pair("float16", pair)
    return first, second


def preload_bias(p: KernelArgs, v: Variant, feature: Int32):
    """`load_bias`, unless K is split. A cluster's reduction then reads the bias, and should find it in L1."""
    if v.cluster_split:
        ptx.prefetch_line(addresses.bias(p, cutlass.min(feature, p.n - 1)), "L1", p.bias_kind != 0)
    return [] if v.split else load_bias(p, feature)


def rescale(quad: Floats, postscales: Floats, token_scales: Floats | None = None):
    if token_scales is not None:
        return [x * token_scales[i % 2] * postscales[i // 2] for i, x in enumerate(quad)]
    return [x * postscales[i // 2] for i, x in enumerate(quad)]


def apply(run: Floats, bias: Floats):
    """The outputs of a run of complete sums. Whatever is fused into the product belongs here."""
    return [x + offset for x, offset in zip(run, bias, strict=True)]


def _apply_to_quad(quad: Floats, bias: Floats):
    return [x for pair in zip(apply(quad[0::2], bias), apply(quad[1::2], bias), strict=True) for x in pair]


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


def store_quads(p: KernelArgs, dtype: str, token: Int32, feature: Int32, quads: Quads, whole: bool, stride: int = 8):
    """Store quads of one pair of features, for tokens that go up by `stride`."""
    first = p.out + Int64(token) * p.out_stride + Int64(feature) * size_of(dtype)
    tokens_left = [cutlass.select_(feature + i < p.n, p.m - token, Int32(0)) for i in range(2)]
    rows, step = [first, first + p.out_stride], stride * p.out_stride
    for octet, quad in enumerate(quads):
        for odd, address in enumerate(rows):
            _store_run(dtype, address, quad[odd::2], [stride * octet + odd < left for left in tokens_left], whole)
        rows = [address + step for address in rows]


@cute.jit
def finish_quads(p: KernelArgs, v: Constexpr[Variant], token: Int32, feature: Int32, quads: Quads, bias: Floats):
    """Finish quads of one pair of features, for tokens that go up by 8."""
    quads = [_apply_to_quad(quad, bias) for quad in quads]
    if can_store(p, v.out_dtype, 2):
        store_quads(p, v.out_dtype, token, feature, quads, True)
    else:
        store_quads(p, v.out_dtype, token, feature, quads, False)


def finish_runs(p: KernelArgs, v: Variant, place: Callable, runs_and_biases: Iterable[tuple[Floats, Floats]]):
    """Finish runs of four features. `place(i)` is the token and first feature of run `i`."""
    _store_runs(p, v, place, [apply(*both) for both in runs_and_biases])


@cute.jit
def _store_runs(p: KernelArgs, v: Constexpr[Variant], place: Constexpr, runs: Quads):
    if can_store(p, v.out_dtype, 4):
        _store_runs_as(p, v.out_dtype, place, runs, True)
    else:
        _store_runs_as(p, v.out_dtype, place, runs, False)


def _store_runs_as(p: KernelArgs, dtype: str, place: Callable, runs: Quads, whole: bool):
    for i, run in enumerate(runs):
        token, feature = place(i)
        address = p.out + Int64(token) * p.out_stride + Int64(feature) * size_of(dtype)
        _store_run(dtype, address, run, [(token < p.m) & (feature + j < p.n) for j in range(4)], whole)


@cute.jit
def finish_strips(p: KernelArgs, v: Constexpr, lane: Int32, token: Int32, feature: Int32, strips: list, biases: Quads):
    """Finish a warp's rectangle, which is quads by strip and then by octet of tokens."""
    strips = [[_apply_to_quad(quad, biases[i]) for quad in strips[i]] for i in range(v.warp_strips)]
    if can_store(p, v.out_dtype, 2 if const_expr(v.out_dtype == "float32") else 2 * v.warp_strips):
        if const_expr(v.out_dtype == "float32"):
            store_strips(p, v, v.out_dtype, token, feature, strips, True)
        else:
            _store_lines(p, v, lane, token, feature, strips)
    else:
        store_strips(p, v, v.out_dtype, token, feature, strips, False)


def store_strips(p: KernelArgs, v: WarpTiled, dtype: str, token: Int32, feature: Int32, strips: list, whole: bool):
    for i, quads in enumerate(strips):
        store_quads(p, dtype, token, feature + STRIP_ROWS * i, quads, whole, v.octet_stride)


def _store_lines(p: KernelArgs, v: WarpTiled, lane: Int32, token: Int32, feature: Int32, strips: list):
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
