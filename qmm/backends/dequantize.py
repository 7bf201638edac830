"""The backend for fp32 activations on a GPU: Triton dequantizes a piece of the weight, and torch multiplies by it.

The input's gradient is the same product with the weight transposed, and uses this where that is fastest.
"""

import dataclasses
import functools
import os
import shutil
import sysconfig

import torch

from qmm import reference
from qmm.backends import in_torch, triton
from qmm.backends.base import Config, GemmArgs, Launcher, Plan, Problem, Target
from qmm.backends.candidates import require_kernel_input
from qmm.backends.reference import is_compiled, precompile, supported, verify
from qmm.backends.triton import weights
from qmm.backends.triton.programs import interpreting
from qmm.errors import UnsupportedError
from qmm.formats import ceil_div, round_up
from qmm.layouts.columns import sorted_spec
from qmm.layouts.groups import TILE_K
from qmm.layouts.packing import take_experts, unpack
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.routing import deal, sort_by_expert

__all__ = ["is_compiled", "launcher", "plan", "precompile", "supported", "unavailable", "verify"]

PIECE_BYTES = 120 << 20


@functools.cache
def _has_c_compiler() -> bool:
    """Triton builds a launcher with it. A machine that runs precompiled CuTe kernels may have none."""
    has_headers = os.path.exists(os.path.join(sysconfig.get_path("include", "posix_prefix"), "Python.h"))
    return has_headers and any((os.environ.get("CC"), shutil.which("gcc"), shutil.which("clang")))


def unavailable(target: Target) -> str | None:
    missing = None if interpreting() or _has_c_compiler() else "Triton needs a C compiler and Python's headers"
    return triton.unavailable(target) or missing


def plan(problem: Problem, config: Config) -> Plan:
    if problem.act is not None or problem.dtype != torch.float32:
        raise UnsupportedError(f"a must have dtype torch.float32 and no act, got {problem.act or problem.dtype}")
    if problem.invariant:
        raise UnsupportedError("it is not batch-invariant, since torch's order of addition depends on M")
    if config != Config():
        raise UnsupportedError(f"config must be None, since torch chooses the tiles, got {config}")
    require_kernel_input(dataclasses.replace(problem, dtype=torch.bfloat16))
    return Plan("dequantize", "torch")


def launcher(problem: Problem, plan: Plan) -> Launcher:
    return in_torch.launcher(problem, torch.Tensor.float, _multiply)


def _multiply(x: torch.Tensor, owners: torch.Tensor | None, args: GemmArgs) -> torch.Tensor:
    if owners is None:
        y = product(x, None, args.b_packed, args.scales, transposed=True, by_kernel=True)
        return y if args.bias is None else y.add_(args.bias)
    order, ends, _ = sort_by_expert(owners, args.b_packed.shape[0])  # A few slots come unsorted.
    y = product(x[order], ends, args.b_packed, args.scales, transposed=True, by_kernel=True)[order.argsort()]
    return y if args.bias is None else y.add_(torch.nn.functional.pad(args.bias, (0, 0, 0, 1))[owners])


def product(
    x: torch.Tensor, ends: torch.Tensor | None, b_packed: Packed, scales: Scales, transposed: bool, by_kernel: bool
) -> torch.Tensor:
    """`x @ w`, or `x @ w.T`, for a matrix with some rows. The columns of `w` are in their sorted order."""
    if ends is None:
        return _in_pieces(x, b_packed, scales, transposed, by_kernel)
    tiles, (_, n, k) = deal(ends, len(x)), sorted_spec(b_packed._spec).shape
    step = max(1, PIECE_BYTES // (n * k * x.itemsize))
    parts = [
        _in_pieces(x[rows], *take_experts(b_packed, scales, experts), transposed, by_kernel)
        for experts, rows in zip(tiles.experts.split(step), tiles.rows.split(step), strict=True)
    ]
    return torch.cat(parts).masked_fill_(~tiles.used[..., None], 0).flatten(0, 1)[tiles.places]


def _in_pieces(x: torch.Tensor, b_packed: Packed, scales: Scales, transposed: bool, by_kernel: bool) -> torch.Tensor:
    """A piece is some of the result's columns, so no sum is rounded twice."""
    spec = sorted_spec(b_packed._spec)
    width = spec.n if transposed else spec.k
    y = x.new_empty((*x.shape[:-1], width))
    if not by_kernel:
        q = unpack(b_packed._replace(_key=spec.key), scales._replace(_key=spec.key, _columns=None))
        w = reference.dequantize(q, x.dtype)
        return torch.matmul(x, w.mT if transposed else w, out=y)  # Autocast leaves a call with `out` alone.
    most = max(1, PIECE_BYTES // (x.shape[-1] * x.itemsize * TILE_K)) * TILE_K
    step = round_up(ceil_div(width, ceil_div(width, most)), TILE_K)
    for start in range(0, width, step):
        piece = range(start, min(start + step, width))
        w = weights.from_packed(b_packed, scales, x.dtype, *((piece, None) if transposed else (None, piece)))
        torch.matmul(x, w.mT if transposed else w, out=y if step >= width else y[..., start : piece.stop])
        del w  # The next piece takes its memory.
    return y
