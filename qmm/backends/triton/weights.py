"""Launching the kernels that dequantize a weight, and the one that gives the input's gradient.

Those that read a packed weight leave the columns of one with a `group_index` in their sorted order.
"""

import functools
import math
from dataclasses import dataclass

import torch

from qmm.backends.base import Target
from qmm.backends.triton.kernels.variants import Machine, Mma, Operand, Weight
from qmm.backends.triton.programs import Pointer, Program, machine
from qmm.elements import E4M3, E5M2, Element
from qmm.formats import FORMATS, ceil_div, group_extent, round_up
from qmm.layouts.columns import sorted_spec
from qmm.layouts.fragments import BLOCK_ROWS
from qmm.layouts.groups import TILE_K, Encoding, record_tiles
from qmm.layouts.rows import PLANES, always_foldable
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.quantized import Quantized

_PACKED = (Pointer(torch.int32), Pointer(torch.uint8), Pointer(torch.float32))


@dataclass(frozen=True)
class Tile:
    """The compile-time choices of a kernel that reads a packed weight, one K tile at a time."""

    machine: Machine
    weight: Weight
    tile_m: int = 0
    mma: Mma = "bfloat16"
    by_row: bool = False  # Whether the rows' factors may differ, and so cannot wait until the rows are summed.
    tile_n: int = BLOCK_ROWS
    tile_k: int = TILE_K
    scale_element: Element = E4M3

    @property
    def kept_k(self) -> int:
        return self.tile_k // 2 if self.weight.sparse else self.tile_k


@dataclass(frozen=True)
class Codes:
    """The same for a `Quantized`."""

    machine: Machine
    weight: Operand
    rounded_to: Element | None
    aligned: bool


@functools.lru_cache(maxsize=1024)
def packed_program(encoding: Encoding, dtype: torch.dtype, target: Target) -> Program:
    tile, warps = Tile(machine(target), Weight.of(encoding)), 2 if encoding.group == 16 else 4  # as timed on an H100
    return Program("weights.from_packed", (*_PACKED, Pointer(dtype), *("i32",) * 7), tile, warps, 1, target)


def from_packed(
    b_packed: Packed, scales: Scales, dtype: torch.dtype, rows: range | None = None, columns: range | None = None
) -> torch.Tensor:
    """Values, or for `torch.uint8` the codes. `rows` start at a block, and `columns` at a K tile."""
    spec, words = sorted_spec(b_packed._spec), b_packed._words
    rows, columns = rows or range(spec.n), columns or range(spec.k)
    out = words.new_empty((*spec.shape[:-2], len(rows), round_up(len(columns), 16)), dtype=dtype)
    launch = packed_program(Encoding.of(spec), dtype, Target.of(words.device))
    tiles = (spec.experts or 1) * ceil_div(len(rows), BLOCK_ROWS) * ceil_div(len(columns), TILE_K)
    piece = (rows.start, columns.start // TILE_K, len(rows), out.shape[-1] // 16)
    with torch.cuda.device(out.get_device()):
        launch((tiles, 1, 1), words, scales._groups, scales._rows, out, spec.n, spec.k, record_tiles(spec), *piece)
    return out[..., : len(columns)] if len(columns) % 16 else out


@functools.lru_cache(maxsize=256)
def _codes_program(format: str, dtypes: tuple[torch.dtype | None, ...], aligned: bool, target: Target) -> Program:
    kind, pointers = FORMATS[format], [None if dtype is None else Pointer(dtype, aligned=False) for dtype in dtypes]
    pointers[0], pointers[-1] = Pointer(torch.uint8, aligned), Pointer(dtypes[-1] or torch.float32)
    variant = Codes(machine(target), Operand(kind.element, kind.scale, 0), kind.rounded_to, aligned)
    return Program("weights.from_codes", (*pointers, *("i32",) * 4), variant, 4, 1, target)


def from_codes(q: Quantized, dtype: torch.dtype) -> torch.Tensor:
    (n, k), out = q.shape[-2:], q.codes.new_empty(q.shape, dtype=dtype)
    by_row = None if q.global_scale is None else q.global_scale.expand(q.shape[:-1])
    given = (q.codes, q.scales, q.zeros, q.offsets, by_row, q.group_index, out)
    tensors = [None if x is None else x.contiguous() for x in given]
    dtypes = tuple(None if x is None else x.dtype for x in tensors)
    launch = _codes_program(q.format, dtypes, k % 8 == 0 and q.codes.data_ptr() % 16 == 0, Target.of(q.device))
    height, width = group_extent(q.group_size, n, k)
    with torch.cuda.device(out.get_device()):
        launch((math.prod(q.shape[:-1]) * ceil_div(k, 2048), 1, 1), *tensors, n, k, height, min(width, k))
    return out


@functools.lru_cache(maxsize=1024)
def gradient_program(spec: Spec, dtype: torch.dtype, tile_m: int, split: bool, target: Target) -> Program:
    encoding, is_fp16 = Encoding.of(spec), dtype == torch.float16
    by_channel = spec.scale_dtype is not None and encoding.scale_dtype is None
    one_factor = spec.global_scale is None or (spec.kind.scale == "e4m3" and spec.global_scale != "rows")
    by_row = is_fp16 or by_channel or not one_factor
    tile = Tile(machine(target), Weight.of(encoding), tile_m, "float16" if is_fp16 else "bfloat16", by_row)
    units, ends = Pointer(torch.float32) if is_fp16 else None, Pointer(torch.int32, False) if spec.experts else None
    pointers = (Pointer(dtype), *_PACKED, units, ends, Pointer(torch.float32 if split else dtype))
    stages = 4 if target.shared_bytes > 200_000 else 3 if target.capability else 2
    return Program("gradient.gradient", (*pointers, "i64", *("i32",) * 5), tile, 4, stages, target)


def _tiling(spec: Spec, m: int, target: Target) -> tuple[int, int]:
    """A tile's tokens, and the parts that N is split into so that two blocks run on each SM."""
    if spec.experts:  # Their counts of rows vary, and a second tile would decode the weight again.
        return next((size for size, most in ((16, 12), (32, 26), (64, 64)) if m <= most * spec.experts), 128), 1
    tile_m = next((size for size in (16, 32, 64) if m <= size), 128)
    tiles = ceil_div(m, tile_m) * ceil_div(spec.k, TILE_K)
    return tile_m, max(1, min(2 * target.processors // tiles, spec.n // 512))


def _fp16_units(spec: Spec, scales: Scales) -> torch.Tensor:
    """For each expert, a factor that brings its largest row within fp16's range."""
    encoding = Encoding.of(spec)
    posts = scales._rows[..., PLANES[torch.bfloat16 if always_foldable(encoding) else torch.float16], : spec.n, 1]
    # A row that `pre` has not scaled up holds at most 448, unless it is of E5M2. Smaller rows can use that room.
    has_room = (encoding.scale_dtype is None or spec.kind.scale == "e4m3") and spec.kind.element != E5M2
    largest: torch.Tensor = torch.linalg.vector_norm(posts, math.inf, -1)
    return (largest / 128 if has_room else largest).clamp_min_(2.0**-126)


def gradient(
    grad: torch.Tensor, stride: int, ends: torch.Tensor | None, b_packed: Packed, scales: Scales
) -> torch.Tensor:
    """`grad` is a 16-bit matrix with some rows, as a `Launcher` takes `a`."""
    spec, m, target = sorted_spec(b_packed._spec), len(grad), Target.of(grad.device)
    experts, (tile_m, parts) = spec.experts or 1, _tiling(spec, m, target)
    units = _fp16_units(spec, scales) if grad.dtype == torch.float16 else None
    tiles = (m + min(experts, m) * (tile_m - 1)) // tile_m + (ends is not None)  # Rows of no expert have one.
    out = grad.new_empty((parts, m, round_up(spec.k, 8)), dtype=torch.float32 if parts > 1 else grad.dtype)
    launch = gradient_program(spec, grad.dtype, tile_m, parts > 1, target)
    tensors = (grad, b_packed._words, scales._groups, scales._rows, units, ends, out)
    with torch.cuda.device(out.get_device()):
        grid = (tiles * ceil_div(spec.k, TILE_K), parts, 1)
        launch(grid, *tensors, stride // 8, m, spec.n, spec.k, record_tiles(spec), experts)
    return (out.sum(0).to(grad.dtype) if parts > 1 else out[0])[:, : spec.k]
