"""A quantized weight in its plain, portable form."""

import operator
from typing import Self, SupportsIndex

import torch

from qmm.errors import FLOAT_DTYPES, check_finite, check_range, check_tensor
from qmm.formats import GroupSize, check_act, scale_shape, weight_format
from qmm.tensors import checks
from qmm.tensors.bundle import Bundle
from qmm.tensors.sparsity import as_sparse_codes

GROUP_FIELDS = ("scales", "zeros", "offsets")  # those with a value for each group


class Quantized(Bundle):
    """`w[n,k] = ((element(codes[n,k]) - zeros[n,g]) * scales[n,g] + offsets[n,g]) * global_scale[n]`.

    `g` is `k // group_size`, or `group_index[k]`. `act` names the format that activations are quantized to,
    and `act_scale` is their calibrated scale. A stack of experts, [E, N, K], adds a leading E to every tensor
    but a scalar, and `q[e]` is one expert. A `sparse` weight has zeros in two of every four columns, or for FP4 in
    two of every four aligned pairs.
    """

    _tensor_fields = ("codes", "scales", "zeros", "offsets", "global_scale", "group_index", "act_scale")
    _static_fields = ("format", "group_size", "sparse", "act", "_shape")
    sparse = False  # for pickles from before the attribute
    _codes_per_byte = 1

    def __init__(
        self,
        format: str,
        codes: torch.Tensor,
        scales: torch.Tensor | None,
        *,
        group_size: GroupSize | None = None,
        zeros: torch.Tensor | None = None,
        offsets: torch.Tensor | None = None,
        global_scale: torch.Tensor | float | None = None,
        group_index: torch.Tensor | None = None,
        sparse: bool = False,
        act: str | None = None,
        act_scale: torch.Tensor | float | None = None,
    ) -> None:
        kind = weight_format(format)
        check_act(act)
        self.format, self.act, self.group_size = format, act, kind.resolve_group_size(group_size, sparse)
        self.sparse = sparse
        if sparse and (offsets is not None or group_index is not None):
            name = "group_index" if offsets is None else "offsets"
            raise ValueError(f"{name} must be None with sparse=True, got a tensor")
        if isinstance(codes, torch.Tensor):
            checks.check_weight_shape("codes", codes.shape)
        is_paired = self._codes_per_byte == 2  # Then any byte is sound, since every nibble is a code.
        self.codes = check_tensor("codes", codes, (torch.uint8,)) if is_paired else checks.as_codes(codes, kind.element)
        *experts, n, k = self._shape = (*codes.shape[:-1], codes.shape[-1] * self._codes_per_byte)
        shape, device = (*experts, *scale_shape(self.group_size, n, k)), codes.device
        self.scales = None if scales is None else checks.as_scales(scales, kind, shape, device)

        if (zeros is not None or offsets is not None) and not kind.has_zeros:
            raise ValueError(f"zeros and offsets exist for int4 and int8 only, got them with {format}")
        if zeros is not None:
            if codes.dtype == torch.int8:
                raise ValueError("zeros need unsigned codes of dtype torch.uint8, got torch.int8")
            check_tensor("zeros", zeros, checks.INTEGER_DTYPES, shape=shape, device=device)
            check_range("zeros", zeros, 0, 2**kind.element.bits - 1)
            zeros = zeros.to(torch.uint8)
        if offsets is not None:
            offsets = check_tensor("offsets", offsets, FLOAT_DTYPES, shape=shape, device=device).detach()
            check_finite("offsets", offsets)
        if global_scale is not None:
            global_scale = checks.as_global_scale(global_scale, device, (*experts, n))
            check_finite("global_scale", global_scale)
        if group_index is not None:
            if kind.scale != "float" or not isinstance(self.group_size, int):
                raise ValueError(
                    "group_index needs float scales in groups along K, "
                    f"got {format} with group_size={self.group_size!r}"
                )
            check_tensor("group_index", group_index, checks.INTEGER_DTYPES, shape=(*experts, k), device=device)
            check_range("group_index", group_index, 0, shape[-1] - 1)
            group_index = group_index.int()
        if act_scale is not None:
            act_scale = checks.as_multiplier("act_scale", act_scale, device, tuple(experts))
            checks.check_positive("act_scale", act_scale)
        if sparse:
            self.codes = as_sparse_codes(self.codes, kind, zeros, self.group_size)
        self.zeros, self.offsets, self.group_index = zeros, offsets, group_index
        self.global_scale, self.act_scale = global_scale, act_scale

    def _widened(self) -> "Quantized":
        """The same weight with one code to a byte."""
        return self

    @property
    def shape(self) -> torch.Size:
        return torch.Size(self._shape)

    def __getitem__(self, expert: SupportsIndex) -> Self:
        """One expert of a stack, as views of its tensors."""
        if len(self._shape) != 3:
            raise TypeError(f"only a stack of experts, [E, N, K], can be indexed, got shape {list(self._shape)}")
        if not isinstance(expert, SupportsIndex):
            raise TypeError(f"expert must be an integer, got {type(expert).__name__}")
        index, count = operator.index(expert), self._shape[0]
        if not -count <= index < count:
            raise IndexError(f"expert must lie in 0..{count - 1}, got {index}")
        fields = {name: tensor[index] for name, tensor in self._tensors().items() if tensor.ndim}
        if "global_scale" in fields:
            fields["global_scale"] = fields["global_scale"].squeeze(0)
        return self._replace(_shape=self._shape[1:], **fields)

    def _group_tensors(self) -> dict[str, torch.Tensor]:
        return {name: tensor for name, tensor in self._tensors().items() if name in GROUP_FIELDS}

    def _experts(self, experts: slice) -> Self:
        """Some of a stack, as views. A single weight counts as a stack of one."""
        index = experts if len(self._shape) == 3 else None
        fields = {name: tensor[index] for name, tensor in self._tensors().items() if tensor.ndim}
        return self._replace(_shape=(*fields["codes"].shape[:-1], self._shape[-1]), **fields)

    def _summary(self) -> dict[str, object]:
        extras = [name for name in self._tensors() if name not in ("codes", "scales")]
        main = {"format": self.format, "shape": list(self._shape), "group_size": self.group_size, "act": self.act}
        return main | {"sparse": self.sparse or None, "has": extras or None}
