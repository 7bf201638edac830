"""One weight in the terms of compressed-tensors: its scheme, and its tensors."""

import math
from typing import Any

import torch
import torch.nn.functional as F

from qmm.checkpoints.bits import pack_bits
from qmm.elements import E4M3
from qmm.errors import UnsupportedError, one_of
from qmm.formats import BLOCK, FORMATS, GroupSize, activation_group
from qmm.tensors.quantized import Quantized
from qmm.tensors.regroup import regroup

# Each format that has an equivalent: the name of its layout there, and the activations that engines pair it with.
_EQUIVALENTS = {
    "int4": ("pack-quantized", ("int8", "fp8")),
    "int8": ("pack-quantized", ("int8",)),
    "fp8": ("float-quantized", ("fp8",)),
    "nvfp4": ("nvfp4-pack-quantized", ("nvfp4",)),
    "mxfp4": ("mxfp4-pack-quantized", ("mxfp4", "mxfp8", "fp8")),
    "mxfp6_e2m3": ("mxfp6-pack-quantized", ("mxfp8",)),
    "mxfp8": ("mxfp8-quantized", ("mxfp8",)),
}
_LONGEST_GROUP = 128  # that vLLM's integer kernels take
_SMALLEST_NORMAL = 2.0**-6  # of E4M3


def check_equivalent(format: str, act: str | None, has: set[str]) -> None:
    """`has` names the weight's optional tensors."""
    lacks = "compressed-tensors has no equivalent of"
    if format not in _EQUIVALENTS:
        raise UnsupportedError(f"{lacks} {format}, only of {one_of(_EQUIVALENTS)}")
    for field in has & {"offsets", "group_index", *(["global_scale"] if format != "nvfp4" else [])}:
        raise UnsupportedError(f"{lacks} {format} with {field}")
    if act not in (None, "none", *_EQUIVALENTS[format][1]):
        raise UnsupportedError(f"{lacks} {format} with act={act!r}; --act none exports the weights alone")
    if act == "nvfp4" and "act_scale" not in has:
        raise UnsupportedError(f"{lacks} nvfp4 activations without an act_scale; --act none exports the weights alone")


def convert(q: Quantized) -> tuple[dict[str, Any], dict[str, torch.Tensor]]:
    """An entry of `config_groups` without its targets, and the layer's tensors, for `q` of [N, K]."""
    check_equivalent(q.format, q.act, set(q._tensors()))
    kind, (n, k), group = FORMATS[q.format], q.shape, _group(q)
    element, layout, inputs = kind.element, _EQUIVALENTS[q.format][0], None
    fields = regroup(q, group, range(n), range(k))
    if "scales" not in fields:
        raise UnsupportedError("compressed-tensors has no equivalent of a weight without scales")
    tensors = {"weight_scale": fields["scales"].view(E4M3.dtype) if kind.scale == "e4m3" else fields["scales"]}
    if q.format == q.act == "int8" and group == "channel" and q.zeros is None:
        layout, tensors["weight"] = "int-quantized", (q.codes - element.zero_code).view(torch.int8)
    elif element.is_integer:
        tensors |= {"weight_packed": _words(q.codes, element.bits), "weight_shape": torch.tensor([n, k])}
        if "zeros" in fields:
            tensors["weight_zero_point"] = _words(fields["zeros"].T, element.bits).T
    elif element.bits == 8:
        tensors["weight"] = q.codes.view(element.dtype)
    else:
        tensors["weight_packed"] = pack_bits(q.codes, element.bits)
    if q.format == "nvfp4":
        tensors["weight_global_scale"] = global_scale(q).reciprocal().reshape(1)
    if q.act is not None and q.act != "none":
        inputs = _arguments(q.act, activation_group(q.act, group) or "token") | {"dynamic": True}
        if q.act_scale is not None and q.act == "nvfp4":
            inputs["dynamic"], tensors["input_global_scale"] = "local", q.act_scale.reciprocal().reshape(1)
        elif q.act_scale is not None and inputs["strategy"] == "token":
            inputs, tensors["input_scale"] = _arguments(q.act, "tensor"), q.act_scale.reshape(1)
    weights = _arguments(q.format, group) | {"symmetric": q.zeros is None}
    return {"format": layout, "weights": weights, "input_activations": inputs}, tensors


def _group(q: Quantized) -> GroupSize:
    """Groups there must divide K. A tensor's scale goes to each row, since vLLM would round fused layers to one."""
    kind, k, group = FORMATS[q.format], q.shape[1], q.group_size
    if group == BLOCK:
        return group
    if kind.scale == "float" and (not isinstance(group, int) or group >= k):
        return group if group == k and k in (32, 64, _LONGEST_GROUP) else "channel"
    assert isinstance(group, int)
    group = math.gcd(group, k, _LONGEST_GROUP) if kind.scale == "float" else kind.group_size
    if not isinstance(group, int) or k % max(group, 16):
        raise UnsupportedError(f"compressed-tensors has no equivalent of {q.format} with a short last group (K = {k})")
    return group


def _arguments(format: str, group: GroupSize) -> dict[str, Any]:
    kind = FORMATS[format]
    number = {"num_bits": kind.element.bits, "type": "int" if kind.element.is_integer else "float"}
    arguments: dict[str, Any] = number | {"symmetric": True, "dynamic": False, "strategy": group}
    if isinstance(group, tuple):
        arguments |= {"strategy": "block", "block_structure": list(group)}
    elif isinstance(group, int):
        arguments |= {"strategy": "tensor_group" if kind.scale == "e4m3" else "group", "group_size": group}
    if kind.scale != "float":
        arguments["scale_dtype"] = str(E4M3.dtype if kind.scale == "e4m3" else torch.uint8)
    return arguments


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    whole = F.pad(codes, (0, -codes.shape[1] % (32 // bits)))
    return pack_bits(whole, bits).flatten().view(torch.int32).view(len(codes), -1)


def global_scale(q: Quantized) -> torch.Tensor:
    """The one that all of an NVFP4 weight's rows share."""
    values = torch.ones(1) if q.global_scale is None else q.global_scale.unique()
    if len(values) > 1 or values[0] <= 0:
        raise UnsupportedError("compressed-tensors has no equivalent of a global_scale by rows, or of a negative one")
    return values[0]


def rebase(q: Quantized, shared: torch.Tensor) -> tuple[Quantized, int]:
    """`q` under a larger global scale that is a power of two apart, and the number of groups whose values change.

    Those are groups whose scale falls among E4M3's subnormals, where it may lose its last bits.
    """
    assert q.scales is not None
    wanted = E4M3.decode(q.scales) * (global_scale(q) / shared)
    scales = E4M3.encode(wanted)
    rounded = E4M3.decode(scales) != wanted
    assert not (rounded & (wanted >= _SMALLEST_NORMAL)).any()
    assert isinstance(q.group_size, int)
    used = F.pad(q.codes & 7, (0, -q.shape[1] % q.group_size)).view(*scales.shape, -1).any(-1).bool()
    return q._replace(scales=scales, global_scale=shared), int((rounded & used).sum())
