"""A stand-in for `ptx.asm`, which interprets its text as the PTX ISA describes it. Registers hold bits."""

import functools
import re

import numpy as np

from tests.simulator import tensor_cores
from tests.simulator.machine import LANE, RANK_SHIFT, Lanes, Stopped, local

_STATEMENT = re.compile(r"[\s{}]*(?:(\w+):\s)?\s*([^\s{}]*)(.*)", re.DOTALL)
_HINTS = (
    ".reg",
    "",
    "prefetch",
    "createpolicy",
    "fence",
    "wgmma.fence",
    "wgmma.commit_group",
    "cp.async.bulk.prefetch",
    "@!done",  # This retries a `try_wait`, which here waits for as long as it takes.
)
_UNSET = np.full(32, 2**32 - 1, np.uint32)  # A register that nothing has written is NaN.
_LARGEST = {"bf16": float.fromhex("0x1.fep127"), "f16": 65504.0}
_FP8 = {"e4m3x2": (3, -6, 0x7E), "e5m2x2": (2, -14, 0x7B)}  # Mantissa bits, least exponent and largest finite code.
_ARITHMETIC = {"fma": lambda x, y, z: x * y + z, "mul": np.multiply, "sub": np.subtract, "min": np.fmin, "max": np.fmax}
_ARITHMETIC |= {"abs": np.abs, "ex2": np.exp2, "rcp": np.reciprocal, "add": np.add, "div": np.divide}


@functools.lru_cache(maxsize=4096, typed=True)
def _constant(value):
    return np.full(32, np.float32(value).view(np.uint32) if isinstance(value, float) else value % 2**32, np.uint32)


def _bits(value):
    if isinstance(value, np.ndarray) and value.dtype == bool:
        return np.asarray(value, np.uint32)
    if isinstance(value, np.ndarray):
        return value.view(np.uint32 if value.itemsize == 4 else np.uint64, np.ndarray)
    return _constant(value)


def _widen(kind, bits):
    if kind == "f16":
        return bits.astype(np.uint16).view(np.float16).astype(np.float64)
    return (bits << 16 if kind == "bf16" else bits).view(np.float32).astype(np.float64)


def _rounded(values, mantissa_bits, least_exponent):
    step = np.ldexp(1.0, np.maximum(np.frexp(values)[1] - 1, least_exponent) - mantissa_bits)
    return np.round(values / step) * step


def _narrow(kind, values):
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16).astype(np.uint32)
    if kind == "bf16":
        return _rounded(values, 7, -126).astype(np.float32).view(np.uint32) >> 16
    return values.astype(np.float32).view(np.uint32)


def _arithmetic(name, *inputs):
    if "s16x2" in name:
        halves = _ARITHMETIC[name[0]](*(x.view(np.int16) for x in inputs))
        return (halves.clip(0) if "relu" in name else halves).view(np.uint32)
    kind, function = name[-1].removesuffix("x2"), _ARITHMETIC[name[0]]
    if "xorsign" in name:
        function = lambda x, y: np.copysign(np.fmin(abs(x), abs(y)), np.copysign(1, x) * y)  # noqa: E731
    if "NaN" in name:
        function = {"min": np.minimum, "max": np.maximum}[name[0]]
    if kind == "f32":
        result = _narrow(kind, function(*(_widen(kind, x) for x in inputs)))
        return np.where(result & 0x7F800000, result, result & 0x80000000) if "ftz" in name else result
    low, high = (_narrow(kind, function(*(_widen(kind, x >> shift) for x in inputs))) for shift in (0, 16))
    return low | high << 16


def _convert(name, *inputs):
    if name[-2] in _FP8:
        *precision, top = _FP8[name[-2]]
        finite = tensor_cores.values(name[-2][:4])[: top + 1]
        pair = [_widen("f16", inputs[0] >> shift) for shift in (0, 16)]
        pair = [_widen("f32", x) for x in inputs[::-1]] if name[-1] == "f32" else pair
        halves = [np.clip(_rounded(x, *precision), -finite[-1], finite[-1]) for x in pair]
        low, high = (np.searchsorted(finite, abs(x)) + 128 * np.signbit(x) for x in halves)
        return (low | high << 8).astype(np.uint32)
    if name[-2] == "f32":
        return _narrow("f32", _widen(name[-1], inputs[0]))
    kind = name[-2].removesuffix("x2")
    limit = _LARGEST[kind] if "satfinite" in name else np.inf
    high, low = (_narrow(kind, np.clip(_widen("f32", x), -limit, limit)) for x in inputs)
    return low | high << 16


def _permute(name, low, high, selector):
    both, nibbles = np.stack((low, high), 1).view(np.uint8), selector[:, None] >> 4 * np.arange(4) & 15
    chosen = both[LANE[:, None], nibbles & 7]
    return np.where(nibbles & 8, 0xFF * (chosen >> 7), chosen).view(np.uint32)[:, 0]


def _logic(name, *inputs):
    *inputs, table = inputs
    terms = ([x if row >> 2 - i & 1 else ~x for i, x in enumerate(inputs)] for row in range(8) if table[0] >> row & 1)
    return functools.reduce(np.bitwise_or, (x & y & z for x, y, z in terms))


def _move(name, source):
    if isinstance(source, list):
        low, high = (x.astype(np.uint64 if name[-1] == "b64" else np.uint32) for x in source)
        return low | high << 32 if name[-1] == "b64" else low & 0xFFFF | high << 16
    return source


def _size(name):
    count = next((int(part[1]) for part in name if re.fullmatch(r"v\d", part)), 1)
    return {"u8": 1, "u16": 2}.get(name[-1], 4 * count)


def _load(name, address, on=LANE >= 0):
    loaded = np.zeros((32, max(4, _size(name))), np.uint8)
    loaded[on, : _size(name)] = local.warp.read("settled" if "relaxed" in name else name[1], address[on], _size(name))
    return list(loaded.view(np.uint32).T)


def _load_matrices(name, address):
    return list(local.warp.read("shared", address, 16).view(np.uint32).reshape(4, 32))


def _store(name, on, address, values, barrier=None):
    data = np.stack(values if isinstance(values, list) else [values], 1).view(np.uint8)[on, : _size(name)]
    local.warp.write("global" if "global" in name else "shared", address[on], data)
    if barrier is not None:
        local.warp.mbarrier(barrier[0]).update(nbytes=-data.size)


def _copy(name, on, target, source=None, size=None, *rest):
    """A bulk copy lands at once. Any other lands when it is waited for, so that a missing wait shows."""
    warp = local.warp
    if "mbarrier" in name:
        for copy in warp.copies[-1]:
            copy()
        warp.copies[-1].clear()
        return warp.mbarrier(target[0]).update(int(on.sum()))
    data = np.zeros((on.sum(), size[0]), np.uint8)
    present = rest[0][on] == 0 if name[-1] == "global" and rest else np.ones(len(data), bool)
    if present.any():
        data[present] = warp.read("global", source[on][present], int(size[0]))
    if "bulk" not in name:
        return warp.copies[-1].append(functools.partial(warp.write, "shared", target[on], data))
    warp.write("shared", target[on], data)
    warp.mbarrier(rest[0][0]).update(nbytes=-data.size)


def _arrive(name, on, _, address, count=(1,)):
    local.warp.mbarrier(address[0]).update(int(on.sum() * count[0]))


def _exit(name, on):
    assert on.all(), "the simulator cannot stop part of a warp"
    raise Stopped


def _grid_dependency(name, on):
    local.warp.has_waited |= name[1] == "wait"


_RESULTS = {
    **dict.fromkeys(_ARITHMETIC, _arithmetic),
    "cvt": _convert,
    "prmt": _permute,
    "lop3": _logic,
    "mov": _move,
    "ld": _load,
    "ldmatrix": _load_matrices,
    "shr": lambda name, x, bits: x >> bits,
    "setp": lambda name, x, y: x != y,
    "selp": lambda name, x, y, choice: np.where(choice, x, y),
    "shfl": lambda name, x, distance, clamp, mask: x[np.where(distance <= LANE, LANE - distance, LANE)],
    "redux": lambda name, x, mask: _constant(int({"max": np.max, "add": np.sum}[name[2]](x.view(np.int32)))),
    "vote": lambda name, x, mask: _constant(int((x.astype(np.int64) << LANE).sum())),
    "popc": lambda name, x: np.bitwise_count(x).astype(np.uint32),
    "mapa": lambda name, address, rank: address + (rank + 1 << RANK_SHIFT),
    "mbarrier.test_wait": lambda name, address, phase: local.warp.mbarrier(address[0]).phase != phase,
    "mma": tensor_cores.warp_mma,
}
_EFFECTS = {
    "st": _store,
    "cp": _copy,
    "exit": _exit,
    "griddepcontrol": _grid_dependency,
    "mbarrier.arrive": _arrive,
    "mbarrier.try_wait": lambda name, on, _, address, phase: local.warp.wait_for_phase(address[0], phase[0]),
    "bar": lambda name, on, index, threads: local.warp.arrive(int(index[0]), int(threads[0]), name[1] == "sync"),
}


def _operand(text):
    if text[0] == "{":
        return [_operand(x.strip()) for x in text[1:-1].split(",")]
    return _bits(int(text, 0)) if text.lstrip("-")[0].isdigit() else text.strip("[]")


@functools.cache
def _parse(text):
    """Statements as (opcode, its parts, operands), and the statement or the table that each label names."""
    statements, labels = [], {}
    for label, opcode, rest in (_STATEMENT.fullmatch(x).groups() for x in text.split(";")):
        name = opcode.split(".")
        prefixes = [".".join(name[:count]) for count in range(1, 5)]
        if opcode == ".branchtargets":
            labels[label] = re.findall(r"\w+", rest)
            continue
        labels[label] = len(statements)
        if opcode == ".reg" or not any(prefix in _HINTS for prefix in prefixes):
            key = prefixes[1] if name[0] == "mbarrier" else name[0]
            statements += [(key, name, [_operand(x) for x in re.findall(r"\{.*?\}|[^\s,{}]+", rest)])] * bool(name[0])
    return statements, labels


def asm(text, *inputs, returns=(), updates=(), pure=False, when=None):
    warp, count = local.warp, len(returns or updates)
    registers, on = warp.registers, warp.active if when is None else warp.active & np.asarray(when)
    registers.update((f"${i}", _bits(x)) for i, x in (*enumerate(updates), *enumerate(inputs, count)))

    def value(x):
        if isinstance(x, list):
            return [value(part) for part in x]
        return registers.get(x, _UNSET) if isinstance(x, str) else x

    (statements, labels), at = _parse(text), 0
    while at < len(statements) and on.any():
        (key, name, operands), at = statements[at], at + 1
        if key in ("bra", "brx"):
            at = labels[operands[0] if key == "bra" else labels[operands[1]][value(operands[0])[0]]]
        elif key in _EFFECTS:
            _EFFECTS[key](name, on, *map(value, operands))
        elif key == "ld" and when is not None:  # The other lanes keep what they had.
            targets = operands[0] if isinstance(operands[0], list) else operands[:1]
            loaded = zip(targets, _load(name, value(operands[1]), on), strict=True)
            registers.update({target: np.where(on, x, value(target)) for target, x in loaded})
        else:
            target, values = operands[0], list(map(value, operands))
            result = tensor_cores.warpgroup_mma(name, *values) if key == "wgmma" else _RESULTS[key](name, *values[1:])
            if key == "mov" and isinstance(target, list):
                result = [result & 0xFFFF, result >> 16]
            targets = target if isinstance(target, list) else [target]
            registers.update(zip(targets, result if isinstance(result, list) else [result], strict=True))
    # `wgmma` asks for the types of its accumulators, which here are all `Lanes`.
    dtypes = [x.dtype for x in updates] or [np.float32 if kind is Lanes else kind.dtype for kind in returns]
    results = [registers[f"${i}"] for i in range(count)]
    return [
        x.astype(f"u{np.dtype(dtype).itemsize}").view(dtype).view(Lanes)
        for x, dtype in zip(results, dtypes, strict=True)
    ]
