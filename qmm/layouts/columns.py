"""`group_index` as a reordering of K, after which groups are runs again.

Groups of their nominal size are simply sorted. Otherwise each is padded to runs of 16, within a bound that depends on
the shape alone; the source of a padding column is K, which stands for a column of zeros. Each expert of a
stack has its own order.
"""

import dataclasses

import torch
import torch.nn.functional as F

from qmm.formats import scale_shape
from qmm.tensors.packed import Spec
from qmm.tensors.quantized import Quantized

_RUN = 16


def describe_index(q: Quantized) -> str | None:
    if q.group_index is None:
        return None
    assert isinstance(q.group_size, int)
    nominal = torch.arange(q.shape[-1], device=q.device) // q.group_size
    return "even" if q.codes.is_meta or (q.group_index.sort().values == nominal).all() else "uneven"


def sorted_spec(spec: Spec) -> Spec:
    """The weight that the kernels see."""
    if spec.group_index is None:
        return spec
    if spec.group_index == "uneven":
        spec = dataclasses.replace(spec, k=_RUN * (spec.k // _RUN + _group_count(spec)), group_size=_RUN)
    return dataclasses.replace(spec, group_index=None)


def _group_count(spec: Spec) -> int:
    return scale_shape(spec.group_size, spec.n, spec.k)[1]


def _runs(group_index: torch.Tensor, spec: Spec) -> tuple[torch.Tensor, torch.Tensor]:
    """Each group's size and first run. An empty group takes a run too, which keeps its scale."""
    sizes = group_index.new_zeros((*group_index.shape[:-1], _group_count(spec)))
    sizes.scatter_add_(-1, group_index.long(), torch.ones_like(group_index))
    runs = sizes // _RUN + 1
    return sizes, runs.cumsum(-1) - runs


def select_columns(x: torch.Tensor, columns: torch.Tensor) -> torch.Tensor:
    """`columns` is one list for all of `x`, or has a list for each index of its first dimension."""
    if columns.ndim == 1:
        return x.index_select(-1, columns)
    index = columns.long() if x.ndim == 2 else columns.long()[:, None]
    return x.gather(-1, index.expand(*x.shape[:-1], -1))


def gather_columns(x: torch.Tensor, columns: torch.Tensor, zero: int = 0) -> torch.Tensor:
    if columns.shape[-1] != x.shape[-1]:
        x = F.pad(x, (0, 1), value=zero)
    return select_columns(x, columns)


def restore_columns(x: torch.Tensor, columns: torch.Tensor, k: int) -> torch.Tensor:
    """The inverse of `gather_columns`."""
    return select_columns(x, columns.argsort()[..., :k])


def _select_groups(q: Quantized, groups: torch.Tensor) -> dict[str, torch.Tensor]:
    return {name: select_columns(values, groups) for name, values in q._group_tensors().items()}


def sort_columns(q: Quantized, spec: Spec) -> tuple[Quantized, torch.Tensor]:
    """The weight with its columns in group order, and the source of each."""
    assert q.group_index is not None
    group, columns = q.group_index.contiguous().sort(stable=True)
    inner, fields, experts = sorted_spec(spec), {}, spec.shape[:-2]
    if spec.group_index == "uneven":
        sizes, firsts = _runs(q.group_index, spec)
        gaps = _RUN * firsts - (sizes.cumsum(-1) - sizes)
        place = select_columns(gaps, group) + torch.arange(spec.k, device=q.device)
        columns = columns.new_full((*experts, inner.k), spec.k).scatter_(-1, place, columns)
        runs = torch.arange(inner.k // _RUN, device=q.device).repeat(*experts, 1)
        fields = _select_groups(q, torch.searchsorted(firsts, runs, right=True) - 1)
    codes = gather_columns(q.codes, columns, spec.kind.element.zero_code)
    if "zeros" in fields:
        codes = torch.where(columns[..., None, :] == spec.k, fields["zeros"].repeat_interleave(_RUN, -1), codes)
    fields |= {"codes": codes}
    return q._replace(group_index=None, group_size=inner.group_size, _shape=inner.shape, **fields), columns.int()


def unsort_columns(q: Quantized, spec: Spec, columns: torch.Tensor, group_index: torch.Tensor) -> Quantized:
    fields = _select_groups(q, _runs(group_index, spec)[1]) if spec.group_index == "uneven" else {}
    fields |= {"codes": restore_columns(q.codes, columns, spec.k), "group_index": group_index.clone()}
    return q._replace(group_size=spec.group_size, _shape=spec.shape, **fields)
