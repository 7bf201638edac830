"""Other tools' checkpoints. Each module gives `find_layers(tensors, settings)`, which reads little but headers."""

from collections.abc import Mapping
from pathlib import Path

from qmm.checkpoints import refusals
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, untaken
from qmm.checkpoints.settings import CONFIG_FILE, Settings, find_settings
from qmm.checkpoints.tools import auto_round, awq, compressed_tensors, fp8, gpt_oss, gptq, modelopt, quark, stacked
from qmm.errors import UnsupportedError

_READERS = {
    "gptq": gptq.find_layers,
    "awq": awq.find_layers,
    "compressed-tensors": compressed_tensors.find_layers,
    "modelopt": modelopt.find_layers,
    "modelopt_fp4": modelopt.find_layers,
    "modelopt_mixed": modelopt.find_layers,
    "modelopt_mxfp8": modelopt.find_layers,
    "fp8": fp8.find_layers,
    "mxfp8": fp8.find_layers,
    "fbgemm_fp8": fp8.find_layers,
    "auto-round": auto_round.find_layers,
    "intel/auto-round": auto_round.find_layers,
    "quark": quark.find_layers,
    "mxfp4": gpt_oss.find_layers,
}
# Endings of names that only a part of a quantized weight has.
_PART_ENDINGS = (
    ".qweight",
    ".qzeros",
    "weight_packed",
    "weight_scale",
    "weight_scale_2",
    "_scale_inv",
    "weight_global_scale",
    "weight_zero_point",
    ".pre_quant_scale",
    ".bitmask",
    "proj_blocks",
)


def find_method(folder: Path) -> tuple[str, Settings] | None:
    if (found := find_settings(folder)) is None:
        return None
    settings, implied = found
    named = settings.get(("quant_method", "method"), str)
    if named is None and (settings.has("load_in_4bit") or settings.has("load_in_8bit")):
        raise refusals.refusal(folder, "bitsandbytes")
    try:
        return settings.choice(("quant_method", "method"), [*_READERS, "qmm"], implied), settings
    except UnsupportedError as error:
        name = refusals.FORMAT_NAMES.get(str(named).lower(), "a format that qmm lacks")
        raise UnsupportedError(f"{error}, which is {name}: {refusals.ADVICE}") from error


def read(
    path: Path, tensors: Mapping[str, Stored], wants_activations: bool
) -> tuple[str | None, dict[str, Layer], dict[str, Stored]]:
    """The quant_method, the quantized weights, and all other tensors."""
    folder = path if path.is_dir() else path.parent
    refusals.check_names(path, tensors)
    if (found := find_method(folder)) is None:
        for name, stored in tensors.items():
            if name.endswith(_PART_ENDINGS):
                raise ValueError(
                    f"{stored.shard.path} holds the quantized {name}, but neither {folder / CONFIG_FILE} "
                    "nor a side file has a quantization config"
                )
        return None, {}, dict(tensors)

    method, settings = found
    settings.wants_activations, tensors = wants_activations, stacked.with_usual_names(tensors)
    layers = {} if method == "qmm" else _READERS[method](tensors, settings)
    plain = untaken(tensors, layers)
    for name, stored in plain.items():
        if name.endswith(_PART_ENDINGS) or _looks_like_codes(stored):
            raise UnsupportedError(
                f"{stored.shard.path}: {stored.name} is part of a quantized weight, but of none that qmm can read "
                f"under the quant_method {method!r} of {settings.file.name}"
            )
    for key in layers:
        layer = key.removesuffix(".weight")
        if method == "mxfp4" and f"{layer}_bias" in plain and f"{layer}.bias" not in plain:
            plain[f"{layer}.bias"] = plain.pop(f"{layer}_bias")
        _check_bias(plain.get(f"{layer}.bias"), layers[key])
    return method if layers else None, layers, plain


def _looks_like_codes(stored: Stored) -> bool:
    """Handed out as a plain tensor, it would be taken for a weight that needs no scale."""
    narrow = stored.dtype.itemsize == 1 if stored.dtype.is_floating_point else stored.name.endswith(".weight")
    return narrow and len(stored.shape) > 1


def _check_bias(bias: Stored | None, layer: Layer) -> None:
    """Only the model knows which way round a stack with one scale, or with square blocks, is."""
    turned = layer.shape[::2] if len(layer.shape) == 3 else None
    if bias is not None and bias.shape not in (layer.shape[:-1], turned):
        raise ValueError(
            f"{bias.shard.path}: {bias.name} must have shape {list(layer.shape[:-1])} like its weight's rows, "
            f"got {list(bias.shape)}"
        )
