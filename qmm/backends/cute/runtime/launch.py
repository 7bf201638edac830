"""Turning the tensors of one product into a kernel's `KernelArgs`."""

import functools
import struct
from collections.abc import Callable
from typing import Any

import torch

from qmm.backends.base import GemmArgs, Input, Launcher, Problem, Target
from qmm.backends.conversions import Converter
from qmm.backends.cute.activations.variant import RowArgs, RowVariant
from qmm.backends.cute.common.args import BIAS_KINDS, KernelArgs, passed
from qmm.backends.cute.common.variant import WORKSPACE_FEATURES, Variant
from qmm.backends.cute.planning import grid
from qmm.formats import ceil_div, round_up
from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.groups import TILE_K, record_tiles
from qmm.tensors.activations import Activations, GivenCodes
from qmm.tensors.torch_compat import current_stream

_BIAS_KINDS = {getattr(torch, name): kind for name, kind in BIAS_KINDS.items()}
# Each argument's place. Building a `KernelArgs` at every call would be slow, and a class's attributes are read fastest.
_AT: Any = type("Places", (), {name: place for place, name in enumerate(KernelArgs._fields)})
_ZEROS = KernelArgs._make(0 for _ in KernelArgs._fields)


def _from_feature(function: Callable[..., None], problem: Problem, start: int) -> Callable[..., None]:
    """`function`, with every address that goes by feature moved on to the start of a block."""
    weight, encoding, blocks = problem.weight, problem.encoding, start // BLOCK_ROWS
    column = start >> problem.epilogue.gated
    offsets = {
        _AT.words: blocks * ceil_div(weight.k, TILE_K) * encoding.tile_bytes,
        _AT.groups: blocks * record_tiles(weight) * 4 * encoding.record_bytes,
        _AT.rows: 8 * start,
        _AT.out: column * problem.out_dtype.itemsize,
        _AT.residual: column * problem.residual_dtype.itemsize if problem.residual_dtype else 0,
    }
    bias_offsets = {0: 0} | {kind: start * dtype.itemsize for dtype, kind in _BIAS_KINDS.items()}

    def moved(*given: int) -> None:
        values = list(given)
        values[_AT.bias] += bias_offsets[values[_AT.bias_kind]]
        for place, offset in offsets.items():
            values[place] += offset
        function(*values)

    return moved


def bind(function: Callable[..., None], problem: Problem, kernel: Variant, split_k: int, features: range) -> Launcher:
    """A launcher of the `features` of a product."""
    plane_rows, problem = round_up(problem.weight.n, BLOCK_ROWS), problem.with_n(len(features))
    function = _from_feature(function, problem, features.start) if features.start else function
    weight, out_size, device = problem.weight, problem.out_dtype.itemsize, problem.target.index
    code_size = 2 if kernel.widened and not kernel.reads_codes else 1
    is_calibrated = kernel.quantizer and problem.spec.act_scale and problem.spec.act in (None, problem.act)
    has_workspace = kernel.workspace_split or kernel.combines_apart
    parts, workspace_dtype = (1, problem.out_dtype) if kernel.combines else (split_k, torch.float32)

    @functools.lru_cache(maxsize=512)
    def sizes(m: int) -> list[int]:
        shape = {"experts": weight.experts or 0, "m": m, "n": weight.n, "k": weight.k}
        shares = grid.of(problem.with_m(m), kernel, split_k)._asdict()
        values = _ZEROS._replace(**shape, **shares, record_tiles=record_tiles(weight), plane_rows=plane_rows)
        return [*values[: len(passed(kernel.routed))], 0]  # The last place is the stream's.

    def launch(args: GemmArgs) -> None:
        a, scales, out, values = args.a, args.scales, args.out, sizes(args.m).copy()
        assert out is not None
        if isinstance(a, torch.Tensor):
            values[_AT.a], values[_AT.a_stride] = a.data_ptr(), 2 * args.a_stride
            if is_calibrated:
                values[_AT.token_scales] = scales._act_scale.data_ptr()  # type: ignore[union-attr]
        else:
            values[_AT.a], values[_AT.a_stride] = a._codes.data_ptr(), code_size * args.a_stride
            values[_AT.token_scales] = a._token_scales.data_ptr()
            values[_AT.act_group_scales] = 0 if a._group_scales is None else a._group_scales.data_ptr()
        values[_AT.words], values[_AT.foldable] = args.b_packed._words.data_ptr(), scales._foldable.data_ptr()
        values[_AT.groups], values[_AT.rows] = scales._groups.data_ptr(), scales._rows.data_ptr()
        values[_AT.out], values[_AT.out_stride] = out.data_ptr(), out_size * args.out_stride
        if args.bias is not None:
            values[_AT.bias], values[_AT.bias_kind] = args.bias.data_ptr(), _BIAS_KINDS[args.bias.dtype]
        if args.ends is not None:
            values[_AT.ends] = args.ends.data_ptr()
        if args.residual is not None:
            values[_AT.residual] = args.residual.data_ptr()
            values[_AT.residual_stride] = args.residual.itemsize * args.residual.stride(0)
        if (slots := args.slots) is not None:
            values[_AT.ids], values[_AT.id_bytes] = slots.ids.data_ptr(), slots.ids.itemsize
            values[_AT.slot_weights], values[_AT.top_k] = slots.weights.data_ptr(), slots.ids.shape[1]
            values[_AT.weight_kind] = _BIAS_KINDS[slots.weights.dtype]
            values[_AT.ends] = 0 if slots.table is None else slots.table.data_ptr()
        if has_workspace:
            workspace = out.new_empty((parts, args.m, round_up(weight.n, WORKSPACE_FEATURES)), dtype=workspace_dtype)
            values[_AT.workspace] = workspace.data_ptr()
        values[-1] = current_stream(device)
        function(*values)

    return launch


def bind_rows(function: Callable[..., None], kernel: RowVariant, target: Target) -> Converter:
    shares = functools.lru_cache(maxsize=512)(functools.partial(kernel.shares, processors=target.processors))

    def convert(a: Input, stride: int, scale: torch.Tensor | None, out: Activations, live_rows: int) -> None:
        """The arguments are in the order of `RowArgs`."""
        source, groups = (a, out._group_scales) if isinstance(a, torch.Tensor) else (a._codes, a._group_scales)
        m, k = len(out._codes), out._k
        function(
            source.data_ptr(), stride * source.itemsize, out._codes.data_ptr(), out._token_scales.data_ptr(),
            0 if groups is None else groups.data_ptr(), 0 if scale is None else scale.data_ptr(),
            4 if scale is not None and scale.ndim else 0, live_rows, m, k, *shares(m, k), current_stream(target.index),
        )  # fmt: skip

    return convert


def pack(
    function: Callable[..., None], kernel: RowVariant, target: Target, given: GivenCodes, out: Activations
) -> None:
    (codes, scales, multiplier), (m, k) = given, given.codes.shape
    results = [0 if x is None else x.data_ptr() for x in (out._codes, out._token_scales, out._group_scales)]
    multipliers, factor = (0, 0), 1.0 if isinstance(multiplier, torch.Tensor) else multiplier
    if isinstance(multiplier, torch.Tensor):
        multipliers = multiplier.data_ptr(), 4 * min(multiplier.ndim, 1)
    values: Any = (codes.data_ptr(), codes.stride(0), *results, *multipliers, 0, m, k, *kernel.shares(m, k, 1))
    if scales is not None:
        values += (scales.data_ptr(), *(scales.itemsize * stride for stride in scales.stride()))
    zero = kernel.element.zero_code * (codes.dtype == torch.uint8)
    bits, zero_codes = struct.unpack("<ii", struct.pack("<f4B", factor, *[zero] * 4))
    function(*RowArgs(*values)._replace(multiplier_bits=bits, zero_codes=zero_codes), current_stream(target.index))
