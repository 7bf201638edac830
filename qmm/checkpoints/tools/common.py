"""What the tools' readers share."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from qmm.checkpoints.bits import weight_from_bits
from qmm.checkpoints.layers import Layer, Parts, blaming
from qmm.checkpoints.patterns import Matcher
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.shards import Stored
from qmm.errors import FLOAT_DTYPES, UnsupportedError
from qmm.formats import BLOCK, FORMATS, GroupSize, scale_shape
from qmm.tensors.quantized import Quantized

SCALAR_SHAPES = ((), (1,), (1, 1))
_SCALE_DTYPES = {
    "float": FLOAT_DTYPES,
    "e4m3": (torch.float8_e4m3fn, torch.uint8),
    "e8m0": (torch.uint8, torch.float8_e8m0fnu),
}


@dataclass(frozen=True)
class Scheme:
    """What a config says of a layer, in qmm's terms."""

    format: str
    group_size: GroupSize
    act: str | None = None
    calibrated: bool = False  # whether the activations' scale is stored

    @property
    def bits(self) -> int:
        return FORMATS[self.format].element.bits

    def layer(self, shape: tuple[int, ...], parts: Parts, read: Callable[[], Quantized], sparse: bool = False) -> Layer:
        return Layer(self.format, shape, self.group_size, self.act, parts.taken, read, sparse)


def collect(
    tensors: Mapping[str, Stored],
    settings: Settings,
    endings: tuple[str, ...],
    describe: Callable[[str, Parts], Layer],
    excluded: Matcher | None = None,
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
            layers[key] = describe(name, Parts(tensors, name + ending[0]))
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
    variants: dict[GroupSize, tuple[tuple[int, ...], ...]] = {
        "tensor": SCALAR_SHAPES,
        "channel": ((n,),),
        BLOCK: ((rows, 1, columns, 1),),
    }
    scales = parts.take(
        suffix, _SCALE_DTYPES[FORMATS[scheme.format].scale], shape, *variants.get(scheme.group_size, ())
    )
    return lambda: scales.read().reshape(shape)


def take_scalar(parts: Parts, suffix: str) -> Stored:
    return parts.take(suffix, FLOAT_DTYPES, *SCALAR_SHAPES)


def take_codes(parts: Parts, suffix: str, scheme: Scheme) -> tuple[tuple[int, int], Callable[[], torch.Tensor]]:
    """The weight's shape and the reader of its codes, as `weight_from_codes` takes them."""
    element = FORMATS[scheme.format].element
    codes = parts.take(suffix, (element.dtype,), (None, None))
    n, width = codes.shape
    return (n, 2 * width if element.dtype == torch.uint8 else width), codes.read


def weight_from_codes(format: str, codes: torch.Tensor, k: int, **fields: Any) -> Quantized:
    """Codes in bytes or in 32-bit words are a stream of bits. Others have their own dtype, and go one to a byte."""
    if codes.dtype in (torch.uint8, torch.int32):
        return weight_from_bits(format, codes, k, **fields)
    return Quantized(format, codes, **fields)


def multiplying_layer(parts: Parts, scheme: Scheme, scale_name: str, act_scale_name: str = "input_scale") -> Layer:
    """A layer of ModelOpt or of `fp8`, whose codes are called `weight` and whose every scale multiplies."""
    shape, codes = take_codes(parts, "weight", scheme)
    scales = take_scales(parts, scale_name, scheme, *shape)
    global_scale = take_scalar(parts, "weight_scale_2") if scheme.format == "nvfp4" else None
    act_scale = take_scalar(parts, act_scale_name) if scheme.calibrated else None

    def read() -> Quantized:
        return weight_from_codes(
            scheme.format,
            codes(),
            shape[1],
            scales=scales(),
            group_size=scheme.group_size,
            global_scale=global_scale.read().reshape(()) if global_scale else None,
            act=scheme.act,
            act_scale=act_scale.read() if act_scale else None,
        )

    return scheme.layer(shape, parts, read)


def unless_central(zeros: torch.Tensor, bits: int) -> torch.Tensor | None:
    """Zero points that are all the default are dropped, since kernels are faster without them."""
    return None if (zeros == 1 << (bits - 1)).all() else zeros


def unless_in_order(group_index: torch.Tensor, group_size: GroupSize) -> torch.Tensor | None:
    """Likewise an index that says what the group size does."""
    width = group_size if isinstance(group_size, int) else len(group_index)
    in_order = torch.arange(len(group_index), device=group_index.device) // min(width, len(group_index))
    return None if (group_index == in_order).all() else group_index
