"""Packed words to MMA fragments, in registers. `layouts.fragments` and `layouts.groups` say where the bits are.

Codes are first moved into place in a 16-bit float. For a minifloat, and for an integer taken as a subnormal, that is
the right value times a fixed power of two, the gap. The plain decoder removes the gap and then scales; the folded one
(see `layouts.rows`) removes it from the scale, once a group. Both round each weight once.
"""

from dataclasses import dataclass

import torch

from qmm.backends.cute.kernels import ptx
from qmm.backends.cute.kernels.ptx import word
from qmm.elements import E2M1, E4M3, Element
from qmm.layouts.groups import Encoding
from qmm.layouts.rows import fold_factor

BOTH = 0x00010001  # times a 16-bit pattern, that pattern in both halves
BYTES = 0x01010101
_MANTISSA_BITS = {"bfloat16": 7, "float16": 10}
_BIAS = {"bfloat16": 127, "float16": 15}
_BF16_SUBNORMAL_GAP = 133
_LARGEST_FP32 = 0x7F7FFFFF


@dataclass(frozen=True)
class Decoder:
    encoding: Encoding
    dtype: str
    folded: bool = False

    @property
    def element(self) -> Element:
        return self.encoding.kind.element

    @property
    def fold(self) -> float | None:
        return fold_factor(self.encoding, getattr(torch, self.dtype))


def constant(dtype, low, high=None):
    pair = torch.tensor([low, low if high is None else high], dtype=torch.float64).to(getattr(torch, dtype))
    return word(pair.view(torch.int32).item())


def load_bytes(address, lane, half):
    """The four words of half a chunk of 8-bit codes."""
    return ptx.load_matrices(address + (16 * (lane & 7) + 64 * (lane & 8) + 8 * (lane & 16)) + 256 * half)


def load_codes(encoding, address, lane):
    """This lane's words of the strip and chunk at a shared address.

    Six-bit codes, and four-bit ones that were packed for a block-scaled MMA, come back a byte each, at its top.
    """
    bits = encoding.kind.element.bits
    if bits == 4 and encoding.block_scaled:
        owners = [ptx.load("shared", address + 16 * ((lane & -4) + (lane >> 1 & 1)) + 32 * i, 16) for i in range(2)]
        return [owners[step & 1][(step & 2) + row] << (4 - 4 * (lane & 1)) for step in range(4) for row in range(2)]
    if bits == 4:
        return ptx.load("shared", address + 16 * lane, 16)
    if bits == 8:
        return load_bytes(address, lane, 0) + load_bytes(address, lane, 1)
    words = []
    for kept in zip(*(ptx.load("shared", address + 256 * plane + 8 * lane, 8) for plane in range(3)), strict=True):
        upper = ptx.select_bits(0xC0 * BYTES, kept[2] << 6, kept[1] << 4)
        words += [*kept, ptx.select_bits(0xF0 * BYTES, upper, kept[0] << 2)]
    return words


def load_for_pairs(encoding, address, lane):
    """As `load_codes`, for a 16-bit MMA. Sparse floats lie in runs of four, so a lane takes halves of two others'."""
    if not encoding.sparse or encoding.kind.element.is_integer:
        return load_codes(encoding, address, lane)
    first, selector = address + 4 * (lane & -4) + 2 * (lane & 2), 0x5140 + 0x2222 * (lane & 1)
    places = [first + (128 * step + 512 * row) for step in range(4) for row in range(2)]
    return [ptx.permute(*(ptx.load("shared", place + i, 4)[0] for i in (0, 8)), selector) for place in places]


def load_metadata(encoding, address, lane, index):
    """One of this lane's two words for a 16-bit MMA, from the strip and chunk at a shared address."""
    first = address + (encoding.metadata_start + 4 * index)
    if encoding.kind.element.is_integer:
        return ptx.load("shared", first + 8 * lane, 4)[0]
    rows = [ptx.load("shared", first + 8 * (lane & -2) + 8 * row, 4)[0] for row in range(2)]
    return ptx.pinned(ptx.permute(*rows, 0x5410 + 0x2222 * (lane & 1)))


def load_record(encoding, address, lane):
    """This lane's words of each section of the record at a shared address."""
    record = {}
    for name, (start, dtype) in encoding.sections.items():
        nbytes = 2 * encoding.groups_per_tile * dtype.itemsize
        record[name] = ptx.load("shared", address + start + nbytes * (lane >> 2), nbytes)
    if encoding.block_scaled and record:  # interleave the two rows, as in every other record
        words = record["scales"]
        rows = zip(words[: len(words) // 2], words[len(words) // 2 :], strict=True)
        record["scales"] = [ptx.permute(*both, selector) for both in rows for selector in (0x5140, 0x7362)]
    return record


def _byte_pair(words, group):
    """The two rows' bytes, one in each half."""
    return ptx.permute(words[group // 2], 0, 0x4342 if group % 2 else 0x4140)


def group_floats(encoding, record, name, group):
    """The two rows' scales or offsets in fp32."""
    words, dtype = record[name], encoding.scale_dtype if name == "scales" else encoding.offset_dtype
    if dtype == "float32":
        return [ptx.as_float(x) for x in words[2 * group : 2 * group + 2]]
    if dtype != "uint8":
        return ptx.from_pair(dtype, words[group])
    if encoding.kind.scale == "e4m3":
        return [x * 2.0**120 for x in ptx.from_pair("bfloat16", _byte_pair(words, group) << 4)]
    # Byte 0 stands for 2^-127, which is subnormal.
    pair = ptx.asm(
        "max.bf16x2 $0, $1, $2;", _byte_pair(words, group) << 7, 0x0040 * BOTH, returns=[ptx.Int32], pure=True
    )
    return ptx.from_pair("bfloat16", pair[0])


def _gap(element, dtype):
    return _BIAS[dtype] - element.bias


def _place_e2m1(x, dtype):
    leftover = ((ptx.shift_right(x, 10) & 0x001B * BOTH) * 0x1084) & word(0x81C0 * BOTH)
    if dtype == "bfloat16":
        return [x & word(0x81C0 * BOTH), (x << 3) & word(0x81C0 * BOTH), (x << 6) & word(0x81C0 * BOTH), leftover]
    # Times 9 is two copies, three bits apart: one has the sign in place, the other the magnitude.
    spread = [(x & word((0x81C0 >> shift) * BOTH)) * (9 << shift) for shift in (0, 3, 6)] + [leftover * 9]
    return [pair & word(0x8E00 * BOTH) for pair in spread]


def _place_float(decoder, words, step):
    dtype, element = decoder.dtype, decoder.element
    if element == E2M1 and not decoder.encoding.block_scaled:
        return _place_e2m1(words[step], dtype)
    mantissa = _MANTISSA_BITS[dtype]
    magnitude = (element.high_bit - 1) << (mantissa - element.mantissa_bits)
    pairs = [ptx.permute(words[2 * step + i % 2], 0, 0xB391 if i // 2 else 0xA280) for i in range(4)]  # sign-extended
    return [(pair << (mantissa + element.exponent_bits - 7)) & word((0x8000 | magnitude) * BOTH) for pair in pairs]


def _integers(decoder, words, step, zeros):
    """Exact code minus zero point: a code in the mantissa of a magic number, less that number and the zero point."""
    dtype, element = decoder.dtype, decoder.element
    magic = 0x4300 if dtype == "bfloat16" else 0x6400
    zeros = element.zero_code * BOTH if zeros is None else zeros
    if element.bits == 8:
        sources = [ptx.shift_right(words[2 * step + i % 2], 8 * (i // 2)) for i in range(4)]
        if dtype == "bfloat16":
            return _bf16_from_int8(sources, zeros if decoder.encoding.zeros else None)
        pairs, bases = [ptx.mask_xor(x, 0xFF * BOTH, (magic | 0x80) * BOTH) for x in sources], zeros + magic * BOTH
    else:
        x = words[step]
        if decoder.encoding.kind.rounded_to is not None:
            x = ptx.permute(x, 0, 0x3120)
            sources = [ptx.shift_right(x, shift) for shift in (0, 8, 4, 12)]
        elif dtype == "float16":  # has room for the second row's nibble where it is, under a magic number of 64
            halves = [x, ptx.shift_right(x, 8)]
            pairs = [
                ptx.mask_xor(halves[i // 2], (0x0F, 0xF0)[i % 2] * BOTH, (magic, 0x5400)[i % 2] * BOTH)
                for i in range(4)
            ]
            bases = word((zeros & 0xFFFF) + ((zeros >> 16) << 20)) + (0x5400 << 16 | magic)
            return [ptx.pair_sub(dtype, pair, ptx.splat(bases, i % 2)) for i, pair in enumerate(pairs)]
        else:
            sources = [ptx.shift_right(x, 4 * i) for i in range(4)]
        pairs, bases = [ptx.mask_xor(x, 0x0F * BOTH, magic * BOTH) for x in sources], zeros + magic * BOTH
    return [ptx.pair_sub(dtype, pair, ptx.splat(bases, i % 2)) for i, pair in enumerate(pairs)]


def _bf16_from_int8(sources, zeros):
    """bf16 has 7 mantissa bits, so the sign bit goes into what is subtracted: 128 or 256."""
    low, sign = ([ptx.mask_xor(x, mask * BOTH, 0x4300 * BOTH) for x in sources] for mask in (0x7F, 0x80))
    pairs = [ptx.pair_sub("bfloat16", *both) for both in zip(low, sign, strict=True)]
    if zeros is None:
        return pairs
    signed_zeros = _bf16_from_int8([zeros ^ 0x80 * BOTH], None)[0]
    return [ptx.pair_sub("bfloat16", pair, ptx.splat(signed_zeros, i % 2)) for i, pair in enumerate(pairs)]


def _round_to_e4m3(dtype, pair):
    """Nearest-even to four significant bits. Smaller products than E4M3's normal ones are exact already."""
    dropped = _MANTISSA_BITS[dtype] - E4M3.mantissa_bits
    rounded = pair + (ptx.shift_right(pair, dropped) & BOTH) + ((1 << (dropped - 1)) - 1) * BOTH
    return ptx.clamp(
        dtype, rounded & word((0xFFFF >> dropped << dropped & 0xFFFF) * BOTH), constant(dtype, E4M3.largest)
    )


def _plain(decoder, words, step, record, group, pre):
    encoding, dtype, element = decoder.encoding, decoder.dtype, decoder.element
    if element.is_integer:
        pairs = _integers(decoder, words, step, _byte_pair(record["zeros"], group) if encoding.zeros else None)
    else:
        gap = constant(dtype, 2.0 ** _gap(element, dtype))
        pairs = [ptx.pair_mul(dtype, pair, gap) for pair in _place_float(decoder, words, step)]
    if encoding.scale_dtype is None:
        return pairs

    def normalized(name):
        return [x * factor for x, factor in zip(group_floats(encoding, record, name, group), pre, strict=True)]

    # A group of zeros may have a scale that its row's factor takes out of range, and 0 * inf is NaN.
    scales = ptx.to_pair(dtype, *normalized("scales"), saturate=True)
    if encoding.offset_dtype is None:
        pairs = [ptx.pair_mul(dtype, pair, ptx.splat(scales, i % 2)) for i, pair in enumerate(pairs)]
        return pairs if encoding.kind.rounded_to is None else [_round_to_e4m3(dtype, pair) for pair in pairs]
    if encoding.scale_dtype == encoding.offset_dtype == dtype:
        offsets = ptx.to_pair(dtype, *normalized("offsets"))
        return [
            ptx.pair_fma(dtype, pair, ptx.splat(scales, i % 2), ptx.splat(offsets, i % 2))
            for i, pair in enumerate(pairs)
        ]
    # The offset cancels much of the product, so neither may be rounded first.
    scales, offsets = [ptx.clamp("float32", x, _LARGEST_FP32) for x in normalized("scales")], normalized("offsets")
    return [
        ptx.to_pair(dtype, *(x * scales[i % 2] + offsets[i % 2] for x in ptx.from_pair(dtype, pair)))
        for i, pair in enumerate(pairs)
    ]


def _folded_scales(decoder, record, group, gaps):
    """The two rows' scales, times the fold factor and two to the power of each row's gap."""
    encoding, dtype = decoder.encoding, decoder.dtype
    factors = [decoder.fold * 2.0**gap for gap in gaps]
    if encoding.kind.scale == "e8m0":
        return _byte_pair(record["scales"], group) * 128 + (constant(dtype, *factors) - constant(dtype, 1.0))
    if encoding.kind.scale == "e4m3":
        pair, gap = _byte_pair(record["scales"], group) << (_MANTISSA_BITS[dtype] - 3), 2.0 ** _gap(E4M3, dtype)
        if dtype == "float16":
            return ptx.pair_mul(dtype, pair, constant(dtype, gap * factors[0]))
        return ptx.pair_mul(dtype, ptx.pair_mul(dtype, pair, constant(dtype, gap)), constant(dtype, *factors))
    if encoding.scale_dtype == dtype:
        pair = record["scales"][group]
    else:
        pair = ptx.to_pair(dtype, *group_floats(encoding, record, "scales", group))
    return ptx.pair_mul(dtype, pair, constant(dtype, *factors))


def _folded(decoder, words, step, record, group):
    dtype, element = decoder.dtype, decoder.element
    if not element.is_integer:
        scales = _folded_scales(decoder, record, group, [_gap(element, dtype)] * 2)
        pairs = _place_float(decoder, words, step)
        return [ptx.pair_mul(dtype, pair, ptx.splat(scales, i % 2)) for i, pair in enumerate(pairs)]
    # Up to 255, the bits of a bf16 count multiples of 2^-133. So the second row's nibble can stay where it is.
    if element.bits == 4:
        halves, shifts = [words[step], ptx.shift_right(words[step], 8)], (0, 4)
        pairs = [halves[i // 2] & (0x0F << shifts[i % 2]) * BOTH for i in range(4)]
    else:
        sources, shifts = [ptx.shift_right(words[2 * step + i % 2], 8 * (i // 2)) for i in range(4)], (0, 0)
        pairs = [ptx.mask_xor(x, 0xFF * BOTH, 0x80 * BOTH) for x in sources]
    gaps = [_BF16_SUBNORMAL_GAP - shift for shift in shifts]
    scales = _folded_scales(decoder, record, group, gaps)
    if decoder.encoding.zeros:
        zeros = _byte_pair(record["zeros"], group)
        pairs = [ptx.pair_sub(dtype, pair, ptx.splat(zeros << shifts[i % 2], i % 2)) for i, pair in enumerate(pairs)]
        return [ptx.pair_mul(dtype, pair, ptx.splat(scales, i % 2)) for i, pair in enumerate(pairs)]
    # The default zero point is a power of two, so its product with the scale is exact and one FMA does everything.
    origins = ptx.pair_mul(dtype, scales, constant(dtype, *(-element.zero_code * 2.0**-gap for gap in gaps)))
    return [
        ptx.pair_fma(dtype, pair, ptx.splat(scales, i % 2), ptx.splat(origins, i % 2)) for i, pair in enumerate(pairs)
    ]


def fragment(decoder, words, record, step, pre):
    """The four registers of a tile's k-step, from the words of its chunk and the two rows' `pre` factors."""
    group = (32 if decoder.encoding.sparse else 16) * step // decoder.encoding.group
    if decoder.folded:
        return _folded(decoder, words, step % 4, record, group)
    return _plain(decoder, words, step % 4, record, group, pre)
