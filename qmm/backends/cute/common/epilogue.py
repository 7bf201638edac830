"""The epilogue of every CuTe kernel, in two steps.

`rescale` is linear, so under split-K it runs on each part. A `finish_` function runs once, on complete sums: it calls
`apply`, adds any residual and stores. They differ only in which token and feature each register holds. A quad is one
MMA's accumulator: two tokens of an even feature, then the same of the next. A run is a token's neighbouring features.
Two quads of neighbouring features may be joined into one list, and are then stored together.

A kernel whose outputs leave through shared memory passes `to_shared`, which then takes the place of aligned stores.
"""

import itertools
from collections.abc import Callable, Iterable

import cutlass
from cutlass import Constexpr, Float32, Int32, Int64, const_expr, cute

from qmm.backends.cute.common import activation, addresses, slots, stores
from qmm.backends.cute.common.args import BIAS_KINDS, KernelArgs
from qmm.backends.cute.common.stores import Quads
from qmm.backends.cute.common.variant import Variant
from qmm.instructions import ptx
from qmm.instructions.ptx import Floats, Words
from qmm.layouts.fragments import STRIP_ROWS

_BATCH = {True: 16, False: 2}  # The quads or runs whose residuals are in flight together, by `whole`. More would spill.


def load_factors(p: KernelArgs, v: Variant, feature: Int32, in_fp16: ptx.When = None):
    """The prescales, then the postscales, of an even feature and the next. See `layouts.rows`."""
    values = ptx.load("global", addresses.row_factors(p, v, feature, in_fp16), 16, Float32)
    return values[0::2], values[1::2]


def load_token_scale(p: KernelArgs, v: Variant, token: Int32):
    return ptx.load("global", p.token_scales + 4 * Int64(slots.source(p, v, token)), 4, Float32)[0]


@cute.jit
def load_biases(p: KernelArgs, features: list):
    """The biases of each even feature and the next."""
    biases = [[Float32(0.0)] * 2 for _ in features]
    if p.bias_kind != 0:
        indices = [[Int64(cutlass.min(feature + i, p.n - 1)) for i in range(2)] for feature in features]
        if p.bias_kind == BIAS_KINDS["float32"]:
            biases = [[ptx.load("global", p.bias + 4 * i, 4, Float32)[0] for i in both] for both in indices]
        else:
            halves = [[ptx.load("global", p.bias + 2 * i, 2)[0] for i in both] for both in indices]
            pairs = [both[0] | (both[1] << 16) for both in halves]
            biases = [ptx.from_pair("bfloat16", pair) for pair in pairs]
            if p.bias_kind == BIAS_KINDS["float16"]:
                biases = [ptx.from_pair("float16", pair) for pair in pairs]
    return biases


def rescale(quad: Floats, postscales: Floats, token_scales: Floats | None = None):
    if token_scales is not None:
        return [x * token_scales[i % 2] * postscales[i // 2] for i, x in enumerate(quad)]
    return [x * postscales[i // 2] for i, x in enumerate(quad)]


def apply(v: Variant, run: Floats, bias: Floats):
    """The outputs of a run of complete sums. Whatever is fused into the product belongs here, or in `_residual`."""
    return activation.of(v.epilogue, [x + offset for x, offset in zip(run, bias, strict=True)], v.pairs_gates)


def _apply_to_quad(v: Variant, quad: Floats, bias: Floats):
    return [x for pair in zip(apply(v, quad[0::2], bias), apply(v, quad[1::2], bias), strict=True) for x in pair]


def output_of(p: KernelArgs, v: Variant):
    """The arguments with N as the output's width."""
    return p._replace(n=p.n >> 1) if v.epilogue.gated else p


def _column(v: Variant, feature: Int32):
    return feature >> 1 if v.epilogue.gated else feature


def as_residual(p: KernelArgs):
    return p._replace(out=p.residual, out_stride=p.residual_stride)


def _is_whole(p: KernelArgs, v: Variant, count: int):
    """Whether a run of `count` outputs is one aligned access, to the output and to any residual."""
    aligned = stores.can_store(p, v.out_dtype, count)
    return aligned & stores.can_store(as_residual(p), v.residual_dtype, count) if v.residual_dtype else aligned


def can_stage(p: KernelArgs, v: Variant):
    """Whether outputs can leave through shared memory, 16 bytes at a time."""
    return _is_whole(p, v, 8)


def _residual(p: KernelArgs, v: Variant, token: Int32, column: Int32, run: Floats, whole: bool, held: Words = ()):
    """A run of outputs plus its residual."""
    if v.residual_dtype is None:
        return run
    values = stores.floats(v.residual_dtype, held)
    values = values or stores.load_run(as_residual(p), v.residual_dtype, token, column, len(run), whole)
    return [x + value for x, value in zip(run, values, strict=True)]


def preload_residuals(p: KernelArgs, v: Variant, token: Int32, feature: Int32, quads: int, stride: Int32 = 8):
    """Two words of a 16-bit residual for each of some quads, which `finish_quads` then need not wait for."""
    whole, tokens = _is_whole(p, v, 2), [token + (stride * i + odd) for i in range(quads) for odd in range(2)]
    return [ptx.load_if(stores.place(as_residual(p), v.residual_dtype, x, feature, 2), 4, whole)[0] for x in tokens]


def _store_quads(
    p: KernelArgs, v: Variant, token: Int32, column: Int32, quads: Quads, stride: int, whole: bool, held: Words
):
    width = len(quads[0]) // 2
    count = _BATCH[whole or width == 1] // max(width // 2, 1) if v.residual_dtype else len(quads)
    for start in range(0, len(quads), count):
        batch = [list(quad) for quad in quads[start : start + count]]
        for (i, quad), odd in itertools.product(enumerate(batch, start), range(2)):
            own = token + (stride * i + odd)
            quad[odd::2] = _residual(p, v, own, column, quad[odd::2], whole, held[2 * i + odd :][:1])
        stores.store_quads(p, v.out_dtype, token + stride * start, column, batch, whole, stride)


@cute.jit
def finish_quads(
    p: KernelArgs,
    v: Constexpr,
    token: Int32,
    feature: Int32,
    quads: Quads,
    bias: Floats,
    held: Words = (),
    stride: Int32 = 8,
    to_shared: Constexpr = None,
):
    """Finish quads of the same features, for tokens that go up by `stride`. `held` is from `preload_residuals`."""
    quads = [_apply_to_quad(v, quad, bias) for quad in quads]
    p, column = output_of(p, v), _column(v, feature)
    if const_expr(to_shared is not None):
        if can_stage(p, v):
            for odd in cutlass.range_constexpr(2):
                to_shared(token + odd, column, {8 * i: quads[i][odd::2] for i in range(len(quads))})
        else:
            _store_quads(p, v, token, column, quads, stride, False, [])
    elif const_expr(len(quads[0]) == 2):
        _store_quads(p, v, token, column, quads, stride, False, [])
    else:
        if _is_whole(p, v, len(quads[0]) // 2):
            _store_quads(p, v, token, column, quads, stride, True, held)
        else:
            _store_quads(p, v, token, column, quads, stride, False, [])


def finish_runs(
    p: KernelArgs, v: Variant, place: Callable, runs_and_biases: Iterable, to_shared: Callable | None = None
):
    """Finish runs of four features. `place(i)` is the token and first feature of run `i`."""
    _store_runs(output_of(p, v), v, place, [apply(v, *both) for both in runs_and_biases], to_shared)


@cute.jit
def _store_runs(p: KernelArgs, v: Constexpr[Variant], place: Constexpr, runs: Quads, to_shared: Constexpr):
    if _is_whole(p, v, len(runs[0])) if const_expr(to_shared is None) else can_stage(p, v):
        if const_expr(to_shared is None):
            _store_runs_as(p, v, place, runs, True)
        else:
            to_shared(runs)
    else:
        _store_runs_as(p, v, place, runs, False)


def _store_runs_as(p: KernelArgs, v: Variant, place: Callable, runs: Quads, whole: bool):
    count = _BATCH[whole] if v.residual_dtype else 1
    for start in range(0, len(runs), count):
        places = {i: place(i) for i in range(start, min(start + count, len(runs)))}
        batch = [(token, _column(v, feature), runs[i]) for i, (token, feature) in places.items()]
        for token, column, run in [(*x[:2], _residual(p, v, *x, whole)) for x in batch]:
            stores.store_run(p, v.out_dtype, token, column, run, whole)


@cute.jit
def finish_strips(p: KernelArgs, v: Constexpr, lane: Int32, token: Int32, feature: Int32, strips: list, biases: Quads):
    """Finish a warp's rectangle, which is quads by strip and then by octet of tokens."""
    if const_expr(v.epilogue.gated or v.residual_dtype is not None):
        for i in cutlass.range_constexpr(v.warp_strips):
            finish_quads(p, v, token, feature + STRIP_ROWS * i, strips[i], biases[i], [], v.octet_stride)
    else:
        strips = [[_apply_to_quad(v, quad, biases[i]) for quad in strips[i]] for i in range(v.warp_strips)]
        if stores.can_store(p, v.out_dtype, 2 if const_expr(v.out_dtype == "float32") else 2 * v.warp_strips):
            if const_expr(v.out_dtype == "float32"):
                stores.store_strips(p, v, v.out_dtype, token, feature, strips, True)
            else:
                stores.store_lines(p, v, lane, token, feature, strips)
        else:
            stores.store_strips(p, v, v.out_dtype, token, feature, strips, False)


def finish_unrouted(p: KernelArgs, v: Variant, token: Int32, column: Int32):
    """Store an output of a row that has no expert. Every activation keeps a zero, which leaves the residual."""
    stores.store_run(p, v.out_dtype, token, column, _residual(p, v, token, column, [Float32(0.0)], False), False)
