"""Intel's AutoRound, which borrows the layouts of GPTQ, AWQ and compressed-tensors."""

from collections.abc import Mapping
from dataclasses import replace

import torch

from qmm.checkpoints.container import Stored
from qmm.checkpoints.layers import Layer, Parts
from qmm.checkpoints.settings import Settings
from qmm.checkpoints.tools import awq, compressed_tensors, fp8, gptq
from qmm.checkpoints.tools.common import Scheme, collect, read_group_size
from qmm.checkpoints.tools.compressed_config import Group
from qmm.errors import FLOAT_DTYPES, UnsupportedError
from qmm.formats import scale_shape

# By the start of `act_data_type`, and `act_bits`.
_ACTIVATIONS = {("mx_fp", 4): "mxfp4", ("mx_fp", 8): "mxfp8", ("nv_fp", 4): "nvfp4", ("fp", 8): "fp8"}


def find_layers(tensors: Mapping[str, Stored], settings: Settings) -> dict[str, Layer]:
    for key in ("rotation_config", "spinquant_config"):
        if settings.has(key):
            raise UnsupportedError(f"{settings.file}: {key} rotates at run time, which qmm does not do")
    packing = (settings.get(("packing_format", "backend"), str) or "auto_round:auto_gptq").lower()
    # A layer's entry goes by its name in the model or by a pattern, so its tensors say which of these it follows.
    entries = settings.sections("extra_config")
    sizes = [size for each in (settings, *entries.values()) if (size := each.get("group_size", int)) and size % 16 == 0]

    def describe(name: str, parts: Parts) -> Layer:
        entry = entries.get(name) or Settings({}, settings.file)
        entry.fall_back_on(settings)
        scheme = _activations(entry) if settings.wants_activations else Scheme("fp8", "tensor")
        if "qweight" not in parts and "qzeros" not in parts:
            entry.choice("data_type", ("fp", "fp8", "fp8_sym", "mx_fp", "mx_fp_rceil", "mx_fp4", "mx_fp8", "nv_fp"))
            return _float_layer(name, parts, scheme)
        if scheme.act is not None:
            raise UnsupportedError(f"integer weights are read with 16-bit activations, got {scheme.act}")
        groups, n = parts.take("scales", FLOAT_DTYPES, (None, None)).shape
        bits = 4 if "awq" in packing else 32 * parts.take("qzeros", (torch.int32,), (groups, None)).shape[1] // n
        if bits not in range(2, 9):
            raise ValueError(f"{name}.qzeros must hold zero points of 2 to 8 bits, got {bits}")
        k = parts.take("qweight", (torch.int32,), (None, None)).shape[0] * (bits if "awq" in packing else 32) // bits
        own = read_group_size(entry) or 128
        fitting = (size for size in (own, *sizes, "channel") if scale_shape(size, n, k)[1] == groups)
        if "awq" in packing:
            return awq.describe(parts, Scheme("int4", next(fitting, own)))
        version = "gptq" if "gptq" in packing and "gptqmodel" not in packing else "gptq_v2"
        return gptq.describe(parts, gptq.Options(version, bits, next(fitting, own)))

    return collect(tensors, settings, (".qweight", ".qzeros", ".weight_scale", ".weight_scale_inv"), describe)


def _activations(entry: Settings) -> Scheme:
    """A scheme of which only the activations count."""
    bits, kind = entry.get("act_bits", int) or 16, (entry.get("act_data_type", str) or "int").lower()
    act = next((act for (start, width), act in _ACTIVATIONS.items() if kind.startswith(start) and bits == width), None)
    if act is None and bits < 16:
        raise UnsupportedError(f'qmm cannot quantize activations to {bits}-bit {kind}; load_model has act="none"')
    return Scheme("fp8", "tensor", act, act == "nvfp4" or (act == "fp8" and entry.get("act_dynamic", bool) is False))


def _float_layer(name: str, parts: Parts, scheme: Scheme) -> Layer:
    if "weight_packed" not in parts:
        return fp8.describe(parts, scheme)
    format, size = ("nvfp4", 16) if "weight_global_scale" in parts else ("mxfp4", 32)
    group = Group(replace(scheme, format=format, group_size=size), packed=True, symmetric=True, reordered=False)
    return compressed_tensors.describe(name, parts, group)
