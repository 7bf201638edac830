"""What quantized tensors stand for, and their product."""

import math

import torch

from qmm.chunks import row_chunks
from qmm.errors import FLOAT_DTYPES, check_choice, check_tensor, check_type
from qmm.formats import FORMATS, activation_group, group_extent
from qmm.layouts.packing import with_act
from qmm.reference.activations import quantize_activations
from qmm.tensors.activations import Activations
from qmm.tensors.quantized import Quantized

_DTYPES = (*FLOAT_DTYPES, torch.float64)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _weight_rows(q: Quantized, rows: slice) -> torch.Tensor:
    kind, wide = FORMATS[q.format], _widest(q.device)
    height, width = group_extent(q.group_size, q.shape[0], q.shape[1])
    row = torch.arange(rows.start, rows.stop, device=q.device) // height
    group = torch.arange(q.shape[1], device=q.device) // width if q.group_index is None else q.group_index
    w = kind.element.decode(q.codes[rows], None if q.zeros is None else q.zeros[row][:, group]).to(wide)
    if q.scales is not None:
        w = w * kind.decode_scales(q.scales[row])[:, group]
    if kind.rounded_to is not None:
        w = kind.rounded_to.nearest(w.float()).to(wide)
    if q.offsets is not None:
        w = w + q.offsets[row][:, group]
    if q.global_scale is not None:
        w = w * q.global_scale.expand(q.shape[0])[rows, None]
    return w


def _activation_values(a: Activations) -> torch.Tensor:
    kind, (codes, scales) = FORMATS[a.format], a._to_plain()
    x = kind.element.decode(codes).to(_widest(a.device))
    if scales is not None and a.group_size is not None:
        x = x * kind.decode_scales(scales)[:, torch.arange(a._k, device=a.device) // a.group_size]
    return (x * a._token_scales.reshape(-1, 1)).reshape(a.shape)


def dequantize(q: Quantized | Activations, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that `q` stands for."""
    check_choice("dtype", dtype, _DTYPES)
    if isinstance(q, Activations):
        return _activation_values(q).to(dtype)
    check_type("q", q, Quantized, "a qmm.Quantized or qmm.Activations")
    w = torch.empty(q.shape, dtype=dtype, device=q.device)
    for expert, matrix in enumerate(w) if w.ndim == 3 else [(None, w)]:
        for rows in row_chunks(*matrix.shape):
            matrix[rows] = _weight_rows(q if expert is None else q[expert], rows)
    return w


def matmul(
    a: torch.Tensor | Activations,
    q: Quantized,
    *,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
) -> torch.Tensor:
    """`a @ dequantize(q).T + bias`, computed in float64 where the device has it."""
    check_type("q", q, Quantized, "a qmm.Quantized")
    q._refuse_stack("matmul")
    check_choice("out_dtype", out_dtype, (None, *_DTYPES))
    q, (n, k), wide = with_act(q, act), q.shape, _widest(q.device)
    if not isinstance(a, Activations):
        check_tensor("a", a, _DTYPES, device=q.device)
        if q.act is not None and q.act != "none":
            a = quantize_activations(
                a, q.act, group_size=activation_group(q.act, q.group_size), global_scale=q.act_scale
            )
    if tuple(a.shape[-1:]) != (k,):
        raise ValueError(f"a must have shape [..., {k}] to match the weight, got {list(a.shape)}")
    if bias is not None:
        check_tensor("bias", bias, _DTYPES, shape=(n,), device=q.device)
    x = _activation_values(a) if isinstance(a, Activations) else a.to(wide)
    out = torch.empty((*a.shape[:-1], n), dtype=out_dtype or a.dtype, device=q.device)
    for rows in row_chunks(n, max(k, math.prod(a.shape[:-1]))):
        y = x @ _weight_rows(q, rows).T
        out[..., rows] = y if bias is None else y + bias[rows]
    return out
