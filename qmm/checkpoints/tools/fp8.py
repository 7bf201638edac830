"""`quant_method: fp8`: DeepSeek's 128x128 blocks, or one scale a tensor."""

from collections.abc import Mapping

from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.shards import Stored
from qmm.checkpoints.tools.common import Scheme, collect, multiplying_layer, read_block


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    format = {"e4m3": "fp8", "e5m2": "fp8_e5m2"}[settings.choice("fmt", ("e4m3", "e5m2"), "e4m3")]
    calibrated = settings.choice("activation_scheme", ("dynamic", "static"), "dynamic") == "static"
    block, names_block = read_block(settings, "weight_block_size"), settings.get("weight_block_size", list) is not None
    lists = ("modules_to_not_convert", "ignored_layers")
    excluded = Patterns(settings.file).globs(entry for key in lists for entry in settings.strings(key))

    def describe(name: str, parts: Parts) -> Layer:
        # Despite its name, `weight_scale_inv` multiplies.
        scale_name = "weight_scale" if "weight_scale" in parts else "weight_scale_inv"
        blocked = names_block or len(tensors[f"{name}.{scale_name}"].shape) == 2
        scheme = Scheme(format, block if blocked else "tensor", format, calibrated)
        return multiplying_layer(
            parts, scheme, scale_name, "activation_scale" if "activation_scale" in parts else "input_scale"
        )

    return collect(tensors, settings, (".weight_scale_inv", ".weight_scale"), describe, excluded)
