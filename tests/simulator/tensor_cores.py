"""`mma.sync` and `wgmma` in their layouts of the PTX ISA. Sums are exact until they are rounded to fp32."""

import functools
import re

import numpy as np

from tests.simulator.machine import local

_MINIFLOATS = {"e2m1": (2, 1), "e2m3": (2, 3), "e3m2": (3, 2), "e4m3": (4, 3), "e5m2": (5, 2)}


@functools.cache
def values(kind):
    """The value of each code of a type of at most 8 bits."""
    if kind in ("s8", "ue8m0"):
        return np.arange(256).astype(np.int8).astype(float) if kind == "s8" else 2.0 ** (np.arange(256) - 127)
    exponent_bits, mantissa_bits = _MINIFLOATS[kind.removeprefix("u")]
    exponent, mantissa = np.divmod(np.arange(1 << exponent_bits + mantissa_bits), 1 << mantissa_bits)
    bias = 2 ** (exponent_bits - 1) - 1
    sizes = (mantissa / 2**mantissa_bits + (exponent > 0)) * 2.0 ** (np.maximum(exponent, 1) - bias)
    return np.concatenate((sizes, -sizes))


def _decode(rows, kind, name):
    """Rows of bytes as rows of values."""
    rows = np.ascontiguousarray(rows)
    if kind == "bf16":
        return (rows.view(np.uint16).astype(np.uint32) << 16).view(np.float32).astype(float)
    if kind == "f16":
        return rows.view(np.float16).astype(float)
    if kind == "e2m1" and "kind::mxf8f6f4" not in name:
        return values(kind)[np.stack((rows & 15, rows >> 4), -1).reshape(len(rows), -1)]
    return values(kind)[(rows >> 2 if kind == "e2m1" else rows) & len(values(kind)) - 1]


def _bytes(registers):
    """[register, g, t, byte], where a lane is `4g + t`."""
    return np.stack(registers).view(np.uint8).reshape(-1, 8, 4, 4)


def _fragment(registers):
    return _bytes(registers).reshape(2, 2, 8, 16).transpose(1, 2, 0, 3).reshape(16, 32)


def _expand(rows, kind, metadata, selector):
    """A sparse fragment's bytes at twice the width. A nibble of metadata places two units of every four."""
    words, unit = _bytes([metadata])[0], 2 if kind in ("bf16", "f16") else 1
    if unit == 2:  # Two lanes of each four give half a word to each row.
        words = words[:, 2 * selector : 2 * selector + 2].reshape(8, 2, 2, 2).transpose(2, 0, 1, 3)
    else:  # Each lane gives a word to one row.
        words = words.reshape(8, 2, 2, 4).transpose(2, 0, 1, 3)
    places = (words.reshape(16, -1, 1) >> np.arange(0, 8, 2) & 3).reshape(16, -1, 2, 1)
    dense = np.zeros((16, places.shape[1], 4, unit), np.uint8)
    np.put_along_axis(dense, places, rows.reshape(16, -1, 2, unit), 2)
    return dense.reshape(16, 64)


def _accumulate(acc, product, kind):
    by_register = product.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)
    dtype = np.int32 if kind == "s8" else np.float32
    total = by_register if acc is None else by_register + np.stack(acc).view(dtype)
    return list(np.ascontiguousarray(total, dtype).view(np.uint32))


def _types(name):
    first = next(i for i, part in enumerate(name) if part in ("f32", "s32"))
    return name[first + 1 : first + 3]


def warp_mma(name, fragment, tokens, acc, *rest):
    (a_kind, b_kind), a = _types(name), _fragment(fragment)
    if name[1].startswith("sp"):
        a, rest = _expand(a, a_kind, rest[0], rest[1][0]), rest[2:]
    a, b = _decode(a, a_kind, name), _decode(_bytes(tokens).swapaxes(0, 1).reshape(8, -1), b_kind, name)
    if rest:  # The first two lanes of each four have a row's scales each, and the first has a token's.
        count = int(next(part for part in name if part.startswith("scale_vec"))[-2])
        rows, columns = _bytes(rest[0])[0, :, :2].swapaxes(0, 1).reshape(16, 4), _bytes(rest[2])[0, :, 0]
        a, b = (x * values(name[-1])[s[:, :count]].repeat(x.shape[1] // count, 1) for x, s in ((a, rows), (b, columns)))
    return _accumulate(acc, a @ b.T, a_kind)


def _from_shared(descriptor, rows, nbytes):
    """The bytes of some rows of a matrix in shared memory."""
    descriptor, row, byte = int(descriptor[0]), np.array(rows)[:, None], np.arange(nbytes)
    start, across, down = (16 * (descriptor >> shift & 0x3FFF) for shift in (0, 16, 32))
    if descriptor >> 62 == 0:
        return local.warp.cta.shared[start + row // 8 * down + row % 8 * 16 + byte // 16 * across + byte % 16]
    assert descriptor >> 62 == 1, "the simulator has only the swizzle of 128 bytes"
    places = start + row // 8 * down + row % 8 * 128 + byte
    return local.warp.cta.shared[places ^ (places >> 3 & 0x70)]


def warpgroup_mma(name, acc, a, b, *rest):
    """One warp's 16 rows of the result."""
    (a_kind, b_kind), first = _types(name), 16 * (local.warp.index % 4)
    a = _fragment(a) if isinstance(a, list) else _from_shared(a, range(first, first + 16), 32)
    if "sp" in name:
        a, rest = _expand(a, a_kind, rest[0], rest[1][0]), rest[2:]
    b = _from_shared(b, range(int(re.search(r"m64n(\d+)", ".".join(name))[1])), a.shape[1])
    return _accumulate(acc if rest[0][0] else None, _decode(a, a_kind, name) @ _decode(b, b_kind, name).T, a_kind)
