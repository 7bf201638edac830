"""Quantizing activations, a row to a program, with the bits of `quantization.activations`, and widening them."""

import triton
import triton.language as tl

from qmm.backends.triton.kernels import pdl
from qmm.instructions import numbers
from qmm.quantization.scaling import NVFP4_RANGE, SMALLEST_SCALE

_NVFP4_RANGE = tl.constexpr(float(NVFP4_RANGE))
_SMALLEST_SCALE = tl.constexpr(SMALLEST_SCALE)


@triton.jit
def pack_nibbles(codes, natural: tl.constexpr):
    if natural:
        low, high = tl.split(codes.reshape(codes.shape[0], codes.shape[1] // 2, 2))
    else:
        low, high = tl.split(codes.reshape(codes.shape[0], codes.shape[1] // 8, 2, 4).permute(0, 1, 3, 2))
    return (low | (high << 4)).reshape(codes.shape[0], codes.shape[1] // 2)


@triton.jit
def tiled_slots(k, v: tl.constexpr):
    return tl.cdiv(k, 128) * (8 if v.tokens.group == 16 else 4)


@triton.jit
def slot_of(group, v: tl.constexpr):
    if v.tokens.group == 64:  # two to a tile of four
        return group + (group & -2)
    else:
        return group


@triton.jit
def tiled_place(token, slot, k, v: tl.constexpr, in_words: tl.constexpr = False):
    """Where a one-byte scale is in the 128x4 tiles. `in_words` lets Triton see that four are neighbours."""
    row = (token >> 7) * (tiled_slots(k, v) // 4) * 512 + (token & 31) * 16 + ((token >> 5) & 3) * 4
    if in_words:
        return row + (slot // 4 * 512 + slot % 4)
    else:  # or the quantizer would compute its scales twice, to store them in pairs
        return row + ((slot >> 2) * 512 + (slot & 3))


@triton.jit
def _load(row, start, k, v: tl.constexpr):
    """[runs, 16] values in their stored order. Two loads leave each run in one thread."""
    column = start + 16 * tl.arange(0, v.width // 16)[:, None] + tl.arange(0, 8)[None, :]
    stop = tl.cdiv(k, 8) * 8
    lower = tl.load(row + column, column < stop, other=0.0)
    upper = tl.load(row + column + 8, column + 8 < stop, other=0.0)
    runs = tl.join(lower, upper)
    if v.natural:
        runs = runs.permute(0, 2, 1)
    return numbers.widen(runs.reshape(v.width // 16, 16))


@triton.jit
def _run_magnitudes(x):
    """As integers, which makes NaN and Inf the largest."""
    return tl.max(numbers.bits_of(x) & 0x7FFFFFFF, axis=1)


@triton.jit
def _divide(x, y):
    x, y = tl.broadcast(x, tl.cast(y, tl.float32))
    return tl.div_rn(x, y)


@triton.jit
def _encode(units, v: tl.constexpr):
    element: tl.constexpr = v.tokens.element
    if element.is_integer:
        rounder: tl.constexpr = 1.5 * 2**23  # leaves the nearest integer in the low bits, in two's complement
        return numbers.bits_of(tl.minimum(tl.maximum(units, -128.0), 127.0) + rounder).to(tl.uint8)
    elif element.bits == 8 and v.machine.capability >= 89:
        return units.to(numbers.byte_type(element)).to(tl.uint8, bitcast=True)
    else:
        return numbers.encode_float(units, element).to(tl.uint8)


@triton.jit
def elements(codes, v: tl.constexpr):
    """The fp32 values of activations' codes, one to a byte."""
    if v.tokens.element.is_integer:
        return codes.to(tl.int8, bitcast=True).to(tl.float32)
    else:
        return numbers.decode_float(codes.to(tl.int32), v.tokens.element)


@triton.jit
def _run_places(token, run, k, size: tl.constexpr):
    return (token * 2 * tl.cdiv(k, 32) + run[:, None]) * size + tl.arange(0, size)[None, :]


@triton.jit
def _scale_groups(x, amax, token_scale, v: tl.constexpr):
    """Each run's stored group scale, and `x` in code units."""
    largest: tl.constexpr = float(v.tokens.element.largest)
    if v.tokens.scale == "e4m3":
        stored = tl.maximum(numbers.encode_float(_divide(_divide(amax, largest), token_scale), v.scale_element), 1)
        ones = tl.full(amax.shape, 1.0, tl.float32)
        return stored, x * _divide(_divide(ones, token_scale), numbers.decode_scales(stored, "e4m3"))[:, None]
    else:
        ratio = _divide(_divide(amax, token_scale) if v.calibrated else amax, largest)
        if v.tokens.scale == "e8m0":
            bits = numbers.bits_of(ratio)
            stored = tl.where(bits > 0x00400000, tl.minimum((bits + 0x007FFFFF) >> 23, 254), 0)
        else:
            stored = tl.maximum(ratio, _SMALLEST_SCALE)
        if v.tokens.scale == "e8m0" and not v.calibrated:
            return stored, x * numbers.decode_scales(254 - stored, "e8m0")[:, None]
        else:
            unit = numbers.decode_scales(stored, v.tokens.scale) * token_scale
            return stored, _divide(x, tl.where(unit == 0, 1.0, unit)[:, None])


@triton.jit
def _emit(x, start, token_scale, codes, group_scales, m, k, v: tl.constexpr):
    runs: tl.constexpr = v.width // 16
    token, run = tl.program_id(0).to(tl.int64), start // 16 + tl.arange(0, runs)
    if v.tokens.scale is None:
        units, scales = _divide(x, token_scale), 1.0
    else:
        together: tl.constexpr = v.tokens.group // 16
        amax = tl.max(_run_magnitudes(x).reshape(runs // together, together), axis=1, keep_dims=True)
        amax = tl.broadcast_to(amax, (runs // together, together)).reshape(runs)
        stored, units = _scale_groups(x, numbers.float_of(amax), token_scale, v)
        group, groups, leads = run // together, tl.cdiv(k, v.tokens.group), run % together == 0
        if v.widens:
            scales = numbers.decode_scales(stored, v.tokens.scale)[:, None]
        elif v.tokens.scale == "float32":
            place = group.to(tl.int64) * (tl.cdiv(m, 4) * 4) + token
            tl.store(group_scales + place, stored, leads & (group < groups))
        else:
            slot, stored = slot_of(group, v), tl.where(group < groups, stored, 0)
            if v.tokens.group == 64:  # a group's second run clears a spare slot
                slot, stored, leads = tl.where(leads, slot, slot + 2), tl.where(leads, stored, 0), run % together < 2
            tl.store(group_scales + tiled_place(token, slot, k, v), stored, leads & (slot < tiled_slots(k, v)))
    result = _encode(units, v)
    if v.widens:
        result = numbers.narrow(elements(result, v) * scales, tl.bfloat16, v.machine)
    elif v.tokens.element.bits == 4:
        result = pack_nibbles(result, v.natural)
    tl.store(codes + _run_places(token, run, k, result.shape[1]), result, run[:, None] < 2 * tl.cdiv(k, 32))


@triton.jit
def _pad_scales(group_scales, k, v: tl.constexpr):
    for start in range(0, tiled_slots(k, v), 256):
        slot = start + tl.arange(0, 256)
        tl.store(group_scales + tiled_place(tl.program_id(0).to(tl.int64), slot, k, v), 0, slot < tiled_slots(k, v))


@triton.jit
def quantize(a, calibrated, codes, token_scales, group_scales, a_stride, calibrated_stride, m, k, v: tl.constexpr):
    """`a_stride` counts 8 elements. The first step's values stay in registers, so most rows are read once."""
    row = a + tl.program_id(0).to(tl.int64) * a_stride * 8
    pdl.launch_dependents(v)
    pdl.wait(v)
    if not v.widens and (v.tokens.scale == "e4m3" or v.tokens.scale == "e8m0"):
        if tl.program_id(0) >= m:
            _pad_scales(group_scales, k, v)
            return
    first = _load(row, 0, k, v)
    magnitudes = _run_magnitudes(first)
    for start in range(v.width, k, v.width):
        magnitudes = tl.maximum(magnitudes, _run_magnitudes(_load(row, start, k, v)))
    top = tl.max(magnitudes, axis=0)
    sound = top < 0x7F800000
    amax = numbers.float_of(tl.where(sound, top, 0))
    if v.calibrated:
        token_scale = tl.load(calibrated + tl.program_id(0) * calibrated_stride)
    elif v.tokens.scale is None:
        token_scale = tl.maximum(_divide(amax, float(v.tokens.element.largest)), _SMALLEST_SCALE)
    elif v.tokens.scale == "e4m3":
        token_scale = tl.maximum(_divide(amax, _NVFP4_RANGE), _SMALLEST_SCALE)
    else:
        token_scale = tl.full((), 1.0, tl.float32)
    tl.store(token_scales + tl.program_id(0), tl.where(sound, token_scale, float("nan")))
    if sound:
        _emit(first, 0, token_scale, codes, group_scales, m, k, v)
        for start in range(v.width, k, v.width):
            _emit(_load(row, start, k, v), start, token_scale, codes, group_scales, m, k, v)
    else:  # zeros, from a load of no columns
        for start in range(0, k, v.width):
            _emit(_load(row, start, 0 * k, v), start, token_scale, codes, group_scales, m, k, v)


@triton.jit
def widen(codes, group_scales, values, m, k, v: tl.constexpr):
    """One step of a row of `Activations`, as `Widened`."""
    runs: tl.constexpr = v.width // 16
    token, run = tl.program_id(0).to(tl.int64), tl.program_id(1) * runs + tl.arange(0, runs)
    pdl.launch_dependents(v)
    pdl.wait(v)
    present = 16 * run < k
    x = tl.load(codes + _run_places(token, run, k, 8 if v.tokens.element.bits == 4 else 16), present[:, None], other=0)
    if v.tokens.element.bits == 4:
        x = tl.join(x & 15, x >> 4)
        if not v.natural:
            x = x.reshape(runs, 2, 4, 2).permute(0, 1, 3, 2)
    if not v.natural:
        x = x.reshape(runs, 8, 2).permute(0, 2, 1)
    x = elements(x.reshape(runs, 16), v)
    if v.tokens.scale is not None:
        group = 16 * run // v.tokens.group
        if v.tokens.scale == "float32":
            place = group.to(tl.int64) * (tl.cdiv(m, 4) * 4) + token
        else:
            place = tiled_place(token, slot_of(group, v), k, v)
        x *= numbers.decode_scales(tl.load(group_scales + place, present, other=0), v.tokens.scale)[:, None]
    inside = run[:, None] < 2 * tl.cdiv(k, 32)
    tl.store(values + _run_places(token, run, k, 16), numbers.narrow(x, tl.bfloat16, v.machine), inside)
