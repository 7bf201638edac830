"""A weight as the kernels read it. The layouts themselves are in `qmm.layouts`."""

import dataclasses
import functools
import json
from dataclasses import dataclass

import torch

from qmm.formats import FORMATS, Format, GroupSize
from qmm.tensors.bundle import Bundle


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
    global_scale: str | None = None  # "scalar" or "rows"
    group_index: str | None = None  # "even" if every group has its nominal size, else "uneven"
    act: str | None = None
    act_scale: bool = False

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @property
    def key(self) -> str:
        """A string, because that is static under torch.compile, fits an op's schema and hashes once."""
        return json.dumps(dataclasses.astuple(self))

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def parse(key: str) -> "Spec":
        format, n, k, group_size, *rest = json.loads(key)
        return Spec(format, n, k, tuple(group_size) if isinstance(group_size, list) else group_size, *rest)


class _Half(Bundle):
    """One of the two results of `pack`."""

    _static_fields = ("_key",)
    _key: str

    @property
    def _spec(self) -> Spec:
        return Spec.parse(self._key)

    @property
    def format(self) -> str:
        return self._spec.format

    @property
    def shape(self) -> torch.Size:
        """The weight's [N, K]."""
        return torch.Size((self._spec.n, self._spec.k))

    def _summary(self) -> dict[str, object]:
        spec = self._spec
        return {"format": spec.format, "shape": [spec.n, spec.k], "group_size": spec.group_size, "act": spec.act}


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
