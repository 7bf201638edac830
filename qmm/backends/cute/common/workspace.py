"""Split-K without clusters: each part writes fp32 sums to a workspace, and a second launch adds them in their order."""

import cutlass
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Float32, Int32, Int64, cute

from qmm.backends.cute.common import epilogue
from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import WORKSPACE_FEATURES, Variant
from qmm.instructions import ptx

_THREADS = 128  # Each adds one quad.


def as_output(p: KernelArgs, part: Int32):
    """The arguments, with one part's sums as the output."""
    width = (p.n + (WORKSPACE_FEATURES - 1)) & -WORKSPACE_FEATURES
    stride = 4 * Int64(width)
    return p._replace(out=p.workspace + Int64(part) * Int64(p.m) * stride, out_stride=stride, n=width)


def _ctas_per_row(p: KernelArgs):
    return (p.n + (2 * _THREADS - 1)) // (2 * _THREADS)


@cute.kernel
def _reduce(p: KernelArgs, v: Constexpr[Variant]):
    cta, parts = cute.arch.block_idx()[0], as_output(p, 0)
    token = 2 * (cta // _ctas_per_row(p))
    feature = 2 * (cta % _ctas_per_row(p) * _THREADS + cute.arch.thread_idx()[0])
    first = parts.out + 4 * Int64(cutlass.min(feature, parts.n - 2))
    rows = [first + Int64(cutlass.min(token + odd, p.m - 1)) * parts.out_stride for odd in range(2)]
    ptx.pdl_launch_dependents()
    ptx.pdl_wait()
    quad, bias = [Float32(0.0)] * 4, epilogue.load_biases(p, [feature])[0]
    for part in cutlass.range(p.split_k, unroll=4):
        pairs = [ptx.load("global", row + Int64(part) * (Int64(p.m) * parts.out_stride), 8, Float32) for row in rows]
        quad = [quad[i] + pairs[i % 2][i // 2] for i in range(4)]
    epilogue.finish_quads(p, v, token, feature, [quad], bias)


def launch_reduction(p: KernelArgs, v: Variant, stream: CUstream):
    grid = (_ctas_per_row(p) * ((p.m + 1) // 2), 1, 1)
    _reduce(p, v).launch(grid=grid, block=(_THREADS, 1, 1), stream=stream, use_pdl=ptx.has_pdl())
