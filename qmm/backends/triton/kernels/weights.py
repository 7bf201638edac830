"""Writing a weight out as a plain matrix: its values or its codes from the packed form, and its values from codes."""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import addresses, dequant, pdl, sparse
from qmm.instructions import numbers


@triton.jit
def _values(blocks, records, factors, step, v: tl.constexpr):
    w: tl.constexpr = v.weight
    pre, values = tl.load(factors)[:, None], dequant.elements(blocks, records, step, v, True)
    if w.scale is not None and not w.rounded:
        values *= dequant.spread(dequant.scales(records, step, v) * pre, v.kept_k)
    if w.offset_dtype is not None:
        offsets = numbers.widen(dequant.section(records, step, v, w.offsets_at, w.offset_dtype))
        values += dequant.spread(offsets * pre, v.kept_k)
    return values * tl.load(factors + 1)[:, None]


@triton.jit
def _codes(blocks, records, step, v: tl.constexpr):
    w: tl.constexpr = v.weight
    codes = dequant.codes(blocks, step, v, True)
    if w.sparse and w.zeros_at is not None:
        zeros = dequant.section(records, step, v, w.zeros_at, "uint8").to(tl.int32)
        codes = sparse.expand(codes - dequant.spread(zeros, 64), blocks, step, v) + dequant.spread(zeros, 128)
    elif w.sparse:
        codes = sparse.expand(codes - w.element.zero_code, blocks, step, v) + w.element.zero_code
    return codes


@triton.jit
def from_packed(words, groups, factors, out, n, k, record_tiles, first_row, first_step, rows, width, v: tl.constexpr):
    """`out` is [E, rows, 16 * width], and takes codes if it is of bytes. It starts at `first_row` and a K tile."""
    sizes, steps, bands = (tl.cdiv(n, 64), tl.cdiv(k, 128), record_tiles), tl.cdiv(width, 8), tl.cdiv(rows, v.tile_n)
    place, band = tl.program_id(0) % steps, tl.program_id(0) // steps % bands
    expert, step = (tl.program_id(0) // steps // bands).to(tl.int64), first_step + place
    words, groups, factors = addresses.of_expert((words, groups, factors), expert, sizes, v)
    blocks, records = addresses.of_tile(words, groups, first_row + band * v.tile_n, step, sizes, v)
    row, column = dequant.features(band * v.tile_n, v), place * 128 + tl.arange(0, 128)
    pdl.wait(v)
    if out.dtype.element_ty == tl.uint8:
        tile = _codes(blocks, records, step, v).to(tl.uint8)
    else:
        factors += 2 * tl.minimum(first_row + row, n - 1).to(tl.int64)
        tile = _values(blocks, records, factors, step, v)
        if v.weight.sparse:
            tile = sparse.expand(tile, blocks, step, v)
        tile = numbers.narrow(tile, out.dtype.element_ty, v.machine)
    inside = (row < rows)[:, None] & (column < 16 * width)[None, :]
    tl.store(out + ((expert * rows + row) * width * 16)[:, None] + column[None, :], tile, inside)


@triton.jit
def from_codes(codes, scales, zeros, offsets, global_scale, group_index, out, n, k, height, width, v: tl.constexpr):
    """2,048 columns of a row, in float64 and so with the reference's bits. A group is `height` by `width`."""
    element: tl.constexpr = v.weight.element
    if v.aligned:  # This is written so that the compiler sees it.
        k = k // 8 * 8
    row, piece = (tl.program_id(0) // tl.cdiv(k, 2048)).to(tl.int64), tl.program_id(0) % tl.cdiv(k, 2048)
    run = piece * 2048 + 8 * tl.arange(0, 256)[:, None]
    column = run + tl.arange(0, 8)[None, :]
    pdl.wait(v)
    if group_index is None:
        group = tl.minimum(run, k - 1) // width
    else:
        group = tl.load(group_index + row // n * k + column, column < k, other=0)
    group += (row // n * tl.cdiv(n, height) + row % n // height) * tl.cdiv(k, width)
    code = tl.load(codes + row * k + column, column < k, other=0).to(tl.int32)
    if not element.is_integer:
        w = numbers.decode_float(code, element).to(tl.float64)
    elif zeros is None:
        w = (code - element.zero_code).to(tl.float64)
    else:
        w = (code - tl.load(zeros + group).to(tl.int32)).to(tl.float64)
    if scales is not None:
        w *= numbers.decode_scales(tl.load(scales + group), v.weight.scale).to(tl.float64)
    if v.rounded_to is not None:
        w = numbers.decode_float(numbers.encode_float(w.to(tl.float32), v.rounded_to), v.rounded_to).to(tl.float64)
    if offsets is not None:
        w += numbers.widen(tl.load(offsets + group)).to(tl.float64)
    if global_scale is not None:
        w *= tl.load(global_scale + row).to(tl.float64)
    tl.store(out + row * k + column, numbers.narrow(w.to(tl.float32), out.dtype.element_ty, v.machine), column < k)
