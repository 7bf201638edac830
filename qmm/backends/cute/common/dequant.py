"""Dequantizing packed words to MMA fragments, in registers. This applies the scales, and a codec moves the bits.

A codec's `cute.py` has `load`, which reads a lane's words of one strip and chunk, and those of these that it needs.
Each gives the four registers of one k-step:

    integers        Exact codes less their zero points, as 16-bit floats.
    subnormals      Unsigned codes as bf16 subnormals, shifted up by `SUBNORMAL_SHIFTS` for each row.
    minifloats      A float's bits in a 16-bit float, which is its value short of a fixed power of two, the gap.
    byte_fragment   The operand of an 8-bit MMA, whose k-step is 32 columns in the order of `tensors.activations`.
    int8_fragment   The same for an int8 MMA, where `byte_fragment` gives FP8.

The plain decoder removes the gap and then scales. The folded one, the fast dequant, removes it from the scale, once a
group; `layouts.rows` says which weights allow that. Both round each weight once.
"""

from collections.abc import Callable, Container
from dataclasses import dataclass

import torch
from cutlass import Boolean, Constexpr, Int32, const_expr, cute

from qmm.backends.cute.common.args import KernelArgs
from qmm.backends.cute.common.variant import Variant
from qmm.elements import E4M3, Element
from qmm.instructions import ptx, ptxas
from qmm.instructions.ptx import BOTH, MANTISSA_BITS, Floats, Words, constant, word
from qmm.layouts.codecs.byte import cute as byte
from qmm.layouts.codecs.e2m1 import cute as e2m1
from qmm.layouts.codecs.fp4_mma import cute as fp4_mma
from qmm.layouts.codecs.nibble import cute as nibble
from qmm.layouts.codecs.six_bit import cute as six_bit
from qmm.layouts.codecs.table import cute as table
from qmm.layouts.groups import Encoding
from qmm.layouts.rows import always_foldable, fold_factor

_CODECS = {"byte": byte, "e2m1": e2m1, "fp4_mma": fp4_mma, "nibble": nibble, "six_bit": six_bit, "table": table}
_BIAS = {"bfloat16": 127, "float16": 15}
_BF16_SUBNORMAL_GAP = 133
_LARGEST_FP32 = 0x7F7FFFFF


@dataclass(frozen=True)
class Decoder:
    encoding: Encoding
    dtype: str | None  # None if the MMA takes the codes as bytes.
    fold: float | None = None  # The constant prescale, if this decoder is the folded one.
    by_row: bool = False  # Whether it takes each row's own prescale in the place of that constant.


def codec(encoding: Encoding):
    return _CODECS[encoding.codec.name]


def decoders(v: Variant):
    """The decoders that a kernel holds. Of two, the first is for weights that `pack` has marked foldable."""
    fold = None if v.decodes_to is None else fold_factor(v.encoding, getattr(torch, v.decodes_to))
    first = Decoder(v.encoding, v.decodes_to, fold, v.rounds_weights)
    return [first] if fold is None or always_foldable(v.encoding) else [first, Decoder(v.encoding, v.operand)]


def load_foldable(p: KernelArgs, v: Variant):
    return cute.arch.make_warp_uniform(ptx.load("global", p.foldable, 4)[0]) != 0 if decoders(v)[1:] else None


@cute.jit
def with_decoder(v: Constexpr[Variant], foldable: Boolean | None, body: Constexpr[Callable]):
    """Call `body` with the decoder that suits the weight."""
    if const_expr(foldable is None):
        body(decoders(v)[0])
    else:
        if foldable:
            body(decoders(v)[0])
        else:
            body(decoders(v)[1])


def load_codes(v: Variant, address: Int32, lane: Int32):
    """This lane's words of the strip and chunk at a shared address."""
    in_runs = v.sparse and not v.act_quantized and not v.encoding.kind.element.is_integer
    return (codec(v.encoding).load_from_runs if in_runs else codec(v.encoding).load)(address, lane)


def load_metadata(encoding: Encoding, address: Int32, lane: Int32, index: int):
    """One of this lane's two words of sparse metadata for a 16-bit MMA, from the strip and chunk at an address."""
    first = address + (encoding.metadata_start + 4 * index)
    if encoding.kind.element.is_integer:
        return ptx.load("shared", first + 8 * lane, 4)[0]
    rows = [ptx.load("shared", first + 8 * (lane & -2) + 8 * row, 4)[0] for row in range(2)]
    return ptxas.pinned(ptx.permute(*rows, 0x5410 + 0x2222 * (lane & 1)))


def load_record(encoding: Encoding, address: Int32, lane: Int32, only: Container[str] | None = None):
    """This lane's words of each section, or of `only` some, of the scale record at a shared address."""
    record = {}
    for name, (start, dtype) in encoding.sections.items():
        nbytes = 2 * encoding.groups_per_tile * dtype.itemsize
        if only is None or name in only:
            record[name] = ptx.load("shared", address + start + nbytes * (lane >> 2), nbytes)
    if encoding.block_scaled and record:  # This interleaves the two rows, as in every other record.
        words = record["scales"]
        rows = zip(words[: len(words) // 2], words[len(words) // 2 :], strict=True)
        record["scales"] = [ptx.permute(*both, selector) for both in rows for selector in (0x5140, 0x7362)]
    return record


def byte_pair(words: Words, group: int):
    """The two rows' bytes, one in each half."""
    return ptx.permute(words[group // 2], 0, 0x4342 if group % 2 else 0x4140)


def group_floats(encoding: Encoding, record: dict, name: str, group: int):
    """The two rows' scales or offsets in fp32."""
    words, dtype = record[name], encoding.scale_dtype if name == "scales" else encoding.offset_dtype
    if dtype == "float32":
        return [ptx.as_float(x) for x in words[2 * group : 2 * group + 2]]
    if dtype != "uint8":
        return ptx.from_pair(dtype, words[group])
    if encoding.kind.scale == "e4m3":
        return [x * 2.0**120 for x in ptx.from_pair("bfloat16", byte_pair(words, group) << 4)]
    # Byte 0 stands for 2^-127, which is subnormal.
    pair = ptx.asm("max.bf16x2 $0, $1, $2;", byte_pair(words, group) << 7, 0x0040 * BOTH, returns=[Int32], pure=True)
    return ptx.from_pair("bfloat16", pair[0])


def tile_scales(encoding: Encoding, record: dict):
    """What the two rows' sums over one K tile of an 8-bit MMA are still to be multiplied by, if anything."""
    if encoding.kind.scale != "float" or encoding.kind.rounded_to is not None or encoding.scale_dtype is None:
        return None
    return group_floats(encoding, record, "scales", 0)


def fragment_unit(v: Variant):
    """The value that an 8-bit MMA sees for a weight of 1."""
    if v.encoding.codec.name != "nibble":
        return 1.0
    return nibble.FRAGMENT_UNIT if v.operand == "fp8" else 1.0 if v.encoding.zeros else nibble.SYMMETRIC_INT8_UNIT


def _gap(element: Element, dtype: str):
    return _BIAS[dtype] - element.bias


def _round_to_e4m3(dtype: str, pair: Int32):
    """Round to four significant bits, to nearest even. Smaller products than E4M3's normal ones are exact already."""
    dropped = MANTISSA_BITS[dtype] - E4M3.mantissa_bits
    rounded = pair + (ptx.shift_right(pair, dropped) & BOTH) + ((1 << (dropped - 1)) - 1) * BOTH
    kept = rounded & word((0xFFFF >> dropped << dropped & 0xFFFF) * BOTH)
    return ptx.clamp(dtype, kept, constant(dtype, E4M3.largest))


def scaled(dtype: str, pairs: Words, scales: Int32, offsets: Int32 | None = None):
    """Each register times its row's half of `scales`, plus that of any `offsets`."""
    if offsets is None:
        return [ptx.pair_mul(dtype, pair, ptx.splat(scales, i % 2)) for i, pair in enumerate(pairs)]
    return [ptx.pair_fma(dtype, x, ptx.splat(scales, i % 2), ptx.splat(offsets, i % 2)) for i, x in enumerate(pairs)]


def _prescaled(encoding: Encoding, record: dict, name: str, group: int, prescales: Floats):
    return [x * factor for x, factor in zip(group_floats(encoding, record, name, group), prescales, strict=True)]


def _plain(decoder: Decoder, words: Words, step: int, record: dict, group: int, prescales: Floats):
    encoding, dtype, element = decoder.encoding, decoder.dtype, decoder.encoding.kind.element
    if element.is_integer:
        zeros = byte_pair(record["zeros"], group) if encoding.zeros else None
        pairs = codec(encoding).integers(dtype, words, step, zeros)
    else:
        gap = constant(dtype, 2.0 ** _gap(element, dtype))
        pairs = [ptx.pair_mul(dtype, pair, gap) for pair in codec(encoding).minifloats(dtype, element, words, step)]
    if encoding.scale_dtype is None:
        return pairs

    def prescaled(name: str):
        return _prescaled(encoding, record, name, group, prescales)

    # A group of zeros may have a scale that its row's factor takes out of range, and 0 * inf is NaN.
    scales = ptx.to_pair(dtype, *prescaled("scales"), saturate=True)
    if encoding.offset_dtype is None:
        pairs = scaled(dtype, pairs, scales)
        return pairs if encoding.kind.rounded_to is None else [_round_to_e4m3(dtype, pair) for pair in pairs]
    if encoding.scale_dtype == encoding.offset_dtype == dtype:
        return scaled(dtype, pairs, scales, ptx.to_pair(dtype, *prescaled("offsets")))
    # The offset cancels much of the product, so neither may be rounded first.
    scales, offsets = [ptx.clamp("float32", x, _LARGEST_FP32) for x in prescaled("scales")], prescaled("offsets")
    return [
        ptx.to_pair(dtype, *(x * scales[i % 2] + offsets[i % 2] for x in ptx.from_pair(dtype, pair)))
        for i, pair in enumerate(pairs)
    ]


def _folded_scales(decoder: Decoder, record: dict, group: int, gaps: list[int], prescales: Floats = ()):
    """The two rows' scales, times the fold factor and two to the power of each row's gap."""
    encoding, dtype = decoder.encoding, decoder.dtype
    factors = [decoder.fold * 2.0**gap for gap in gaps]
    if encoding.kind.scale == "e8m0":
        return byte_pair(record["scales"], group) * 128 + (constant(dtype, *factors) - constant(dtype, 1.0))
    if encoding.kind.scale == "e4m3":
        pair, gap = byte_pair(record["scales"], group) << (MANTISSA_BITS[dtype] - 3), 2.0 ** _gap(E4M3, dtype)
        if decoder.by_row:  # It takes two multiplications, since fp16 cannot hold their product.
            own = ptx.to_pair(dtype, *(x * (1 / decoder.fold) for x in prescales))
            return ptx.pair_mul(dtype, ptx.pair_mul(dtype, pair, constant(dtype, gap * factors[0])), own)
        if dtype == "float16":
            return ptx.pair_mul(dtype, pair, constant(dtype, gap * factors[0]))
        return ptx.pair_mul(dtype, ptx.pair_mul(dtype, pair, constant(dtype, gap)), constant(dtype, *factors))
    if encoding.scale_dtype == dtype:
        pair = record["scales"][group]
    else:
        pair = ptx.to_pair(dtype, *group_floats(encoding, record, "scales", group))
    return ptx.pair_mul(dtype, pair, constant(dtype, *factors))


def _folded(decoder: Decoder, words: Words, step: int, record: dict, group: int, prescales: Floats):
    dtype, element, own = decoder.dtype, decoder.encoding.kind.element, codec(decoder.encoding)
    if not element.is_integer:
        scales = _folded_scales(decoder, record, group, [_gap(element, dtype)] * 2, prescales)
        return scaled(dtype, own.minifloats(dtype, element, words, step), scales)
    # Up to 255, the bits of a bf16 count multiples of 2^-133.
    pairs, shifts = own.subnormals(words, step), own.SUBNORMAL_SHIFTS
    gaps = [_BF16_SUBNORMAL_GAP - shift for shift in shifts]
    scales = _folded_scales(decoder, record, group, gaps)
    if decoder.encoding.zeros:
        zeros = byte_pair(record["zeros"], group)
        pairs = [ptx.pair_sub(dtype, pair, ptx.splat(zeros << shifts[i % 2], i % 2)) for i, pair in enumerate(pairs)]
        return scaled(dtype, pairs, scales)
    # The default zero point is a power of two, so its product with the scale is exact and one FMA does everything.
    origins = ptx.pair_mul(dtype, scales, constant(dtype, *(-element.zero_code * 2.0**-gap for gap in gaps)))
    return scaled(dtype, pairs, scales, origins)


def fragment(decoder: Decoder, words: Words, record: dict, step: int, prescales: Floats):
    """The four registers of a K tile's k-step for a 16-bit MMA, from the words of its chunk."""
    group = (32 if decoder.encoding.sparse else 16) * step // decoder.encoding.group
    if decoder.fold is not None:
        return _folded(decoder, words, step % 4, record, group, prescales)
    return _plain(decoder, words, step % 4, record, group, prescales)


def fp8_shift(v: Variant):
    """What takes a row's largest weight from the top of fp16's range into E4M3's. Folded weights are there already."""
    return 2.0**-7 if decoders(v)[0].fold is None else 1.0


def rounded_fragment(decoder: Decoder, words: Words, record: dict, step: int, prescales: Floats):
    """The four registers of a k-step for an FP8 MMA, from two of fp16. A row's columns go as `tensors.activations`."""
    encoding = decoder.encoding
    if encoding.codec.name == "nibble" and not encoding.zeros and encoding.offset_dtype is None:
        registers = []
        for half in (2 * step, 2 * step + 1):
            scales = _prescaled(encoding, record, "scales", 16 * half // encoding.group, prescales)
            registers += nibble.rounded_to_e4m3(words[half % 4], ptx.to_pair("float16", *scales, saturate=True))
        return registers
    halves = [fragment(decoder, words, record, 2 * step + i, prescales) for i in range(2)]
    return [ptx.permute(ptx.to_e4m3(half[row], half[row + 2]), 0, 0x3120) for half in halves for row in range(2)]
