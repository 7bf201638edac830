"""A weight's values and codes: from a Triton kernel on a GPU, and otherwise from the reference."""

import torch

from qmm import backends, reference
from qmm.backends.base import Target
from qmm.backends.triton import weights
from qmm.errors import FLOAT_DTYPES
from qmm.layouts import packing
from qmm.layouts.columns import restore_columns
from qmm.tensors.activations import Activations
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.quantized import Quantized
from qmm.tensors.torch_compat import is_observed

_FEWEST_WEIGHTS = 1 << 20  # that are worth compiling a kernel for, where it is used only now and then


def has_kernels(device: torch.device, backend: str | None) -> bool:
    name, target = backends.requested(backend), Target.of(device)
    if name == "reference" or not (target.is_gpu or name == "triton"):
        return False
    if (reason := backends.get("dequantize").unavailable(target)) is not None:
        backends.warn_of_reference(target, reason)
    return reason is None


def _takes_kernel(codes: torch.Tensor, shape: torch.Size) -> bool:
    return not is_observed(codes) and shape.numel() >= _FEWEST_WEIGHTS and has_kernels(codes.device, None)


def dequantize(q: Quantized | Activations, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that `q` stands for."""
    if type(q) is Quantized and dtype in FLOAT_DTYPES and _takes_kernel(q.codes, q.shape):
        return weights.from_codes(q, dtype)
    return reference.dequantize(q, dtype)


def unpack(b_packed: Packed, scales: Scales) -> Quantized:
    """The exact inverse of `pack`."""
    packing.check_pair(b_packed, scales)
    if not _takes_kernel(b_packed._words, b_packed.shape):
        return packing.unpack(b_packed, scales)
    return packing.unpack(b_packed, scales, weights.from_packed(b_packed, scales, torch.uint8).contiguous())


def values(b_packed: Packed, scales: Scales, dtype: torch.dtype) -> torch.Tensor:
    """A packed weight in floats."""
    if dtype not in FLOAT_DTYPES or not has_kernels(b_packed.device, None):
        return reference.dequantize(packing.unpack(b_packed, scales), dtype)
    w, columns = weights.from_packed(b_packed, scales, dtype), scales._columns
    return w.contiguous() if columns is None else restore_columns(w, columns, b_packed.shape[-1])
