"""compressed-tensors, as llm-compressor writes it."""

import warnings
from collections.abc import Callable, Mapping
from typing import Any

import torch

from qmm.checkpoints.bits import unpack_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools import common
from qmm.checkpoints.tools.compressed_config import Config, Group
from qmm.errors import FLOAT_DTYPES, check_range
from qmm.formats import FORMATS, ceil_div, scale_shape
from qmm.tensors.checks import check_positive
from qmm.tensors.quantized import Quantized

_Reader = Callable[[], torch.Tensor]
_INDICES = (torch.int32, torch.int64)


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    config = Config(settings)

    def describe_named(name: str, parts: Parts) -> Layer:
        masked = config.has_bitmasks and "bitmask" in parts
        return describe(name, parts, config.group(name), masked, masked or config.prunes(name))

    return common.collect(tensors, settings, (".weight_scale", ".weight_packed"), describe_named, config.ignores)


def describe(name: str, parts: Parts, group: Group, masked: bool = False, pruned: bool = False) -> Layer:
    scheme = group.scheme
    (n, k), codes = _take_sparse_codes(parts, scheme) if masked else _take_codes(parts, group)
    scales = common.take_scales(parts, "weight_scale", scheme, n, k)
    zeros = _take_zeros(parts, group, scale_shape(scheme.group_size, n, k))
    g_idx = (parts.take if group.reordered else parts.take_if_there)("weight_g_idx", _INDICES, (k,))
    global_scale = common.take_scalar(parts, "weight_global_scale") if scheme.format == "nvfp4" else None
    divides = scheme.act == "nvfp4"
    act_scale = common.take_act_scale(
        parts, scheme, "input_global_scale" if divides else "input_scale", divides=divides
    )
    sparse = pruned and _suits_sparse_mma(scheme) and not group.reordered

    def read() -> Quantized:
        group_index = g_idx.read() if g_idx else None
        if group_index is not None:  # the tool fills an index that it never computed with -1
            unused = not group.reordered and (group_index == -1).all()
            group_index = None if unused else common.unless_in_order(group_index, scheme.group_size)
        if (values := codes()).dtype == torch.int8:
            _check_signed("weight", values, scheme.bits)
        q = scheme.weight(
            values,
            k,
            scales=scales(),
            zeros=zeros(),
            global_scale=_as_multiplier(global_scale) if global_scale else None,
            group_index=group_index,
            act_scale=act_scale(),
        )
        return _as_sparse(name, q._widened()) if sparse else q

    return scheme.layer((n, k), parts, read, sparse)


def _suits_sparse_mma(scheme: common.Scheme) -> bool:
    """The tool's block scales are half as long as a sparse weight's, and other pairs have only dense CuTe kernels."""
    group = scheme.group_size
    if scheme.act is not None:
        return scheme.format == scheme.act == "fp8" and isinstance(group, str)
    return FORMATS[scheme.format].scale == "float" and not (isinstance(group, int) and group % 32)


def _as_sparse(name: str, q: Quantized) -> Quantized:
    """The tool calls a model 2:4 if most of it is, and the values are the same either way."""
    fields: dict[str, Any] = q._tensors()
    try:
        return Quantized(q.format, group_size=q.group_size, sparse=True, act=q.act, **fields)
    except ValueError as error:  # `q` is sound, so this is about the pattern
        warnings.warn(f"{name} loads as dense, though its config says 2:4: {error}", stacklevel=2)
        return q


def _check_signed(name: str, values: torch.Tensor, bits: int) -> None:
    check_range(name, values, -(1 << (bits - 1)), (1 << (bits - 1)) - 1)


def unpack_zeros(stored: torch.Tensor, bits: int, shape: tuple[int, ...]) -> torch.Tensor:
    """Unsigned zero points, from words that are packed along N or from signed bytes."""
    if stored.dtype == torch.int32:
        return unpack_bits(stored.T, bits, shape[0]).T.contiguous()
    _check_signed("weight_zero_point", stored, bits)
    return stored.reshape(shape).view(torch.uint8) + (1 << (bits - 1))


def _as_multiplier(stored: Stored) -> torch.Tensor:
    """The tool's global scales divide, and qmm's multiply."""
    divisor = stored.read().float().reshape(())
    check_positive("weight_global_scale", divisor)
    return divisor.reciprocal()


def _take_shape(parts: Parts, suffix: str) -> tuple[int, int]:
    stored = parts.take(suffix, _INDICES, (2,), (2, 1))
    n, k = stored.read().flatten().tolist()
    if min(n, k) < 1:
        raise ValueError(f"{stored.name} must hold positive sizes, got {[n, k]}")
    return n, k


def _take_codes(parts: Parts, group: Group) -> tuple[tuple[int, int], _Reader]:
    scheme = group.scheme
    packed = "weight_packed" in parts if group.packed is None else group.packed
    if not (packed and FORMATS[scheme.format].element.is_integer):
        return common.take_codes(parts, "weight_packed" if packed else "weight", scheme)
    n, k = _take_shape(parts, "weight_shape")
    words = parts.take("weight_packed", (torch.int32,), (n, ceil_div(k * scheme.bits, 32)))
    return (n, k), words.read


def _take_sparse_codes(parts: Parts, scheme: common.Scheme) -> tuple[tuple[int, int], _Reader]:
    """A 2:4 weight, with its zeros put back."""
    n, k = _take_shape(parts, "shape")
    bitmask = parts.take("bitmask", (torch.uint8,), (n, ceil_div(k, 8)))
    kept = parts.take("compressed", (FORMATS[scheme.format].element.dtype,), (n, k // 2))

    def read() -> torch.Tensor:
        mask = unpack_bits(bitmask.read(), 1, k)
        if k % 4 or (mask.view(-1, 4).sum(-1, dtype=torch.uint8) != 2).any():
            raise ValueError("bitmask must have two bits set in every four")
        return torch.zeros_like(mask).masked_scatter_(mask.bool(), kept.read().view(torch.uint8)).view(kept.dtype)

    return (n, k), read


def _take_zeros(parts: Parts, group: Group, shape: tuple[int, int]) -> Callable[[], torch.Tensor | None]:
    """Zero points are packed along N, or signed and unpacked. Early releases stored them for symmetric weights too."""
    element, (rows, groups) = FORMATS[group.scheme.format].element, shape
    bits = group.scheme.bits
    if "weight_zero_point" not in parts and group.symmetric is not False:
        return lambda: None
    dtypes = (torch.int32, torch.int8) if element.is_integer else (element.dtype, *FLOAT_DTYPES)
    packed_shape = (ceil_div(rows * bits, 32), groups)
    plain_shapes = (shape, *common.SCALAR_SHAPES) if shape == (1, 1) else (shape,)
    packed = parts.take("weight_zero_point", dtypes, packed_shape, *plain_shapes).dtype == torch.int32
    stored = parts.take("weight_zero_point", dtypes, *([packed_shape] if packed else plain_shapes))

    def read() -> torch.Tensor | None:
        if not element.is_integer:
            if stored.read().float().any():
                raise ValueError("weight_zero_point must be zero for a float weight")
            return None
        zeros = common.unless_central(unpack_zeros(stored.read(), bits, shape), bits)
        if zeros is not None and group.symmetric:
            raise ValueError("symmetric is true, but weight_zero_point is not zero")
        return None if zeros is None else group.scheme.widened(zeros)

    return read
