"""Triton's GEMM. It computes the transposed product, which keeps dequantized weights in registers."""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import addresses, dequant, epilogue, pdl, scheduler, slots, sparse
from qmm.backends.triton.kernels.quantize import elements, pack_nibbles, tiled_place
from qmm.instructions import numbers


@triton.jit
def _load_codes(rows, step, k, v: tl.constexpr):
    """Quantized activations as they are stored."""
    per_byte: tl.constexpr = 2 if v.tokens.element.bits == 4 else 1
    column = step * (v.tile_k // per_byte) + tl.arange(0, v.tile_k // per_byte)
    return tl.load(rows[:, None] + column[None, :], column[None, :] < tl.cdiv(k, 32) * (32 // per_byte), other=0)


@triton.jit
def _load_scales(group_scales, token, step, m, k, v: tl.constexpr):
    """[tile_m, groups in this step] scales of quantized activations, as they are stored."""
    group = step * v.tile_k // v.tokens.group + tl.arange(0, (v.tile_k + v.tokens.group - 1) // v.tokens.group)
    if v.tokens.scale == "float32":
        return tl.load(group_scales + group[None, :].to(tl.int64) * (tl.cdiv(m, 4) * 4) + token[:, None])
    else:
        return tl.load(group_scales + tiled_place(token[:, None], group[None, :], k, v, True))


@triton.jit
def _wide_tokens(rows, present, step, k, v: tl.constexpr):
    column = step * v.tile_k + tl.arange(0, v.tile_k)
    inside = column[None, :] < tl.cdiv(k, 8) * 8
    if v.tile_m == 16:  # reading one token sixteen times would queue on its few lines of L2
        inside &= present[:, None]
    return tl.load(rows[:, None] + column[None, :], inside, other=0.0)


@triton.jit
def _narrow_dot(blocks, records, stored, step, v: tl.constexpr):
    """One step on an 8-bit MMA. Its sum goes to fp32 at once: FP8's accumulator is narrow, and int32 can overflow."""
    w: tl.constexpr = v.weight
    if v.machine.interpreted:
        weights = dequant.elements(blocks, records, step, v, False)
        if w.sparse:
            weights = sparse.expand(weights, blocks, step, v)
        return tl.dot(weights, elements(stored, v).T, input_precision="ieee")
    else:
        if not w.element.is_integer:
            weights = dequant.codes(blocks, step, v, False).to(tl.int8).to(numbers.byte_type(w.element), bitcast=True)
        elif v.mma == "int8":
            weights = dequant.integers(blocks, records, step, v, False).to(tl.int8)
        else:
            weights = dequant.elements(blocks, records, step, v, False).to(tl.float8e4nv)
        if w.sparse:
            bits = sparse.expand(weights.to(tl.int8, bitcast=True), blocks, step, v)
            weights = bits.to(weights.dtype, bitcast=True)
        return tl.dot(weights, stored.to(numbers.byte_type(v.tokens.element), bitcast=True).T).to(tl.float32)


@triton.jit
def _scaled_dot(blocks, records, stored, token_scales, step, sums, v: tl.constexpr):
    """One step on a block-scaled MMA."""
    weights = dequant.codes(blocks, step, v, False).to(tl.uint8)
    if v.tokens.element.bits == 4:  # in the tokens' order, which is not that of K but is the same on both sides
        weights = pack_nibbles(weights, False)
    elif v.weight.element.bits == 4:
        low, high = tl.split(weights.reshape(v.tile_n, v.tile_k // 2, 2))
        weights = low | (high << 4)
    scales = dequant.section(records, step, v, 0, "uint8")
    if v.weight.scale == "e4m3":
        scales, token_scales = scales.to(tl.float8e4nv, bitcast=True), token_scales.to(tl.float8e4nv, bitcast=True)
    return tl.dot_scaled(weights, scales, v.weight.element.name, stored.T, token_scales, v.tokens.element.name, sums)


@triton.jit
def _wait_for_inputs(v: tl.constexpr):
    pdl.wait(v)
    pdl.launch_dependents(v)


@triton.jit
def _mainloop(sums, tokens, group_scales, weights, start, stop, m, k, folded: tl.constexpr, v: tl.constexpr):
    w: tl.constexpr = v.weight
    rows, token, present = tokens
    blocks, first_records, record_tiles, pre = weights
    # The loop for weights that cannot be folded is rare, and pipelining it would cost every launch registers.
    for step in tl.range(start, stop, num_stages=1 if v.can_fold and not folded else None):
        records = first_records + step * v.tile_k // 128 * (record_tiles > 1).to(tl.int32) * (4 * w.record_bytes)
        if v.mma == "scaled":
            scales = _load_scales(group_scales, token, step, m, k, v)
            sums = _scaled_dot(blocks, records, _load_codes(rows, step, k, v), scales, step, sums, v)
        elif v.mma == "int8" or v.mma == "fp8":
            partial = _narrow_dot(blocks, records, _load_codes(rows, step, k, v), step, v)
            if w.scale is not None and not w.rounded:
                partial *= dequant.scales(records, step, v) * pre[:, None]
            if v.tokens.scale is not None:
                partial *= _load_scales(group_scales, token, step, m, k, v).T
            sums += partial
        else:
            x = _wide_tokens(rows, present, step, k, v)
            sums = numbers.dot(dequant.halves(blocks, records, step, pre, folded, v), x.T, sums, v.machine)
    return sums


@triton.jit
def product(
    a,
    token_scales,
    group_scales,
    words,
    groups,
    factors,
    foldable,
    ends,
    bias,
    out,
    residual,
    a_stride,
    out_stride,
    residual_stride,
    m,
    n,
    k,
    record_tiles,
    experts,
    id_words,
    top_k,
    v: tl.constexpr,
):
    """One tile. `a_stride` counts 16 bytes. Under split-K, `out` is [parts, M, N] and each part writes its own sums.

    In an expert layer `ends` is the table of `slots`, or the ids themselves if they are not sorted.
    """
    w: tl.constexpr = v.weight
    row_blocks, k_tiles, feature_tiles = tl.cdiv(n, 64), tl.cdiv(k, 128), tl.cdiv(n, v.tile_n)
    start, stop, sizes = 0, tl.cdiv(k, v.tile_k), (row_blocks, k_tiles, record_tiles)
    if v.grouped:
        tile, first_feature = scheduler.locate(tl.num_programs(0) // feature_tiles, feature_tiles, v)
        _wait_for_inputs(v)  # among which is `ends`
        if v.by_slot:
            expert, first_token, stop_token = slots.expert_of(ends, id_words, tile, m, experts), tile, tile + 1
        else:
            expert, first_token, stop_token = scheduler.route(ends, experts, tile, m, v)
        if v.routed:  # Nothing reads the rows of no expert.
            stop_token = tl.where(expert < experts, stop_token, 0)
        if first_token >= stop_token:
            return
        routed = expert < experts
        stop, expert = tl.where(routed, stop, 0), tl.minimum(expert, experts - 1).to(tl.int64)
        words, groups, factors = addresses.of_expert((words, groups, factors), expert, sizes, v)
        if v.output.bias:
            bias += expert * n
    else:
        tile, first_feature = scheduler.locate(tl.cdiv(m, v.tile_m), feature_tiles, v)
        first_token, stop_token = tile * v.tile_m, m
    # Tiles that overhang read the last token again.
    token = tl.minimum(first_token + tl.arange(0, v.tile_m), stop_token - 1).to(tl.int64)
    if v.gathers:  # From here on, M counts the rows of `a`.
        token, m = token // top_k if v.by_slot else tl.load(ends + experts + token).to(tl.int64), m // top_k
    rows = a + token * a_stride * (16 if v.tokens is not None else 8)
    blocks, first_records = addresses.of_tile(words, groups, first_feature, None, sizes, v)
    feature = tl.minimum(dequant.features(first_feature, v), n - 1)
    factors += 2 * (feature.to(tl.int64) + (64 * row_blocks if v.mma == "float16" and w.scale != "e4m3" else 0))
    if v.split:
        part, parts = tl.program_id(1), tl.num_programs(1)
        start, stop = part * stop // parts, (part + 1) * stop // parts
        out += part.to(tl.int64) * m * (out_stride // 8) * 8
    if not v.grouped:
        _wait_for_inputs(v)

    pre = tl.load(factors)
    present = first_token + tl.arange(0, v.tile_m) < stop_token
    tokens, weights = (rows, token, present), (blocks, first_records, record_tiles, pre)
    sums = tl.zeros((v.tile_n, v.tile_m), tl.float32)
    if v.can_fold:  # one of the loops is empty; as the arms of a branch, each would take shared memory of its own
        middle = tl.where(tl.load(foldable) != 0, stop, start)
        sums, start = _mainloop(sums, tokens, group_scales, weights, start, middle, m, k, True, v), middle
    sums = _mainloop(sums, tokens, group_scales, weights, start, stop, m, k, False, v)

    if v.tokens is not None or v.widened:
        sums *= tl.load(token_scales + token)[None, :]
    sums *= (tl.load(factors + 1) * pre if v.mma == "scaled" else tl.load(factors + 1))[:, None]
    sums = epilogue.add_bias(sums, bias, feature, v)
    if v.grouped:
        sums = tl.where(routed, sums, 0.0)
    if v.output.is_plain:  # Then less passes through shared memory to change its layout.
        sums = numbers.narrow(sums, out.dtype.element_ty, v.machine)
    y = sums.reshape(v.tile_n // 16, 2, 8, v.tile_m).permute(3, 0, 2, 1).reshape(v.tile_m, v.tile_n)
    epilogue.finish(y, out, residual, (out_stride, residual_stride), first_token, first_feature, stop_token, n, v)


@triton.jit
def add_parts(parts, bias, out, residual, out_stride, residual_stride, m, n, count, v: tl.constexpr):
    """Reduce split-K's partial sums in their order; `parts` is [count, M, N rounded up to 8]."""
    width = tl.cdiv(n, 8) * 8
    pieces = tl.cdiv(n, v.width)
    token = (tl.program_id(0) // pieces).to(tl.int64)
    feature = tl.program_id(0) % pieces * v.width + tl.arange(0, v.width)
    pdl.launch_dependents(v)
    pdl.wait(v)
    total = tl.zeros(feature.shape, tl.float32)
    for first in range(0, count, 8):
        for i in tl.static_range(8):
            # One comparison, because Triton 3.9's interpreter cannot join a scalar condition to a mask.
            present = feature < tl.where(first + i < count, width, 0)
            total += tl.load(parts + ((first + i) * m + token) * width + feature, present, other=0.0)
    y = epilogue.add_bias(total[:, None], bias, tl.minimum(feature, n - 1), v).T
    first_feature = tl.program_id(0) % pieces * v.width
    epilogue.finish(y, out, residual, (out_stride, residual_stride), token, first_feature, m, n, v)
