"""`quant_method` `fp8`, `mxfp8` and `fbgemm_fp8`, whose scales' shapes and dtypes say how a layer is stored."""

import math
from collections.abc import Mapping
from dataclasses import replace

import torch

from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import E8M0_DTYPES, Scheme, collect, multiplying_layer
from qmm.formats import BLOCK, GroupSize, ceil_div

_FORMATS = {"e4m3": "fp8", "float8_e4m3fn": "fp8", "e5m2": "fp8_e5m2", "float8_e5m2": "fp8_e5m2"}
_MX_BLOCK = [1, 32]


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    format = _FORMATS[settings.choice("fmt", _FORMATS, "e4m3")]
    static = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    named: GroupSize | None = None
    if settings.has("weight_block_size"):
        named = 32 if settings.choice("weight_block_size", [list(BLOCK), _MX_BLOCK]) == _MX_BLOCK else BLOCK
    scheme = Scheme(format, "tensor", format, static and settings.wants_activations)
    lists = ("modules_to_not_convert", "ignored_layers")
    excluded = Patterns(settings.file).globs(entry for key in lists for entry in settings.strings(key))

    def describe_layer(_: str, parts: Parts) -> Layer:
        layer = describe(parts, scheme, named)
        if layer.format.startswith("mxfp8") and not static:
            return describe(parts, replace(scheme, act=layer.format), named)
        return layer

    return collect(tensors, settings, (".weight_scale_inv", ".weight_scale"), describe_layer, excluded)


def describe(parts: Parts, scheme: Scheme, named: GroupSize | None = None) -> Layer:
    """`named` is the config's group size, which an embedding with one scale and DeepSeek V4's experts do not follow."""
    scale_name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"  # Despite its name, it multiplies.
    codes, scales = parts.peek("weight"), parts.peek(scale_name)
    n, k = codes.shape if len(codes.shape) == 2 else (1, 1)
    format, size = scheme.format, named or BLOCK
    if codes.dtype in (torch.int8, torch.uint8) and scales.dtype in E8M0_DTYPES:
        format, size = "mxfp4", 32
    elif math.prod(scales.shape) == 1 and (named is None or scale_name == "weight_scale"):
        size = "tensor"
    elif named is None and scales.shape in ((n,), (n, 1)):
        size = "channel"
    elif named == 32 or (named is None and scales.shape == (n, ceil_div(k, 32))):
        format, size = "mx" * (scales.dtype in E8M0_DTYPES) + format, 32
    return multiplying_layer(parts, replace(scheme, format=format, group_size=size), scale_name)
