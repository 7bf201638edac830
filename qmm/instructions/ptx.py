"""Single PTX instructions. Shared addresses are Int32, global ones Int64, and two 16-bit floats an Int32."""

import itertools
import struct
from collections.abc import Sequence

import torch
from cutlass import CUDA_VERSION, Boolean, Float32, Int32, Int64, Uint32, select_
from cutlass._mlir import ir
from cutlass._mlir.dialects import llvm
from cutlass.cutlass_dsl import CuTeDSL

Value = Int32 | Int64 | Float32 | Boolean | int | float
Words = Sequence[Int32]
Floats = Sequence[Float32]
When = Boolean | None  # An instruction's predicate, if it has one.

BOTH = 0x00010001  # Times a 16-bit pattern, this gives that pattern in both halves.
BYTES = 0x01010101
_CONSTRAINTS = {Int32: "r", Int64: "l", Float32: "f", Boolean: "b"}
_FIRST_SOUND_CACHE_HINT = (13, 4)
MANTISSA_BITS = {"bfloat16": 7, "float16": 10}
PAIR_TYPES = {"bfloat16": "bf16x2", "float16": "f16x2"}
MMA_TYPES = {"bfloat16": "bf16", "float16": "f16", "fp8": "e4m3", "int8": "s8", "e5m2_by_fp8": "e4m3"}


def capability():
    """The compute capability that is being compiled for."""
    arch = CuTeDSL._get_dsl().get_arch_enum()
    return 10 * arch.major + arch.minor


def word(value: Value):
    """An Int32, from one or from an unsigned Python bit pattern."""
    return Int32(value - (value >> 31 << 32) if isinstance(value, int) and value > 0 else value)


def float_bits(value: float):
    return int.from_bytes(struct.pack("<f", value), "little")


def constant(dtype: str, low: float, high: float | None = None):
    """A pair of 16-bit floats."""
    pair = torch.tensor([low, low if high is None else high], dtype=torch.float64).to(getattr(torch, dtype))
    return word(pair.view(torch.int32).item())


def _typed(x: Value):
    if isinstance(x, ir.Value):  # DSL 4.8 leaves some results like this.
        return next(kind for kind in _CONSTRAINTS if kind.mlir_type == x.type)(x)
    return word(x) if isinstance(x, int) else Float32(x) if isinstance(x, float) else x


def asm(text: str, *inputs: Value, returns: Sequence = (), updates: Floats = (), pure: bool = False, when: When = None):
    """Inline PTX, in which `$n` counts the results and then the inputs. Unless `pure`, instructions keep their order.

    `updates` takes the place of `returns` for values that are changed in their registers.
    """
    returns = returns or [type(x) for x in updates]
    inputs = [_typed(x) for x in inputs]
    if when is not None:
        if text.count(";") != 1 or text[0] in "{@." or (returns and not updates):
            raise ValueError(f"`when` needs one plain instruction, whose results are `updates`, got {text!r}")
        text = f"{{ .reg .pred on; setp.ne.b32 on, ${len(returns) + len(inputs)}, 0; @on {text} }}"
        inputs.append(Int32(Boolean(when)))
    # A result that is written before all inputs are read must not share a register with one.
    constraints = [f"=&{_CONSTRAINTS[kind]}" for kind in returns] + [_CONSTRAINTS[type(x)] for x in inputs]
    constraints += map(str, range(len(updates)))
    types = [kind.mlir_type for kind in returns]
    result = llvm.inline_asm(
        llvm.StructType.get_literal(types) if len(types) > 1 else types[0] if types else None,
        [x.ir_value() for x in (*inputs, *updates)],
        text,
        ",".join(constraints if pure else [*constraints, "~{memory}"]),
        has_side_effects=not pure,
        asm_dialect=llvm.AsmDialect.AD_ATT,
    )
    if len(types) > 1:
        return [kind(llvm.extractvalue(kind.mlir_type, result, [i])) for i, kind in enumerate(returns)]
    return [kind(result) for kind in returns]


def _compute(text: str, *inputs: Value, kind: type = Int32):
    return asm(text, *inputs, returns=[kind], pure=True)[0]


def vector(first: int, count: int):
    names = ", ".join(f"${first + i}" for i in range(count))
    return (f".v{count}", f"{{{names}}}") if count > 1 else ("", names)


def divide(x: Value, y: Value):
    """Quotient and remainder, where nothing is negative. Python's rounding down would cost several instructions."""
    quotient = Int32(Uint32(x) // Uint32(y))
    return quotient, x - quotient * y


def ceil_div(x: Value, y: Value):
    return divide(x + (y - 1), y)[0]


def shift_right(x: Value, bits: int):
    return _compute(f"shr.u32 $0, $1, {bits};", x) if bits else x


def permute(low: Value, high: Value, selector: Value):
    """Byte i is byte `selector >> 4i & 7` of high:low, or with 8 added, that byte's sign."""
    return _compute("prmt.b32 $0, $1, $2, $3;", low, high, selector)


def mask_xor(x: Value, mask: Value, flip: Value):
    return _compute("lop3.b32 $0, $1, $2, $3, 0x6A;", x, mask, flip)


def select_bits(mask: Value, ones: Value, zeros: Value):
    return _compute("lop3.b32 $0, $1, $2, $3, 0xCA;", mask, ones, zeros)


def as_float(x: Value):
    return _compute("mov.b32 $0, $1;", x, kind=Float32)


def as_word(x: Value):
    return _compute("mov.b32 $0, $1;", x)


def float_op(name: str, *inputs: Value):
    """An instruction from fp32 values to one, such as "max.NaN"."""
    return _compute(f"{name}.f32 {', '.join(f'${i}' for i in range(len(inputs) + 1))};", *inputs, kind=Float32)


def splat(pair: Value, half: int):
    """A pair with one half of `pair` in both; ptxas folds this into the instruction that uses it."""
    name = ("low", "high")[half]
    return _compute(f"{{ .reg .b16 low, high; mov.b32 {{low, high}}, $1; mov.b32 $0, {{{name}, {name}}}; }}", pair)


def pair_fma(dtype: str, x: Value, y: Value, z: Value):
    return _compute(f"fma.rn.{PAIR_TYPES[dtype]} $0, $1, $2, $3;", x, y, z)


def _has_only_fma(dtype: str):
    return dtype == "bfloat16" and capability() < 90


def pair_mul(dtype: str, x: Value, y: Value):
    if _has_only_fma(dtype):
        return pair_fma(dtype, x, y, 0x80008000)  # This adds -0.
    return _compute(f"mul.rn.{PAIR_TYPES[dtype]} $0, $1, $2;", x, y)


def pair_sub(dtype: str, x: Value, y: Value):
    if _has_only_fma(dtype):
        return pair_fma(dtype, y, 0xBF80BF80, x)  # This multiplies by -1.
    return _compute(f"sub.rn.{PAIR_TYPES[dtype]} $0, $1, $2;", x, y)


def pair_max(dtype: str, x: Value, y: Value):
    return _compute(f"max.NaN.{PAIR_TYPES[dtype]} $0, $1, $2;", x, y)


def add_and_clamp(x: Value, y: Value, top: int):
    """The sums of two pairs of 16-bit integers, kept between 0 and `top`. This is one instruction on Hopper."""
    return _compute("min.s16x2.relu $0, $1, $2;", _compute("add.s16x2 $0, $1, $2;", x, y), top * BOTH)


def clamp(dtype: str, x: Value, limit: Value):
    """Keep the magnitude of a pair, or of an fp32, at most `limit`, which is given as its bits."""
    name, kind = (PAIR_TYPES[dtype], Int32) if dtype in PAIR_TYPES else ("f32", Float32)
    if capability() >= 86:
        return _compute(f"min.xorsign.abs.{name} $0, $1, $2;", x, limit, kind=kind)
    sign = 0x80008000 if kind is Int32 else 0x80000000
    return _compute(f"min.{name} $0, $1, $2; max.{name} $0, $0, $3;", x, limit, word(limit) ^ word(sign), kind=kind)


def to_pair(dtype: str, low: Value, high: Value, saturate: bool = False):
    return _compute(f"cvt.rn{'.satfinite' * saturate}.{PAIR_TYPES[dtype]}.f32 $0, $2, $1;", low, high)


def from_pair(dtype: str, pair: Value):
    if dtype == "bfloat16":
        return [as_float(pair << 16), as_float(pair & word(0xFFFF0000))]
    text = "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
    return asm(text, pair, returns=[Float32] * 2, pure=True)


def to_e4m3(first: Value, second: Value):
    """Four E4M3 bytes from two fp16 pairs."""
    convert = "cvt.rn.satfinite.e4m3x2.f16x2"
    text = f"{{ .reg .b16 low, high; {convert} low, $1; {convert} high, $2; mov.b32 $0, {{low, high}}; }}"
    return _compute(text, first, second)


def to_fp8(element: str, x: Value):
    """A word whose two low bytes are both the code."""
    convert = f"cvt.rn.satfinite.{element}x2.f32"
    return _compute(f"{{ .reg .b16 codes; {convert} codes, $1, $1; mov.b32 $0, {{codes, codes}}; }}", x)


def running_sum(x: Int32, lane: Int32):
    """Over the lanes up to this one."""
    for distance in (1, 2, 4, 8, 16):
        lower = asm(f"shfl.sync.up.b32 $0, $1, {distance}, 0, -1;", x, returns=[Int32])[0]
        x += select_(lane >= distance, lower, Int32(0))
    return x


def warp_max(x: Value):
    return asm("redux.sync.max.s32 $0, $1, -1;", x, returns=[Int32])[0]


def warp_sum(x: Value):
    return asm("redux.sync.add.s32 $0, $1, -1;", x, returns=[Int32])[0]


def ballot(condition: Boolean):
    """A bit for each lane."""
    return asm("vote.sync.ballot.b32 $0, $1, -1;", Boolean(condition), returns=[Int32])[0]


def count_ones(x: Value):
    return _compute("popc.b32 $0, $1;", x)


def swizzled(place: Int32, panel_bytes: int):
    """TMA's swizzle of a panel whose rows are that long, which lets an MMA's operand be read eight rows at once."""
    return place ^ ((place >> 3) & (panel_bytes - 16))


def exit_if(condition: Boolean):
    asm("exit;", when=condition)


def load(space: str, address: Value, nbytes: int, kind: type = Int32):
    """A list of 32-bit values; two bytes come as the low half of one."""
    if nbytes == 2:
        return asm(f"ld.{space}.u16 $0, [$1];", address, returns=[kind])
    if nbytes > 16:
        return [x for start in range(0, nbytes, 16) for x in load(space, address + start, 16, kind)]
    suffix, registers = vector(0, nbytes // 4)
    return asm(f"ld.{space}{suffix}.b32 {registers}, [${nbytes // 4}];", address, returns=[kind] * (nbytes // 4))


def load_if(address: Value, nbytes: int, present: Boolean, otherwise: Value | None = None):
    """`load` from global memory, of one or two bytes or of up to four words."""
    suffix, registers = vector(0, count := max(1, nbytes // 4))
    text = f"ld.global{suffix}.u{8 * min(nbytes, 4)} {registers}, [${count}];"
    return asm(text, address, updates=[Int32(0) if otherwise is None else otherwise] * count, when=present)


def load_16_or_zeros(address: Value, present: Boolean):
    """For what is read once, and so should leave the caches first."""
    return asm("ld.global.cs.v4.b32 {$0, $1, $2, $3}, [$4];", address, updates=[Int32(0)] * 4, when=present)


def store(space: str, address: Value, values: Sequence[Value], when: When = None):
    suffix, registers = vector(1, len(values))
    asm(f"st.{space}{suffix}.b32 [$0], {registers};", address, *values, when=when)


def store_half(address: Value, pair: Value, when: When, space: str = "global"):
    asm(f"st.{space}.u16 [$0], $1;", address, pair, when=when)


def store_byte(address: Value, value: Value, when: When):
    asm("st.global.u8 [$0], $1;", address, value, when=when)


def load_matrices(address: Value):
    return asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];", address, returns=[Int32] * 4)


def warp_mma(form: str, acc: Floats, fragment: Words, tokens: Words, sparse: Sequence[Value] = (), scales: Words = ()):
    """One `mma.sync`, whose `form` is its shape and types.

    `sparse` is a sparse fragment's metadata and selector. A block-scaled MMA takes `scales`: a word for the weights
    and one for the tokens, each of which starts with the scales in use.
    """
    names = (f"${i}" for i in itertools.count())
    vectors = [f"{{{', '.join(next(names) for _ in values)}}}" for values in (acc, fragment, tokens, acc)]
    vectors += [f"{next(names)}, {selector}" for selector in sparse[1:]]
    vectors += [f"{{{next(names)}}}, {{0, 0}}" for _ in scales]
    text = f"mma{'.sp::ordered_metadata' * bool(sparse)}.sync.aligned.{form} {', '.join(vectors)};"
    return asm(text, *fragment, *tokens, *acc, *sparse[:1], *scales, returns=[Int32 if "s32" in form else Float32] * 4)


def mma(dtype: str, acc: Floats, fragment: Words, tokens: Words, *sparse: Value):
    kind = MMA_TYPES[dtype]
    return warp_mma(f"m16n8k{8 * len(tokens)}.row.col.f32.{kind}.{kind}.f32", acc, fragment, tokens, sparse)


def cache_policy(read_once: Boolean):
    """Weights that only one CTA reads should not push activations out of L2."""
    text = (
        "{ .reg .pred once; .reg .b64 first, normal; setp.ne.b32 once, $1, 0;"
        " createpolicy.fractional.L2::evict_first.b64 first, 1.0;"
        " createpolicy.fractional.L2::evict_normal.b64 normal, 1.0; selp.b64 $0, first, normal, once; }"
    )
    return _compute(text, Int32(read_once), kind=Int64)


def copy_16(target: Value, source: Value, policy: Int64, when: When = None):
    """An older ptxas gives the hinted copy a descriptor that nothing has written, so it gets no hint."""
    if (CUDA_VERSION.major, CUDA_VERSION.minor) < _FIRST_SOUND_CACHE_HINT:
        asm("cp.async.cg.shared.global [$0], [$1], 16;", target, source, when=when)
    else:
        asm("cp.async.cg.shared.global.L2::cache_hint [$0], [$1], 16, $2;", target, source, policy, when=when)


def copy_16_or_zeros(target: Value, source: Value, present: Boolean, when: When):
    asm("cp.async.cg.shared.global [$0], [$1], 16, $2;", target, source, ~Boolean(present), when=when)


def copy_4(target: Value, source: Value, when: When = None):
    asm("cp.async.ca.shared.global [$0], [$1], 4;", target, source, when=when)


def copy_bulk(target: Value, source: Value, nbytes: Value, barrier: Value, policy: Int64):
    text = "cp.async.bulk.shared::cta.global.mbarrier::complete_tx::bytes.L2::cache_hint [$0], [$1], $2, [$3], $4;"
    asm(text, target, source, nbytes, barrier, policy)


def prefetch_bulk(source: Value, nbytes: Value, when: When = None):
    asm("cp.async.bulk.prefetch.L2.global [$0], $1;", source, nbytes, when=when)


def prefetch_line(source: Value, cache: str = "L2", when: When = None):
    asm(f"prefetch.global.{cache} [$0];", source, when=when)


def has_pdl():
    """Whether the card has programmatic dependent launch (PDL), which starts a kernel while the last one ends."""
    return capability() >= 90


def pdl_wait(when: When = None):
    """Wait until the previous kernel has finished. Before this, a kernel may only set up and prefetch."""
    if has_pdl():
        asm("griddepcontrol.wait;", when=when)


def pdl_launch_dependents():
    if has_pdl():
        asm("griddepcontrol.launch_dependents;")


def in_cta(address: Value, rank: Value):
    """The same shared address in another CTA of the cluster (DSMEM)."""
    return _compute("mapa.shared::cluster.u32 $0, $1, $2;", address, rank)


def send(target: Value, values: Sequence[Value], barrier: Value, when: When):
    """Store four values in a CTA of the cluster, and count their bytes on its barrier."""
    text = "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 [$0], {$1, $2, $3, $4}, [$5];"
    asm(text, target, *values, barrier, when=when)
