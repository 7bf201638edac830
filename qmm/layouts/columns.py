"""`group_index` as a reordering of K, after which groups are runs again.

Groups of their nominal size are simply sorted. Otherwise each is padded to runs of 16, within a bound that depends on
the shape alone; the source of a padding column is K, which stands for a column of zeros.
"""

import dataclasses

import torch
import torch.nn.functional as F

from qmm.formats import scale_shape
from qmm.tensors.packed import Spec
from qmm.tensors.quantized import Quantized

_RUN = 16
_GROUP_FIELDS = ("scales", "zeros", "offsets")


def describe_index(q: Quantized) -> str | None:
    if q.group_index is None:
        return None
    assert isinstance(q.group_size, int)
    nominal = torch.arange(q.shape[1], device=q.device) // q.group_size
    return "even" if q.codes.is_meta or torch.equal(q.group_index.sort().values.long(), nominal) else "uneven"


def sorted_spec(spec: Spec) -> Spec:
    """The weight that the kernels see."""
    if spec.group_index == "uneven":
        spec = dataclasses.replace(spec, k=_RUN * (spec.k // _RUN + _group_count(spec)), group_size=_RUN)
    return dataclasses.replace(spec, group_index=None)


def _group_count(spec: Spec) -> int:
    return scale_shape(spec.group_size, spec.n, spec.k)[1]


def _runs(group_index: torch.Tensor, spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's size and first run. An empty group takes a run too, which keeps its scale."""
    sizes = group_index.new_zeros(_group_count(spec)).index_add_(0, group_index, torch.ones_like(group_index))
    runs = sizes // _RUN + 1
    return sizes, runs.cumsum(0) - runs


def gather_columns(x: torch.Tensor, columns: torch.Tensor, zero: int = 0) -> torch.Tensor:
    if columns.numel() != x.shape[1]:
        x = F.pad(x, (0, 1), value=zero)
    return x.index_select(1, columns)


def sort_columns(q: Quantized, spec: Spec) -> tuple[Quantized, torch.Tensor]:
    """The weight with its columns in group order, and the source of each."""
    assert q.group_index is not None
    group, columns = q.group_index.sort(stable=True)
    inner, fields = sorted_spec(spec), {}
    if spec.group_index == "uneven":
        sizes, firsts = _runs(q.group_index, spec)
        place = (_RUN * firsts - (sizes.cumsum(0) - sizes))[group] + torch.arange(spec.k, device=q.device)
        columns = columns.new_full((inner.k,), spec.k).index_copy_(0, place, columns)
        owner = torch.bucketize(torch.arange(inner.k // _RUN, device=q.device), firsts, right=True) - 1
        fields = {name: values[:, owner] for name, values in q._tensors().items() if name in _GROUP_FIELDS}
    codes = gather_columns(q.codes, columns, spec.kind.element.zero_code)
    if "zeros" in fields:
        codes = torch.where(columns == spec.k, fields["zeros"].repeat_interleave(_RUN, 1), codes)
    return q._replace(codes=codes, group_index=None, group_size=inner.group_size, **fields), columns.int()


def unsort_columns(q: Quantized, spec: Spec, columns: torch.Tensor, group_index: torch.Tensor) -> Quantized:
    fields = {}
    if spec.group_index == "uneven":
        firsts = _runs(group_index, spec)[1]
        fields = {name: values[:, firsts] for name, values in q._tensors().items() if name in _GROUP_FIELDS}
    codes = q.codes.index_select(1, columns.argsort()[: spec.k])
    shape = (spec.n, spec.k)
    return q._replace(codes=codes, group_index=group_index.clone(), group_size=spec.group_size, _shape=shape, **fields)
