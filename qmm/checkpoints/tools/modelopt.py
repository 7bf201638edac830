"""NVIDIA ModelOpt's Hugging Face export."""

from collections.abc import Mapping
from dataclasses import replace

from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools.common import Scheme, collect, multiplying_layer
from qmm.formats import BLOCK

SCHEMES = {
    "nvfp4": Scheme("nvfp4", 16, "nvfp4", calibrated=True),
    "w4a16_nvfp4": Scheme("nvfp4", 16),
    "fp8": Scheme("fp8", "tensor", "fp8", calibrated=True),
    "fp8_per_channel_per_token": Scheme("fp8", "channel", "fp8"),
    "fp8_pb_wo": Scheme("fp8", BLOCK),
    "mxfp8": Scheme("mxfp8", 32, "mxfp8"),
}
_MIXED = "mixed_precision"


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    mixed = settings.choice("quant_algo", [*SCHEMES, _MIXED]) == _MIXED
    entries = settings.sections("quantized_layers") if mixed else {"": settings}
    schemes = {module: _scheme(entry) for module, entry in entries.items()}
    excluded = Patterns(settings.file).globs(settings.strings(("ignore", "exclude_modules")))

    def describe(name: str, parts: Parts) -> Layer:
        module = name
        while module and module not in schemes:  # experts may be listed by the module that holds them
            module = module.rpartition(".")[0]
        if module not in schemes:
            raise ValueError(f"{name} is quantized, but quantized_layers does not list it")
        scheme = schemes[module] if settings.wants_activations else replace(schemes[module], calibrated=False)
        return multiplying_layer(parts, scheme, "weight_scale")

    return collect(tensors, settings, (".weight_scale", ".weight_scale_2"), describe, excluded, transposed_stacks=True)


def _scheme(settings: Settings) -> Scheme:
    scheme = SCHEMES[settings.choice("quant_algo", SCHEMES)]
    if scheme.format == "nvfp4":
        settings.choice("group_size", (16,), 16)
    return scheme
