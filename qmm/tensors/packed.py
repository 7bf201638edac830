"""A weight as the kernels read it. The layouts themselves are in `qmm.layouts`."""

import dataclasses
import functools
import json
from dataclasses import dataclass
from typing import Self

import torch

from qmm.formats import FORMATS, Format, GroupSize, weight_format
from qmm.tensors.bundle import Bundle, Device
from qmm.tensors.torch_compat import mark_static


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


@dataclass(frozen=True)
class Spec:
    """Everything about a weight but its values. The packed layout follows from this alone."""

    format: str
    n: int
    k: int
    group_size: GroupSize
    scale_dtype: str | None
    zeros: bool = False
    offset_dtype: str | None = None
    global_scale: str | None = None  # "scalar", "rows", or "experts" for [E, 1]
    group_index: str | None = None  # "even" if every group has its nominal size, else "uneven"
    act: str | None = None
    act_scale: str | None = None  # "scalar" or "experts"
    sparse: bool = False
    experts: int | None = None  # E, for a stack

    @staticmethod
    def usual(
        format: str,
        n: int,
        k: int,
        group_size: GroupSize | None,
        dtype: torch.dtype,
        act: str | None,
        sparse: bool = False,
        experts: int | None = None,
    ) -> "Spec":
        """As `quantize` makes it from a weight of `dtype`, as far as a kernel can tell."""
        kind = weight_format(format)
        group = kind.resolve_group_size(group_size, sparse)
        if experts is not None and (type(experts) is not int or experts < 1):
            raise ValueError(f"experts must be a positive integer or None, got {experts!r}")
        scales = torch.uint8 if kind.scale != "float" else dtype if isinstance(group, int) else torch.float32
        return Spec(format, n, k, group, dtype_name(scales), act=act, sparse=sparse, experts=experts)

    @property
    def shape(self) -> tuple[int, ...]:
        return (self.n, self.k) if self.experts is None else (self.experts, self.n, self.k)

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @functools.cached_property
    def key(self) -> str:
        """A string, because that is static under torch.compile, fits an op's schema and hashes once."""
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(key: str) -> "Spec":
        format, n, k, group_size, *rest = json.loads(key)
        return Spec(format, n, k, tuple(group_size) if isinstance(group_size, list) else group_size, *rest)

    def difference(self, other: "Spec") -> str:
        """The fields that differ, with both values, for a message."""
        ours, theirs = dataclasses.asdict(self), dataclasses.asdict(other)
        return ", ".join(f"{name} {ours[name]!r} and {theirs[name]!r}" for name in ours if ours[name] != theirs[name])


class _Half(Bundle):
    """One of the two results of `pack`."""

    _static_fields = ("_key",)
    _key: str

    @property
    def _spec(self) -> Spec:
        return Spec.parse(self._key)

    def _static(self) -> Self:
        """Tell torch.compile that no size varies, or it would tie M to any that happens to equal it at first."""
        for tensor in self._tensors().values():
            mark_static(tensor)
        return self

    def to(self, device: Device) -> Self:
        return super().to(device)._static()

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def shape(self) -> torch.Size:
        """The weight's [N, K], or a stack's [E, N, K]."""
        return torch.Size(self._spec.shape)

    def _summary(self) -> dict[str, object]:
        spec = self._spec
        main = {"format": spec.format, "shape": list(spec.shape), "group_size": spec.group_size, "act": spec.act}
        return main | {"sparse": spec.sparse or None}


class Packed(_Half):
    """A weight's codes in kernel order; made by `pack`."""

    _tensor_fields = ("_words",)
    _words: torch.Tensor


class Scales(_Half):
    """Everything else of a packed weight; made by `pack`."""

    _tensor_fields = ("_groups", "_rows", "_foldable", "_columns", "_group_index", "_act_scale")
    _groups: torch.Tensor  # layouts.groups
    _rows: torch.Tensor  # layouts.rows
    _foldable: torch.Tensor  # layouts.rows
    _columns: torch.Tensor | None  # layouts.columns
    _group_index: torch.Tensor | None
    _act_scale: torch.Tensor | None
