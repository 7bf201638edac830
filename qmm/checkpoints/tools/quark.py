"""AMD Quark's Hugging Face export."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from qmm.checkpoints.bits import unpack_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.patterns import Patterns
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools import common
from qmm.checkpoints.tools.common import Scheme
from qmm.errors import FLOAT_DTYPES, UnsupportedError
from qmm.formats import BLOCK, FORMATS, GroupSize, ceil_div, scale_shape
from qmm.tensors.quantized import Quantized

_FLOAT_SCALED = {"fp8_e4m3": "fp8", "fp8_e5m2": "fp8_e5m2", "int8": "int8", "int4": "int4", "uint4": "int4"}
_MX = {
    "fp4": "mxfp4",
    "fp6_e2m3": "mxfp6_e2m3",
    "fp6_e3m2": "mxfp6_e3m2",
    "fp8_e4m3": "mxfp8",
    "fp8_e5m2": "mxfp8_e5m2",
}
_GROUPS: dict[str, GroupSize] = {"per_tensor": "tensor", "per_channel": "channel", "per_block": BLOCK}


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    export, patterns = settings.section("export"), Patterns(settings.file)
    export.choice("weight_format", ("real_quantized",), "real_quantized")
    reordered = export.choice("pack_method", ("reorder", "order"), "reorder") == "reorder"
    for algorithm in settings.listed_sections("algo_config"):
        if any(algorithm.get(key, bool) for key in ("online_r1_rotation", "r3", "r4")):
            raise UnsupportedError(f"{settings.file}: algo_config rotates at run time, which qmm does not do")
    named = settings.sections("layer_quant_config")
    rules = [(patterns.globs([pattern]), entry) for pattern, entry in named.items() if {"*", "?"} & {*pattern}]
    default = settings.sections("layer_type_quant_config").get("Linear") or settings.section("global_quant_config")

    def describe(name: str, parts: Parts) -> Layer:
        entry = named.get(name) or next((entry for matches, entry in rules if matches(name)), default)
        if entry.has("bias"):
            raise UnsupportedError("qmm does not read quantized biases")
        scheme = Scheme(*_format(entry, "weight"))
        if settings.wants_activations and entry.has("input_tensors"):
            scheme = _with_activations(scheme, entry)
        if scheme.format == "int4":
            return _int4_layer(parts, scheme, entry.section("weight").choice("dtype", _FLOAT_SCALED), reordered)
        if scheme.format == "int8" and isinstance(scheme.group_size, int):
            raise UnsupportedError("Quark's int8 is read by channel or by tensor, got groups")
        return common.multiplying_layer(parts, scheme, "weight_scale")

    return common.collect(tensors, settings, (".weight_scale",), describe, patterns.globs(settings.strings("exclude")))


def _stages(entry: Settings, key: str) -> list[Settings]:
    """NVFP4 is a list of two: how the values are quantized, and then how their scales are."""
    return entry.listed_sections(key) if entry.has(key, list) else [entry.section(key)]


def _format(entry: Settings, key: str) -> tuple[str, GroupSize]:
    first, *later = _stages(entry, key)
    if later:
        first.choice("dtype", ("fp4",))
        later[0].choice("dtype", ("fp8_e4m3",))
        return "nvfp4", first.choice("group_size", (16,))
    if first.choice("scale_format", ("float32", "e8m0"), "float32") == "e8m0":
        return _MX[first.choice("dtype", _MX)], first.choice("group_size", (32,))
    size = _GROUPS.get(first.choice("qscheme", (*_GROUPS, "per_group"))) or common.read_group_size(first)
    if size == BLOCK:
        common.read_block(first, "block_size")
    if size == "channel" and key == "weight":
        first.choice("ch_axis", (0, -2), 0)
    return _FLOAT_SCALED[first.choice("dtype", _FLOAT_SCALED)], size or "channel"


def _with_activations(scheme: Scheme, entry: Settings) -> Scheme:
    act, last = _format(entry, "input_tensors")[0], _stages(entry, "input_tensors")[-1]
    if not FORMATS[act].activations or (act == "int8" and last.get("symmetric", bool) is False):
        kind = "asymmetric" if FORMATS[act].activations else act
        raise UnsupportedError(f'input_tensors are {kind}, which qmm cannot quantize to; load_model has act="none"')
    return replace(scheme, act=act, calibrated=FORMATS[act].scale != "e8m0" and last.get("is_dynamic", bool) is False)


def _int4_layer(parts: Parts, scheme: Scheme, dtype: str, reordered: bool) -> Layer:
    """Words run along the last axis, and in groups every tensor is transposed."""
    words, grouped = parts.take("weight", (torch.int32,), (None, None)), isinstance(scheme.group_size, int)
    n, k = (words.shape[0], 8 * words.shape[1])[:: -1 if grouped else 1]
    rows, groups = scale_shape(scheme.group_size, n, k)
    if not grouped and scheme.group_size != "channel":
        raise UnsupportedError(f"Quark's int4 is read by channel or in groups, got {scheme.group_size!r}")
    leading = (groups,) if grouped else ()
    scales = parts.take("weight_scale", FLOAT_DTYPES, (*leading, rows))
    points = parts.take("weight_zero_point", (torch.int32,), (*leading, ceil_div(rows, 8)))
    act_scale = common.take_act_scale(parts, scheme, "input_scale")

    def unpack(stored: Stored) -> torch.Tensor:
        nibbles = unpack_bits(stored.read(), 4, 8 * stored.shape[-1])
        if reordered:  # The nibbles of a word are 0, 2, 4, 6, 1, 3, 5, 7 of their eight.
            nibbles = nibbles.unflatten(-1, (-1, 2, 4)).mT.flatten(-3)
        return nibbles ^ 8 if dtype == "int4" else nibbles

    def read() -> Quantized:
        return Quantized(
            "int4",
            unpack(words).T.contiguous() if grouped else unpack(words),
            scales.read().view(groups, n).T.contiguous(),
            group_size=scheme.group_size,
            zeros=common.unless_central(unpack(points).view(groups, -1)[:, :n].T.contiguous(), 4),
            act=scheme.act,
            act_scale=act_scale(),
        )

    return scheme.layer((n, k), parts, read)
