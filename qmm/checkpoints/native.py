"""qmm's own storage of a `Quantized`, which every later release must read; docs/checkpoints.md specifies it.

Every tensor is of an integer dtype, floats being stored as their bits, so that no cast of a model can spoil one.
"""

import json
from collections.abc import Iterable, Mapping
from typing import Any

import torch

from qmm.checkpoints import kept
from qmm.checkpoints.bits import pack_bits, packed_size, unpack_bits, weight_from_bits
from qmm.checkpoints.container import Stored
from qmm.checkpoints.documents import brief, parse_json
from qmm.checkpoints.layers import Layer, Parts, blaming
from qmm.errors import UnsupportedError, check_choice, check_tensor
from qmm.formats import FORMATS, Format, GroupSize, check_act, scale_shape, weight_format
from qmm.tensors.checks import check_weight_shape
from qmm.tensors.packed import dtype_name
from qmm.tensors.quantized import Quantized

VERSION = 1
VERSION_KEY = "qmm_version"  # in the metadata of the files that qmm writes itself
DESCRIPTION = "description"
Description = dict[str, Any]

_SEPARATOR = "_qmm_"
_KEYS = ("version", "format", "shape", "group_size", "act", "tensors")
DESCRIPTION_BYTES = 512  # one size for every weight, so that state dicts agree on shapes
_MOST_DESCRIPTION_BYTES = 1 << 16
_BIT_PACKED = ("codes", "zeros", "positions")
_POSITION_BITS = 4
_FLOATS = ("bfloat16", "float16", "float32")
STORED_AS = {
    "uint8": torch.uint8,
    "int32": torch.int32,
    "bfloat16": torch.int16,
    "float16": torch.int16,
    "float32": torch.int32,
}
_FIELD_DTYPES = {
    "codes": ("uint8",),
    "positions": ("uint8",),  # a weight that has them is sparse
    "scales": ("uint8", *_FLOATS),
    "zeros": ("uint8",),
    "offsets": _FLOATS,
    "global_scale": ("float32",),
    "group_index": ("int32",),
    "act_scale": ("float32",),
}
FIELDS = (*_FIELD_DTYPES, DESCRIPTION)


def stored_name(key: str, field: str) -> str:
    """Where `field` of the weight `key` is kept: under no name that a plain loader would take for a weight."""
    return f"{key}{_SEPARATOR}{field}"


def described_keys(names: Iterable[str]) -> list[str]:
    """The keys of the quantized weights among stored `names`."""
    suffix = stored_name("", DESCRIPTION)
    return [name.removesuffix(suffix) for name in names if name.endswith(suffix)]


def to_tensors(q: Quantized) -> tuple[Description, dict[str, torch.Tensor]]:
    """A JSON-able description, and contiguous integer tensors by field, which may share memory with `q`."""
    fields = q._tensors()
    if q.sparse:
        fields["codes"], fields["positions"] = kept.split(q)
    description = {
        "version": VERSION,
        "format": q.format,
        "shape": list(q.shape),
        "group_size": list(q.group_size) if isinstance(q.group_size, tuple) else q.group_size,
        "act": q.act,
        "tensors": {field: dtype_name(tensor.dtype) for field, tensor in fields.items()},
    }
    tensors = {}
    for field, tensor in fields.items():
        if field in _BIT_PACKED:
            bits = _POSITION_BITS if field == "positions" else FORMATS[q.format].element.bits
            tensors[field] = pack_bits(tensor, bits).contiguous()
        else:
            tensors[field] = tensor.view(STORED_AS[dtype_name(tensor.dtype)]).contiguous()
    return description, tensors


def from_tensors(description: Description, tensors: Mapping[str, torch.Tensor]) -> Quantized:
    """The exact inverse of `to_tensors`, with every check. A dense 4-bit weight comes back as `Nibbles`."""
    group, layout = _check(description)
    kind, k, sparse = FORMATS[description["format"]], description["shape"][-1], "positions" in layout
    rows = streams(kind, k, group, sparse)
    fields: dict[str, Any] = {"scales": None}
    for field, (dtype, shapes) in layout.items():
        if field not in tensors:
            raise ValueError(f"{field} is missing")
        if field in _BIT_PACKED:
            stream, (count, bits) = check_tensor(field, tensors[field], (dtype,), shape=shapes[0]), rows[field]
            fields[field] = stream if field == "codes" and not sparse else unpack_bits(stream, bits, count)
        else:
            stored = check_tensor(field, tensors[field], (dtype,))
            fields[field] = stored.view(getattr(torch, description["tensors"][field]))
    if not sparse:
        return weight_from_bits(kind.name, fields.pop("codes"), k, group_size=group, act=description["act"], **fields)
    fields["codes"] = kept.join(fields["codes"], fields.pop("positions"), kind, k, fields.get("zeros"), group)
    return Quantized(kind.name, group_size=group, sparse=True, act=description["act"], **fields)


def streams(kind: Format, k: int, group: GroupSize, sparse: bool) -> dict[str, tuple[int, int]]:
    """The values in a row of each bit-packed field, and their bits."""
    (codes, positions), bits = kept.counts(kind, k), kind.element.bits
    return {
        "codes": (codes if sparse else k, bits),
        "zeros": (scale_shape(group, 1, k)[1], bits),
        "positions": (positions, _POSITION_BITS),
    }


def encode_description(description: Description) -> torch.Tensor:
    """As a tensor, since other programs write state dicts without metadata."""
    text = json.dumps(description, separators=(",", ":")).ljust(DESCRIPTION_BYTES)
    return torch.frombuffer(bytearray(text.encode()), dtype=torch.uint8).clone()


def decode_description(tensor: torch.Tensor) -> Description:
    check_tensor("the description", tensor, (torch.uint8,))
    description = parse_json(tensor.cpu().numpy().tobytes(), "the description")
    _check(description)
    return description


def flatten(key: str, q: Quantized) -> dict[str, torch.Tensor]:
    """All that is stored of the weight `key`, by stored name."""
    description, tensors = to_tensors(q)
    tensors[DESCRIPTION] = encode_description(description)
    return {stored_name(key, field): tensor for field, tensor in tensors.items()}


def unflatten(key: str, tensors: Mapping[str, torch.Tensor]) -> Quantized:
    """The inverse of `flatten`. Other weights' tensors may be there too."""
    with blaming(key):
        if stored_name(key, DESCRIPTION) not in tensors:
            raise ValueError(f"{DESCRIPTION} is missing")
        names = {field: stored_name(key, field) for field in _FIELD_DTYPES}
        fields = {field: tensors[name] for field, name in names.items() if name in tensors}
        return from_tensors(decode_description(tensors[stored_name(key, DESCRIPTION)]), fields)


def check_version(version: object) -> None:
    if version != VERSION:
        raise UnsupportedError(
            f"it is in version {brief(version)} of qmm's format, and this release reads {VERSION}: upgrade qmm"
        )


def _check(description: Description) -> tuple[GroupSize, dict[str, tuple[torch.dtype, list[tuple[int, ...]]]]]:
    """The group size, and each field's stored dtype and possible shapes."""
    if "version" in description:
        check_version(description["version"])
    if missing := [key for key in _KEYS if key not in description]:
        raise ValueError(f"the description lacks {missing[0]!r}")
    shape, dtypes = description["shape"], description["tensors"]
    if not isinstance(dtypes, dict) or "codes" not in dtypes:
        raise ValueError(f"the description's tensors must include codes, got {brief(dtypes)}")
    # Later releases may add either without a new version, so that files which do not use it stay readable here.
    if unknown := [*(description.keys() - _KEYS), *(dtypes.keys() - _FIELD_DTYPES)]:
        raise UnsupportedError(
            f"the description has {brief(min(unknown))}, which this release does not know: upgrade qmm"
        )
    if not isinstance(shape, list) or any(type(size) is not int for size in shape):
        raise ValueError(f"the description's shape must be a list of integers, got {brief(shape)}")
    check_weight_shape("the weight", shape)
    check_act(description["act"])
    for field, dtype in dtypes.items():
        check_choice(f"the dtype of {field}", dtype, _FIELD_DTYPES[field])

    kind, (*experts, n, k) = weight_format(description["format"]), shape
    group = kind.resolve_group_size(description["group_size"], "positions" in dtypes)
    sizes = {field: packed_size(*stream) for field, stream in streams(kind, k, group, "positions" in dtypes).items()}
    rows, groups = scale_shape(group, n, k)
    shapes = {
        "codes": [(*experts, n, sizes["codes"])],
        "positions": [(*experts, n, sizes["positions"])],
        "scales": [(*experts, rows, groups)],
        "zeros": [(*experts, rows, sizes["zeros"])],
        "offsets": [(*experts, rows, groups)],
        "global_scale": [(), (*experts, 1), (*experts, n)],
        "group_index": [(*experts, k)],
        "act_scale": [(), tuple(experts)],
    }
    return group, {field: (STORED_AS[dtype], shapes[field]) for field, dtype in dtypes.items()}


def find_layers(tensors: Mapping[str, Stored]) -> dict[str, Layer]:
    layers = {}
    for key in described_keys(tensors):
        with blaming(f"{tensors[stored_name(key, DESCRIPTION)].shard.path}: {key}"):
            layers[key] = _layer(Parts(tensors, stored_name(key, "")))
    return layers


def _layer(parts: Parts) -> Layer:
    text = parts.take(DESCRIPTION, (torch.uint8,), (None,))
    if text.nbytes > _MOST_DESCRIPTION_BYTES:
        raise ValueError(f"the description has {text.nbytes} bytes, and the limit is {_MOST_DESCRIPTION_BYTES}")
    description = decode_description(text.read())
    group, layout = _check(description)
    stored = {field: parts.take(field, (dtype,), *shapes) for field, (dtype, shapes) in layout.items()}

    def read() -> Quantized:
        return from_tensors(description, {field: part.read() for field, part in stored.items()})

    shape, sparse = tuple(description["shape"]), "positions" in layout
    return Layer(description["format"], shape, group, description["act"], parts.taken, read, sparse)
