"""How each tool stores a layer: the tensors that vLLM must load for one rank, and the weight that they make.

Nothing here imports vLLM. The weight's kind follows from the config alone, never from values, so that its kernels can
be compiled beforehand and a reloaded weight fits the same memory.
"""

import dataclasses
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import torch

from qmm.backends.base import Target
from qmm.checkpoints import kept, native
from qmm.checkpoints.bits import packed_size, unpack_bits, weight_from_bits
from qmm.checkpoints.tools import awq, compressed_tensors, gptq
from qmm.checkpoints.tools.common import Scheme, weight_from_codes
from qmm.errors import UnsupportedError
from qmm.formats import BLOCK, FORMATS, GroupSize, ceil_div, group_extent, scale_shape
from qmm.tensors.quantized import GROUP_FIELDS, Quantized

Tensors = Mapping[str, torch.Tensor]
# The layers that vLLM fuses in most models.
FUSED = {
    "qkv_proj": ["q_proj", "k_proj", "v_proj"],
    "gate_up_proj": ["gate_proj", "up_proj"],
    "fused_qkv_a_proj": ["q_a_proj", "kv_a_proj_with_mqa"],
}
_SMALLEST_GROUP = 16


def served_act(act: str | None, target: Target) -> str | None:
    """As in vLLM, activations stay in 16 bits on a card that has no instructions for their format."""
    if act is None or act == "none":
        return None
    if FORMATS[act].scale != "float":
        return act if target.capability >= 100 else None
    return None if act != "int8" and 0 < target.capability < 89 else act


@dataclass(frozen=True)
class Shard:
    """One rank's part of a layer, in which vLLM may have fused several. A stack's experts count as fused parts."""

    widths: tuple[int, ...]  # the output features of each fused part
    columns: range  # of K
    full_k: int
    dtype: torch.dtype  # the model's
    experts: int | None = None

    @property
    def n(self) -> int:
        return sum(self.widths)

    @property
    def k(self) -> int:
        return len(self.columns)

    def by_row(self, values: torch.Tensor) -> torch.Tensor:
        """From one value for each fused part, one for each row."""
        return torch.cat([value.expand(width) for value, width in zip(values.flatten(), self.widths, strict=True)])


@dataclass(frozen=True)
class Field:
    """A tensor of the checkpoint, and the dimensions along which vLLM fuses and splits it.

    Without an `output_dim` it is not split, and has a row for each fused part.
    """

    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    output_dim: int | None = None
    input_dim: int | None = None
    packed: int = 1  # the features that share an element along `output_dim`
    in_blocks: bool = False  # whether an element along `output_dim` covers a scale block

    def transposed(self) -> Self:
        dims = {name: None if dim is None else 1 - dim for name, dim in vars(self).items() if name.endswith("_dim")}
        return dataclasses.replace(self, shape=self.shape[::-1], **dims)  # type: ignore[arg-type]

    def of_stack(self, experts: int) -> Self:
        """With a leading E. Its `output_dim` and `input_dim` are then those of one expert."""
        shape = (size // experts if dim == (self.output_dim or 0) else size for dim, size in enumerate(self.shape))
        return dataclasses.replace(self, shape=(experts, *shape))

    def blank(self) -> torch.Tensor:
        """A scale that no file fills stays NaN, and is refused."""
        data = torch.zeros(self.shape, dtype=self.dtype)
        return data.fill_(torch.nan) if self.dtype.is_floating_point and "scale" in self.name else data


@dataclass(frozen=True)
class Storage:
    scheme: Scheme
    zeros: bool = False
    reordered: bool = False  # whether it has a group index, from activation order

    def fields(self, shard: Shard) -> list[Field]:
        raise NotImplementedError

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        """`act` is the scheme's or None."""
        raise NotImplementedError

    def check_values(self, tensors: Tensors) -> None:
        """Raise `ValueError` if the loaded tensors contradict the config, where `read` would not notice."""
        for name, index in tensors.items():
            if self.reordered and name.endswith(("g_idx", "group_index")) and (index != index[0]).any():
                raise ValueError("the layers that vLLM fuses must have one activation order, got several")

    def check(self, shard: Shard) -> None:
        """Raise `UnsupportedError` if vLLM's fusing or splitting would cut through a word or a scale."""
        self.shard_group(shard)
        if self.reordered and shard.experts is not None:
            raise UnsupportedError("qmm does not read experts in activation order")
        if shard.k < shard.full_k and shard.k % 32:
            raise UnsupportedError(f"a rank's part of K must be a multiple of 32, got {shard.k}")
        for field in self.fields(shard):
            widths, step = (shard.widths[:-1], BLOCK[0]) if field.in_blocks else (shard.widths, field.packed)
            if any(width % step for width in widths):
                raise UnsupportedError(f"{field.name} needs outputs in multiples of {step}, got {sorted({*widths})}")

    def shard_group(self, shard: Shard) -> GroupSize:
        """The group size on this rank, whose columns may cut groups in two or meet groups from all over K."""
        group = self.scheme.group_size
        if isinstance(group, str):
            return "channel"  # fused parts keep their own scales
        width = group_extent(group, shard.n, shard.full_k)[1]
        if shard.k == shard.full_k or not (self.reordered or shard.k % width):
            return group
        size = math.gcd(width, shard.k)
        if self.reordered:
            size = shard.k // ceil_div(shard.full_k, width) // _SMALLEST_GROUP * _SMALLEST_GROUP
        if group == BLOCK or FORMATS[self.scheme.format].scale != "float" or size == 0 or size % _SMALLEST_GROUP:
            raise UnsupportedError(f"a rank's {shard.k} columns of {shard.full_k} do not divide into groups of {width}")
        return size

    def _codes(self, name: str, dtype: torch.dtype, shard: Shard) -> Field:
        """[N, K] codes: a stream of bits in bytes or 32-bit words, or one to an element of their own dtype."""
        bits = self.scheme.bits if dtype in (torch.uint8, torch.int32) else 8
        return Field(name, dtype, (shard.n, ceil_div(shard.k * bits, 8 * dtype.itemsize)), 0, 1)

    def _groups(self, name: str, dtype: torch.dtype, shard: Shard, packed: int = 1) -> Field:
        """A tensor shaped like the scales. It is split along K only if each rank has whole groups of its own."""
        group = self.scheme.group_size
        if group == "tensor":
            return _by_part(name, dtype, shard)
        is_split = self.shard_group(shard) == group != "channel"
        rows, groups = scale_shape(group, shard.n, shard.k if is_split else shard.full_k)
        return Field(name, dtype, (rows // packed, groups), 0, 1 if is_split else None, packed, group == BLOCK)

    def _scale_dtype(self, shard: Shard) -> torch.dtype:
        kind = FORMATS[self.scheme.format]
        if kind.scale != "float":
            return torch.float8_e4m3fn if kind.scale == "e4m3" else torch.uint8
        return served_scale_dtype(self.scheme.format, self.scheme.group_size, shard.dtype)

    def _localised(self, shard: Shard, act: str | None, **fields: Any) -> dict[str, Any]:
        """The keywords of this rank's `Quantized`, from tensors that may have a row for each part or span all of K."""
        fields = {name: value for name, value in fields.items() if value is not None}
        group, old = self.shard_group(shard), self.scheme.group_size
        count = scale_shape(group, shard.n, shard.k)[1]
        for name in fields.keys() & set(GROUP_FIELDS):
            values = fields[name]
            if old == "tensor":
                fields[name] = shard.by_row(values)[:, None]
            elif self.reordered:  # the index keeps its numbers, and the groups past them are unused
                fields[name] = values[:, torch.arange(count, device=values.device).clamp_max(values.shape[1] - 1)]
            elif isinstance(old, int) and isinstance(group, int) and (group != old or values.shape[1] != count):
                starts = torch.arange(shard.columns.start, shard.columns.stop, group, device=values.device)
                fields[name] = values[:, starts // old]
        if (index := fields.get("group_index")) is not None:
            fields["group_index"] = index[0, shard.columns.start : shard.columns.stop]
        if (calibrated := fields.pop("act_scale", None)) is not None and act is not None:
            if shard.experts is not None:  # Calibration may never have reached some.
                calibrated = calibrated.nan_to_num(0, 0, 0)
            fields["act_scale"] = calibrated.max()  # the parts read one input, and the largest scale clips none
        return {"scales": None} | fields | {"group_size": group, "act": act}


def served_scale_dtype(format: str, group_size: GroupSize, dtype: torch.dtype) -> torch.dtype:
    """The dtype of another tool's float scales. Kernels round an integer group's scale to the model's dtype anyway."""
    return dtype if FORMATS[format].element.is_integer and isinstance(group_size, int) else torch.float32


def _by_part(name: str, dtype: torch.dtype, shard: Shard, size: int = 1) -> Field:
    return Field(name, dtype, (len(shard.widths), size))


@dataclass(frozen=True)
class Gptq(Storage):
    version: str = "gptq"
    loads_index: bool = True  # whether vLLM hands over `g_idx`, which files have even without activation order

    def fields(self, shard: Shard) -> list[Field]:
        by_column = (
            self._codes("qweight", torch.int32, shard),
            self._groups("scales", self._scale_dtype(shard), shard),
            self._groups("qzeros", torch.int32, shard, 32 // self.scheme.bits),
        )
        index = [_by_part("g_idx", torch.int32, shard, shard.full_k)] * self.loads_index
        return [field.transposed() for field in by_column] + index

    def check_values(self, tensors: Tensors) -> None:
        super().check_values(tensors)
        if not self.zeros and (tensors["qzeros"] != tensors["qzeros"][0, 0]).any():
            raise ValueError("sym is true, but the zero points differ")

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        zeros = gptq.unpack_zeros(tensors["qzeros"], self.scheme.bits, shard.n, self.version) if self.zeros else None
        index = tensors["g_idx"] if self.reordered else None
        fields = self._localised(shard, act, scales=tensors["scales"].T, zeros=zeros, group_index=index)
        return weight_from_bits(self.scheme.format, tensors["qweight"].T, shard.k, **fields)


@dataclass(frozen=True)
class Awq(Storage):
    def fields(self, shard: Shard) -> list[Field]:
        return [
            Field("qweight", torch.int32, (shard.k, shard.n // 8), 1, 0, 8),
            self._groups("scales", self._scale_dtype(shard), shard).transposed(),
            self._groups("qzeros", torch.int32, shard, 8).transposed(),
        ]

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        fields = self._localised(shard, act, scales=tensors["scales"].T, zeros=awq.unpack_words(tensors["qzeros"]))
        return awq.weight(tensors["qweight"], **fields)


@dataclass(frozen=True)
class CompressedTensors(Storage):
    packed: bool = True

    def fields(self, shard: Shard) -> list[Field]:
        scheme, element = self.scheme, FORMATS[self.scheme.format].element
        in_words = self.packed and element.is_integer
        fields = [
            self._codes("weight" + "_packed" * self.packed, torch.int32 if in_words else element.dtype, shard),
            self._groups("weight_scale", self._scale_dtype(shard), shard),
        ]
        fields += [_by_part("weight_shape", torch.int64, shard, 2)] * in_words
        if self.zeros and in_words:
            fields.append(self._groups("weight_zero_point", torch.int32, shard, 32 // scheme.bits))
        elif self.zeros:
            fields.append(self._groups("weight_zero_point", torch.int8, shard))
        fields += [_by_part("weight_g_idx", torch.int32, shard, shard.full_k)] * self.reordered
        fields += [_by_part("weight_global_scale", torch.float32, shard)] * (scheme.format == "nvfp4")
        act_scale = "input_global_scale" if scheme.act == "nvfp4" else "input_scale"
        return fields + [_by_part(act_scale, torch.float32, shard)] * scheme.calibrated

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        scales, zeros = tensors["weight_scale"], tensors.get("weight_zero_point")
        divisors = {name: 1 / value for name, value in tensors.items() if name.endswith("_global_scale")}
        fields = self._localised(
            shard,
            act,
            scales=scales,
            zeros=None if zeros is None else compressed_tensors.unpack_zeros(zeros, self.scheme.bits, scales.shape),
            global_scale=shard.by_row(divisors["weight_global_scale"]) if self.scheme.format == "nvfp4" else None,
            group_index=tensors.get("weight_g_idx"),
            act_scale=divisors.get("input_global_scale", tensors.get("input_scale")),
        )
        return weight_from_codes(self.scheme.format, tensors["weight" + "_packed" * self.packed], shard.k, **fields)


@dataclass(frozen=True)
class ModelOpt(Storage):
    """Also `quant_method: fp8`, which differs only in how it stores block scales."""

    block_scales: str = "weight_scale"
    has_unused_input_scale: bool = False

    def fields(self, shard: Shard) -> list[Field]:
        scheme = self.scheme
        scales = self._groups("weight_scale", self._scale_dtype(shard), shard)
        if scheme.group_size == "channel":
            scales = dataclasses.replace(scales, shape=(shard.n,))
        elif scheme.group_size == BLOCK and self.block_scales == "weight_scale":
            scales = dataclasses.replace(scales, shape=(scales.shape[0], 1, scales.shape[1], 1), input_dim=2)
        elif scheme.group_size == BLOCK:
            scales = dataclasses.replace(scales, name=self.block_scales)
        fields = [self._codes("weight", FORMATS[scheme.format].element.dtype, shard), scales]
        fields += [_by_part("weight_scale_2", torch.float32, shard)] * (scheme.format == "nvfp4")
        return fields + [_by_part("input_scale", torch.float32, shard)] * (
            scheme.calibrated or self.has_unused_input_scale
        )

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        scales = tensors[self.block_scales if self.scheme.group_size == BLOCK else "weight_scale"]
        fields = self._localised(
            shard,
            act,
            scales=scales.reshape(len(scales), -1),
            global_scale=shard.by_row(tensors["weight_scale_2"]) if self.scheme.format == "nvfp4" else None,
            act_scale=tensors.get("input_scale"),
        )
        return weight_from_codes(self.scheme.format, tensors["weight"], shard.k, **fields)


@dataclass(frozen=True)
class Native(Storage):
    """qmm's own format, in which floats are stored as their bits."""

    dtypes: tuple[tuple[str, str], ...] = ()  # of each field
    scaled_by_row: bool = False  # whether the global scale is

    @staticmethod
    def of(description: native.Description, scaled_by_row: bool) -> "Native":
        dtypes = description["tensors"]
        group = FORMATS[description["format"]].resolve_group_size(description["group_size"], "positions" in dtypes)
        scheme = Scheme(description["format"], group, description["act"], "act_scale" in dtypes)
        return Native(scheme, "zeros" in dtypes, "group_index" in dtypes, tuple(sorted(dtypes.items())), scaled_by_row)

    def _streams(self, k: int) -> dict[str, tuple[int, int]]:
        return native.streams(FORMATS[self.scheme.format], k, self.scheme.group_size, "positions" in dict(self.dtypes))

    def fields(self, shard: Shard) -> list[Field]:
        fields = [_by_part(native.DESCRIPTION, torch.uint8, shard, native.DESCRIPTION_BYTES)]
        for name, dtype in ((name, native.STORED_AS[dtype]) for name, dtype in self.dtypes):
            if name in ("codes", "positions"):
                fields.append(Field(name, dtype, (shard.n, packed_size(*self._streams(shard.k)[name])), 0, 1))
            elif name == "zeros" and self.scheme.group_size != "tensor":  # a rank's groups may start in mid-byte
                fields.append(Field(name, dtype, (shard.n, packed_size(*self._streams(shard.full_k)[name])), 0))
            elif name in GROUP_FIELDS:
                fields.append(self._groups(name, dtype, shard))
            elif name == "global_scale" and self.scaled_by_row:
                fields.append(Field(name, dtype, (shard.n,), 0))
            else:
                fields.append(_by_part(name, dtype, shard, shard.full_k if name == "group_index" else 1))
        return [dataclasses.replace(field, name=native.stored_name("weight", field.name)) for field in fields]

    def check_values(self, tensors: Tensors) -> None:
        super().check_values(tensors)
        for text in tensors[native.stored_name("weight", native.DESCRIPTION)]:
            if Native.of(native.decode_description(text), self.scaled_by_row) != self:
                raise ValueError("the loaded weight must be of the kind that the model was built for, got another")

    def read(self, tensors: Tensors, shard: Shard, act: str | None) -> Quantized:
        stored = {name: tensors[native.stored_name("weight", name)].view(getattr(torch, x)) for name, x in self.dtypes}
        codes, positions = stored.pop("codes"), stored.pop("positions", None)
        if self.zeros:
            stored["zeros"] = unpack_bits(stored["zeros"], *self._streams(shard.full_k)["zeros"][::-1])
        if "global_scale" in stored and not self.scaled_by_row:
            stored["global_scale"] = shard.by_row(stored["global_scale"])
        kind, fields = FORMATS[self.scheme.format], self._localised(shard, act, **stored)
        if positions is None:
            return weight_from_bits(kind.name, codes, shard.k, **fields)
        streams = self._streams(shard.k)
        codes, positions = (
            unpack_bits(codes, *streams["codes"][::-1]),
            unpack_bits(positions, *streams["positions"][::-1]),
        )
        codes = kept.join(codes, positions, kind, shard.k, fields.get("zeros"), fields["group_size"])
        return Quantized(kind.name, codes, sparse=True, **fields)
