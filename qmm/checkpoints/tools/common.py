"""What the tools' readers share."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qmm.checkpoints.bits import unpack_bits, weight_from_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts, blaming
from qmm.checkpoints.patterns import Matcher
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.stacked import describe_stack
from qmm.elements import power_of_two
from qmm.errors import FLOAT_DTYPES, UnsupportedError
from qmm.formats import BLOCK, FORMATS, GroupSize, scale_shape
from qmm.tensors.checks import check_positive
from qmm.tensors.quantized import Quantized

SCALAR_SHAPES = ((), (1,), (1, 1))
E8M0_DTYPES = (torch.uint8, torch.float8_e8m0fnu)
_SCALE_DTYPES = {"float": FLOAT_DTYPES, "e4m3": (torch.float8_e4m3fn, torch.uint8), "e8m0": E8M0_DTYPES}
OptionalReader = Callable[[], torch.Tensor | None]


@dataclass(frozen=True)
class Scheme:
    """What a config says of a layer, in qmm's terms."""

    format: str
    group_size: GroupSize
    act: str | None = None
    calibrated: bool = False  # whether the activations' scale is stored
    narrow_bits: int | None = None  # of stored integers that are narrower than the format's

    @property
    def bits(self) -> int:
        """Of a stored code."""
        return self.narrow_bits or FORMATS[self.format].element.bits

    def widened(self, codes: torch.Tensor) -> torch.Tensor:
        """Stored unsigned integers as the format's, around its default zero point."""
        return codes + (FORMATS[self.format].element.zero_code - (1 << (self.bits - 1))) if self.narrow_bits else codes

    def weight(self, codes: torch.Tensor, k: int, **fields: Any) -> Quantized:
        fields |= {"group_size": self.group_size, "act": self.act}
        if self.narrow_bits and codes.dtype == torch.int32:
            return Quantized(self.format, self.widened(unpack_bits(codes, self.bits, k)), **fields)
        return weight_from_codes(self.format, codes, k, **fields)

    def layer(self, shape: tuple[int, ...], parts: Parts, read: Callable[[], Quantized], sparse: bool = False) -> Layer:
        return Layer(self.format, shape, self.group_size, self.act, parts.taken, read, sparse, self.calibrated)


def integer_scheme(bits: int, group_size: GroupSize) -> Scheme:
    """The narrowest format that holds integers of `bits` exactly."""
    return Scheme("int4" if bits <= 4 else "int8", group_size, narrow_bits=None if bits in (4, 8) else bits)


def collect(
    tensors: Mapping[str, Stored],
    settings: Settings,
    endings: tuple[str, ...],
    describe: Callable[[str, Parts], Layer],
    excluded: Matcher | None = None,
    transposed_stacks: bool = False,
) -> dict[str, Layer]:
    """Describe each layer that has a tensor with one of `endings`, whose first character joins it to the layer's name.

    The tensors say which layers are quantized, since a config's rules need the model's classes.
    """
    layers = {}
    for tensor, stored in tensors.items():
        ending = next(filter(tensor.endswith, endings), None)
        if ending is None or (key := f"{tensor.removesuffix(ending)}.weight") in layers:
            continue
        name = tensor.removesuffix(ending)
        if excluded is not None and excluded(name):
            raise ValueError(f"{stored.shard.path} holds {tensor}, but {settings.file.name} excludes that layer")
        with blaming(f"{stored.shard.path}, read as {settings.file.name} describes it"):
            parts, codes = Parts(tensors, name + ending[0]), tensors.get(key) or tensors.get(f"{key}_packed")
            if codes is not None and len(codes.shape) == 3 and codes.shape[0]:
                layers[key] = describe_stack(
                    parts, codes.shape[0], functools.partial(describe, name), transposed_stacks
                )
            else:
                layers[key] = describe(name, parts)
    return layers


def read_group_size(settings: Settings, keys: tuple[str, ...] = ("group_size",)) -> GroupSize | None:
    """The tools write -1 for one group over all of K."""
    size = settings.get(keys, int)
    if size is not None and size != -1 and (size < 1 or size % 16):
        raise UnsupportedError(f"{settings.file}: {keys[0]} must be -1 or a positive multiple of 16, got {size}")
    return "channel" if size == -1 else size


def read_block(settings: Settings, key: str) -> GroupSize:
    settings.choice(key, [list(BLOCK)], list(BLOCK))
    return BLOCK


def take_scales(parts: Parts, suffix: str, scheme: Scheme, n: int, k: int) -> Callable[[], torch.Tensor]:
    """The reader of scales that are stored as [N, groups], give or take sizes of 1."""
    rows, columns = shape = scale_shape(scheme.group_size, n, k)
    variants: dict[GroupSize, tuple[tuple[int, ...], ...]] = {"tensor": SCALAR_SHAPES, BLOCK: ((rows, 1, columns, 1),)}
    kind, squeezed = FORMATS[scheme.format], tuple(size for size in shape if size > 1)
    has_powers = kind.scale == "float" and not kind.element.is_integer  # FP8's scales may be stored as E8M0.
    dtypes = (*_SCALE_DTYPES[kind.scale], *E8M0_DTYPES * has_powers)
    scales = parts.take(suffix, dtypes, shape, squeezed, *variants.get(scheme.group_size, ()))
    if has_powers and scales.dtype in E8M0_DTYPES:
        return lambda: power_of_two(scales.read().reshape(shape).view(torch.uint8).int() - 127)
    return lambda: scales.read().reshape(shape)


def take_scalar(parts: Parts, suffix: str) -> Stored:
    return parts.take(suffix, FLOAT_DTYPES, *SCALAR_SHAPES)


def take_act_scale(parts: Parts, scheme: Scheme, *suffixes: str, divides: bool = False) -> OptionalReader:
    """The reader of a calibrated scale. It gives None for an expert that calibration never reached."""
    suffix = next((suffix for suffix in suffixes if suffix in parts), suffixes[0])
    is_expert = "expert" in parts.prefix or parts.is_of_stack
    if not scheme.calibrated or (is_expert and suffix not in parts):
        return lambda: None
    if suffix not in parts:
        raise ValueError(f'{parts.prefix}{suffix} is missing; load_model needs none with act="none"')
    stored = take_scalar(parts, suffix)

    def read() -> torch.Tensor | None:
        scale = stored.read().float().reshape(())
        if not is_expert:
            check_positive(suffix, scale)
        scale = scale.reciprocal() if divides else scale
        return scale if not is_expert or 0 < scale < torch.inf else None

    return read


def take_codes(parts: Parts, suffix: str, scheme: Scheme) -> tuple[tuple[int, int], Callable[[], torch.Tensor]]:
    """The weight's shape and the reader of its codes, as `weight_from_codes` takes them."""
    element = FORMATS[scheme.format].element
    if element.dtype != torch.uint8:
        codes = parts.take(suffix, (element.dtype,), (None, None))
        return (codes.shape[0], codes.shape[1]), codes.read
    packed = parts.take(suffix, (torch.uint8, torch.int8), (None, None))
    return (packed.shape[0], 8 * packed.shape[1] // element.bits), lambda: packed.read().view(torch.uint8)


def weight_from_codes(format: str, codes: torch.Tensor, k: int, **fields: Any) -> Quantized:
    """Codes in bytes or in 32-bit words are a stream of bits. Others have their own dtype, and go one to a byte."""
    if codes.dtype in (torch.uint8, torch.int32):
        return weight_from_bits(format, codes, k, **fields)
    return Quantized(format, codes, **fields)


def multiplying_layer(parts: Parts, scheme: Scheme, scale_name: str) -> Layer:
    """A symmetric layer whose codes are called `weight`, and whose every scale multiplies."""
    shape, codes = take_codes(parts, "weight", scheme)
    scales = take_scales(parts, scale_name, scheme, *shape)
    global_scale = take_scalar(parts, "weight_scale_2") if scheme.format == "nvfp4" else None
    act_scale = take_act_scale(parts, scheme, "input_scale", "activation_scale", "input_scale_2")
    zeros = parts.peek("weight_zero_point") if "weight_zero_point" in parts else None
    if zeros is not None:
        parts.take("weight_zero_point", (zeros.dtype,), zeros.shape)

    def read() -> Quantized:
        if zeros is not None and zeros.read().float().any():
            raise UnsupportedError("weight_zero_point must be zero for qmm to read this scheme, got other values")
        whole = global_scale.read().reshape(()) if global_scale else None
        return scheme.weight(codes(), shape[1], scales=scales(), global_scale=whole, act_scale=act_scale())

    return scheme.layer(shape, parts, read)


def unless_central(zeros: torch.Tensor, bits: int) -> torch.Tensor | None:
    """Zero points that are all the default are dropped, since kernels are faster without them."""
    return None if (zeros == 1 << (bits - 1)).all() else zeros


def unless_in_order(group_index: torch.Tensor, group_size: GroupSize) -> torch.Tensor | None:
    """Likewise an index that says what the group size does."""
    width = group_size if isinstance(group_size, int) else len(group_index)
    in_order = torch.arange(len(group_index), device=group_index.device) // min(width, len(group_index))
    return None if (group_index == in_order).all() else group_index
