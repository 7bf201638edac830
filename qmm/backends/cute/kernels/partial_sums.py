"""A split along K without clusters: each part writes fp32 sums, and a second launch adds them in their order."""

import cutlass
import cutlass.cute as cute
from cutlass import Constexpr, Float32, Int64

from qmm.backends.cute.kernels import operands, ptx
from qmm.backends.cute.kernels.variants import PARTIAL_FEATURES

_THREADS = 128  # each adds one quad


def into_part(p, part):
    """The operands, with one part's sums as the output."""
    width = (p.n + (PARTIAL_FEATURES - 1)) & -PARTIAL_FEATURES
    stride = 4 * Int64(width)
    return p._replace(out=p.partials + Int64(part) * Int64(p.m) * stride, out_stride=stride, n=width)


def _blocks_per_row(p):
    return (p.n + (2 * _THREADS - 1)) // (2 * _THREADS)


@cute.kernel
def kernel(p, v: Constexpr):
    block, parts = cute.arch.block_idx()[0], into_part(p, 0)
    token = 2 * (block // _blocks_per_row(p))
    feature = 2 * (block % _blocks_per_row(p) * _THREADS + cute.arch.thread_idx()[0])
    first = parts.out + 4 * Int64(cutlass.min(feature, parts.n - 2))
    rows = [first + Int64(cutlass.min(token + odd, p.m - 1)) * parts.out_stride for odd in range(2)]
    ptx.launch_dependents()
    ptx.wait_for_previous_kernel()
    quad = [Float32(0.0)] * 4
    for part in cutlass.range(p.split_k, unroll=4):
        pairs = [ptx.load("global", row + Int64(part) * (Int64(p.m) * parts.out_stride), 8, Float32) for row in rows]
        quad = [quad[i] + pairs[i % 2][i // 2] for i in range(4)]
    operands.store_quads(p, v, token, feature, [quad])


@cute.jit
def launch(p, v: Constexpr, stream):
    grid = (_blocks_per_row(p) * ((p.m + 1) // 2), 1, 1)
    kernel(p, v).launch(grid=grid, block=(_THREADS, 1, 1), stream=stream, use_pdl=ptx.has_dependent_launch())
