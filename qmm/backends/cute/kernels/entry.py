"""Compiling a variant into an object file whose one function takes plain integers."""

from pathlib import Path

import cutlass
import cutlass.cute as cute
from cuda.bindings.driver import CUstream
from cutlass import Constexpr, Int32, Int64

from qmm.backends.cute.kernels.operands import Operands
from qmm.backends.cute.kernels.sm80 import mma, multistage
from qmm.backends.cute.kernels.sm90 import roles
from qmm.backends.cute.kernels.sm120 import blockscaled
from qmm.backends.cute.kernels.variants import Variant

_LAUNCHES = {
    "mma": mma.launch,
    "multistage": multistage.launch,
    "wgmma": roles.launch,
    "direct": roles.launch,
    "blockscaled": blockscaled.launch,
}


@cute.jit
def qmm(
    variant: Constexpr,
    a: Int64,
    a_stride: Int64,
    token_scales: Int64,
    tile_scales: Int64,
    words: Int64,
    groups: Int64,
    rows: Int64,
    foldable: Int64,
    bias: Int64,
    bias_kind: Int32,
    out: Int64,
    out_stride: Int64,
    partials: Int64,
    ends: Int64,
    experts: Int32,
    m: Int32,
    n: Int32,
    k: Int32,
    record_tiles: Int32,
    split_k: Int32,
    grid: Int32,
    prefetch_tiles: Int32,
    tile_tokens: Int32,
    token_tiles: Int32,
    stream: CUstream,
):
    tensors = (a, a_stride, token_scales, tile_scales, words, groups, rows, foldable, bias, bias_kind, out, out_stride)
    work = (split_k, grid, prefetch_tiles, tile_tokens, token_tiles)
    operands = Operands(*tensors, partials, ends, experts, m, n, k, record_tiles, *work)
    _LAUNCHES[variant.name](operands, variant, stream)


def compile_object(variant: Variant, arch: str, target: Path, more_options: str = "") -> None:
    arguments = [kind(0) for kind in Operands.__annotations__.values()]
    # No operand is negative. Releases before 4.9 divide in that way, and have no such option.
    division = "--divmod-semantics=legacy" if cutlass.__version__.startswith("4.9.") else ""
    options = f"--enable-tvm-ffi --gpu-arch {arch} {division} {more_options}"
    compiled = cute.compile(qmm, variant, *arguments, cute.runtime.make_fake_stream(), options=options)
    compiled.export_to_c(str(target), function_name="qmm")
