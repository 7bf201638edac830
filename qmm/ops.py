"""The products as torch operators, for autograd, torch.compile and every other kind of tracing."""

from typing import Any

import torch

from qmm import backends, dispatch, reference
from qmm.layouts.packing import unpack
from qmm.tensors.activations import Activations, empty_activations
from qmm.tensors.packed import Packed, Scales, Spec

_WEIGHT = (
    "Tensor words, Tensor groups, Tensor rows, Tensor foldable, "
    "Tensor? columns, Tensor? group_index, Tensor? act_scale, str key"
)
_OPTIONS = "ScalarType out_dtype, str? backend, str config"
_QUANTIZED = "Tensor codes, Tensor token_scales, Tensor? group_scales, str format, int group_size, SymInt k"
_WEIGHT_ARGUMENTS = 8

_library = torch.library.Library("qmm", "DEF")


def weight_arguments(b_packed: Packed, scales: Scales) -> tuple[Any, ...]:
    always = (b_packed._words, scales._groups, scales._rows, scales._foldable)
    return (*always, scales._columns, scales._group_index, scales._act_scale, b_packed._key)


def _weight(arguments: tuple[Any, ...]) -> tuple[Packed, Scales]:
    words, *tensors, key = arguments
    return Packed._build(_key=key, _words=words), Scales._build(
        _key=key, **dict(zip(Scales._tensor_fields, tensors, strict=True))
    )


def _matmul(a: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    act, out_dtype, backend, config = rest[_WEIGHT_ARGUMENTS:]
    b_packed, scales = _weight(rest[:_WEIGHT_ARGUMENTS])
    return dispatch.run(a, b_packed, scales, bias, act, None, out_dtype, backend, config)


def _matmul_shape(a: torch.Tensor, bias: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    spec, (act, out_dtype, backend, _) = Spec.parse(rest[_WEIGHT_ARGUMENTS - 1]), rest[_WEIGHT_ARGUMENTS:]
    dispatch.check_operands(a, spec, rest[0].device, bias)
    dispatch.resolve_act(spec, act, None)
    backends.requested(backend)
    return a.new_empty((*a.shape[:-1], spec.n), dtype=out_dtype)


def _activations(
    codes: torch.Tensor, token_scales: torch.Tensor, group_scales: Any, format: str, group: int, k: int
) -> Activations:
    tensors = {"_codes": codes, "_token_scales": token_scales, "_group_scales": group_scales}
    return Activations._build(format=format, group_size=group or None, dtype=torch.bfloat16, _k=k, **tensors)


def _matmul_quantized(bias: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    (b_packed, scales), (*parts, out_dtype, backend, config) = (
        _weight(rest[:_WEIGHT_ARGUMENTS]),
        rest[_WEIGHT_ARGUMENTS:],
    )
    return dispatch.run(_activations(*parts), b_packed, scales, bias, None, None, out_dtype, backend, config)


def _matmul_quantized_shape(bias: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    key, (*parts, out_dtype, _, _) = rest[_WEIGHT_ARGUMENTS - 1], rest[_WEIGHT_ARGUMENTS:]
    a = _activations(*parts)
    dispatch.check_operands(a, Spec.parse(key), rest[0].device, bias)
    return a._codes.new_empty((*a.shape[:-1], Spec.parse(key).n), dtype=out_dtype)


def _dequantize(dtype: torch.dtype, *weight: Any) -> torch.Tensor:
    return reference.dequantize(unpack(*_weight(weight)), dtype)


def _dequantize_shape(dtype: torch.dtype, *weight: Any) -> torch.Tensor:
    spec, words = Spec.parse(weight[-1]), weight[0]
    return words.new_empty((spec.n, spec.k), dtype=dtype)  # type: ignore[no-any-return]


def _quantize(a: torch.Tensor, format: str, group: int, scale: torch.Tensor | None) -> list[torch.Tensor]:
    return list(
        dispatch.quantize_activations(a, format, group or None, scale, backends.requested(None))._tensors().values()
    )


def _quantize_shape(a: torch.Tensor, format: str, group: int, scale: torch.Tensor | None) -> list[torch.Tensor]:
    return list(empty_activations(a, format, group or None)._tensors().values())


def _bias_gradient(grad: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    return grad.reshape(-1, grad.shape[-1]).sum(0, dtype=torch.float32).to(dtype)


def _save_matmul(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    a, bias, *tensors, ctx.key = inputs[: 2 + _WEIGHT_ARGUMENTS]
    ctx.dtype, ctx.bias_dtype = a.dtype, None if bias is None else bias.dtype
    ctx.save_for_backward(*tensors)


def _matmul_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    gradients: list[torch.Tensor | None] = [None] * len(ctx.needs_input_grad)
    if ctx.needs_input_grad[0]:
        dtype = torch.bfloat16 if ctx.dtype == torch.bfloat16 else torch.float32  # fp16 cannot hold every weight
        gradients[0] = (grad.to(dtype) @ torch.ops.qmm.dequantize(dtype, *ctx.saved_tensors, ctx.key)).to(ctx.dtype)
    if ctx.needs_input_grad[1]:
        gradients[1] = _bias_gradient(grad, ctx.bias_dtype)
    return tuple(gradients)


def _save_matmul_quantized(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.bias_dtype = None if inputs[0] is None else inputs[0].dtype


def _matmul_quantized_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return (
        _bias_gradient(grad, ctx.bias_dtype) if ctx.needs_input_grad[0] else None,
        *[None] * (len(ctx.needs_input_grad) - 1),
    )


for _schema, _real, _shape in (
    (f"matmul(Tensor a, Tensor? bias, {_WEIGHT}, str? act, {_OPTIONS}) -> Tensor", _matmul, _matmul_shape),
    (
        f"matmul_quantized(Tensor? bias, {_WEIGHT}, {_QUANTIZED}, {_OPTIONS}) -> Tensor",
        _matmul_quantized,
        _matmul_quantized_shape,
    ),
    (f"dequantize(ScalarType dtype, {_WEIGHT}) -> Tensor", _dequantize, _dequantize_shape),
    (
        "quantize_activations(Tensor a, str format, int group_size, Tensor? scale) -> Tensor[]",
        _quantize,
        _quantize_shape,
    ),
):
    _name = _library.define(_schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(_name, _real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qmm::{_name}", _shape, lib=_library)
torch.library.register_autograd("qmm::matmul", _matmul_backward, setup_context=_save_matmul, lib=_library)
torch.library.register_autograd(
    "qmm::matmul_quantized", _matmul_quantized_backward, setup_context=_save_matmul_quantized, lib=_library
)
