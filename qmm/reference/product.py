"""What quantized tensors stand for, and their product."""

import math

import torch

from qmm.epilogue import PLAIN, Epilogue, apply, width
from qmm.errors import FLOAT_DTYPES, check_choice, check_tensor, check_type
from qmm.formats import FORMATS, activation_group, group_extent
from qmm.layouts.columns import select_columns
from qmm.layouts.packing import with_act
from qmm.quantization.activations import quantize_activations
from qmm.tensors.activations import Activations
from qmm.tensors.chunks import stack_chunks
from qmm.tensors.quantized import Quantized
from qmm.tensors.routing import check_rows, row_ranges

_DTYPES = (*FLOAT_DTYPES, torch.float64)


def _widest(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def _weight_rows(q: Quantized, rows: slice) -> torch.Tensor:
    kind, wide = FORMATS[q.format], _widest(q.device)
    height, width = group_extent(q.group_size, *q.shape[-2:])
    row = torch.arange(rows.start, rows.stop, device=q.device) // height
    group = torch.arange(q.shape[-1], device=q.device) // width if q.group_index is None else q.group_index
    zeros = None if q.zeros is None else select_columns(q.zeros[..., row, :], group)
    w = kind.element.decode(q.codes[..., rows, :], zeros).to(wide)
    if q.scales is not None:
        w = w * select_columns(kind.decode_scales(q.scales[..., row, :]), group)
    if kind.rounded_to is not None:
        w = kind.rounded_to.nearest(w.float()).to(wide)
    if q.offsets is not None:
        w = w + select_columns(q.offsets[..., row, :], group)
    if q.global_scale is not None:
        w = w * q.global_scale.expand(q.shape[:-1])[..., rows, None]
    return w


def widened(a: torch.Tensor | Activations) -> torch.Tensor:
    """The values of `a`, in the dtype that products are computed in."""
    if not isinstance(a, Activations):
        return a.to(_widest(a.device))
    return (a._group_values(_widest(a.device)) * a._token_scales.reshape(-1, 1)).reshape(a.shape)


def dequantize(q: Quantized | Activations, dtype: torch.dtype = torch.float32) -> torch.Tensor:
    """The values that `q` stands for."""
    check_choice("dtype", dtype, _DTYPES)
    if isinstance(q, Activations):
        return widened(q).to(dtype)
    check_type("q", q, Quantized, "a qmm.Quantized or qmm.Activations")
    w = torch.empty(q.shape, dtype=dtype, device=q.device)
    stack = w if w.ndim == 3 else w[None]
    for experts, rows in stack_chunks(*w.shape[:-2] or (1,), *w.shape[-2:]):
        stack[experts, rows] = _weight_rows(q._experts(experts), rows)
    return w


def _check(a: torch.Tensor | Activations, q: Quantized, bias: torch.Tensor | None, dtype: torch.dtype | None) -> None:
    check_type("q", q, Quantized, "a qmm.Quantized")
    check_choice("out_dtype", dtype, (None, *_DTYPES))
    if not isinstance(a, Activations):
        check_tensor("a", a, _DTYPES, device=q.device)
    if tuple(a.shape[-1:]) != (q.shape[-1],):
        raise ValueError(f"a must have shape [..., {q.shape[-1]}] to match the weight, got {list(a.shape)}")
    if bias is not None:
        check_tensor("bias", bias, _DTYPES, shape=tuple(q.shape[:-1]), device=q.device)


def _fused(y: torch.Tensor, epilogue: Epilogue | None, residual: torch.Tensor | None) -> torch.Tensor:
    check_type("epilogue", epilogue := epilogue or PLAIN, Epilogue, "a qmm.Epilogue or None")
    shape = (*y.shape[:-1], width(epilogue, y.shape[-1]))
    if residual is not None:
        check_tensor("residual", residual, _DTYPES, shape=shape, device=y.device)
    return apply(epilogue, y, residual)


def matmul(
    a: torch.Tensor | Activations,
    q: Quantized,
    *,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """`epilogue(a @ dequantize(q).T + bias) + residual`, in float64 where the device has it.

    A stack takes `a` of [E, M, K].
    """
    _check(a, q, bias, out_dtype)
    if epilogue is not None or residual is not None:
        y = matmul(a, q, bias=bias, act=act, out_dtype=_widest(q.device))
        return _fused(y, epilogue, residual).to(out_dtype or a.dtype)
    check_rows(a.shape, q.shape, None, q.device)
    q, (n, k) = with_act(q, act), q.shape[-2:]
    if isinstance(a, torch.Tensor) and q.act is not None and q.act != "none":
        group, scale = activation_group(q.act, q.group_size, q.format if q.sparse else None), q.act_scale
        scale = scale[:, None].expand(a.shape[:-1]) if scale is not None and scale.ndim else scale
        a = quantize_activations(a, q.act, group_size=group, global_scale=scale)
    x, out = widened(a), torch.empty((*a.shape[:-1], n), dtype=out_dtype or a.dtype, device=q.device)
    bias = bias[:, None] if bias is not None and bias.ndim == 2 else bias
    for _, rows in stack_chunks(1, n, max(k * math.prod(q.shape[:-2]), math.prod(a.shape[:-1]))):
        y = x @ _weight_rows(q, rows).mT
        out[..., rows] = y if bias is None else y + bias[..., rows]
    return out


def grouped_matmul(
    a: torch.Tensor | Activations,
    q: Quantized,
    ends: torch.Tensor,
    *,
    bias: torch.Tensor | None = None,
    act: str | None = None,
    out_dtype: torch.dtype | None = None,
    epilogue: Epilogue | None = None,
    residual: torch.Tensor | None = None,
) -> torch.Tensor:
    """Rows `ends[e - 1]:ends[e]` of `a` times expert `e`, and zeros for the rest. It refuses `ends` that are not so."""
    _check(a, q, bias, out_dtype)
    if epilogue is not None or residual is not None:
        y = grouped_matmul(a, q, ends, bias=bias, act=act, out_dtype=_widest(q.device))
        return _fused(y, epilogue, residual).to(out_dtype or a.dtype)
    check_type("ends", ends, torch.Tensor, "a torch.Tensor")
    check_rows(a.shape, q.shape, ends, q.device)
    q, x = (with_act(q, act), a) if isinstance(a, torch.Tensor) else (with_act(q, "none"), widened(a))
    out = torch.zeros((len(x), q.shape[1]), dtype=out_dtype or a.dtype, device=q.device)
    for expert, rows in enumerate(row_ranges(ends, len(x))):
        if rows.stop > rows.start:
            out[rows] = matmul(x[rows], q[expert], bias=None if bias is None else bias[expert], out_dtype=out.dtype)
    return out
