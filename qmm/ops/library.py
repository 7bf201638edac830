"""The products as torch operators, for autograd, torch.compile and every other kind of tracing."""

from collections.abc import Callable
from typing import Any

import torch

from qmm import backends, epilogue
from qmm.backends.base import GemmArgs
from qmm.layouts.packing import check_pair
from qmm.ops import checks, dispatch, gradients, operands, weights
from qmm.tensors.activations import Activations, empty_activations
from qmm.tensors.packed import Packed, Scales, Spec
from qmm.tensors.torch_compat import is_observed, is_transformed

WEIGHT = (
    "Tensor words, Tensor groups, Tensor rows, Tensor foldable, "
    "Tensor? columns, Tensor? group_index, Tensor? act_scale, str key"
)
_OPTIONS = "ScalarType out_dtype, str? backend, str config"
_QUANTIZED = (
    "Tensor codes, Tensor token_scales, Tensor? group_scales, str format, int group_size, SymInt k, bool natural"
)
_FUSION = "Tensor? residual, str? activation, bool gated, float? limit"
_WEIGHT_ARGUMENTS = 8

_library = torch.library.Library("qmm", "DEF")
_functions: dict[Any, Any] = {}  # by operator


def weight_arguments(b_packed: Packed, scales: Scales) -> tuple[Any, ...]:
    always = (b_packed._words, scales._groups, scales._rows, scales._foldable)
    return (*always, scales._columns, scales._group_index, scales._act_scale, b_packed._key)


def _options_text(args: GemmArgs) -> str:
    """The operators' schemas are released, so the later options travel behind the config."""
    if args.precision is None and args.batch_invariant is None:
        return args.config
    return f"{args.config};{args.precision or ''};{'' if args.batch_invariant is None else int(args.batch_invariant)}"


def _options(text: str) -> dict[str, Any]:
    config, precision, batch_invariant = text.split(";") if ";" in text else (text, "", "")
    return {
        "config": config,
        "precision": precision or None,
        "batch_invariant": {"0": False, "1": True}.get(batch_invariant),
    }


def call(args: GemmArgs, wants_gradient: bool) -> torch.Tensor:
    """Compute the product through its operator. For a gradient, torch applies any epilogue to the sums in fp32."""
    check_pair(args.b_packed, args.scales)
    a, weight, own = args.a, weight_arguments(args.b_packed, args.scales), args.epilogue or epilogue.PLAIN
    fuses = args.epilogue is not None or args.residual is not None
    wants_gradient = wants_gradient or is_transformed()
    options = (torch.float32 if fuses and wants_gradient else args.out_dtype, args.backend, _options_text(args))
    if isinstance(a, torch.Tensor):
        plain, fused = torch.ops.qmm.matmul, torch.ops.qmm.fused_matmul
        arguments = (a, args.bias, args.ends, *weight, args.act, *options)
    else:
        checks.check_given_act(args.act, a.format)
        parts = (a._codes, a._token_scales, a._group_scales, a.format, a.group_size or 0, a._k, a._natural)
        plain, fused = torch.ops.qmm.matmul_quantized, torch.ops.qmm.fused_matmul_quantized
        arguments = (args.bias, args.ends, *weight, *parts, *options)
    if fuses and not wants_gradient:
        y: torch.Tensor = fused(args.residual, own.activation, own.gated, own.limit, *arguments)
    else:
        y = differentiable(plain, *arguments)
    if fuses and wants_gradient:
        checks.check_fusion(args, y.shape[-1])
        y = epilogue.apply(own, y, args.residual).to(args.out_dtype)
    if args.out is None:
        return y
    checks.check_out(args.out, a, y.shape[-1])
    args.out.copy_(y)
    return args.out


def parse_weight(arguments: tuple[Any, ...]) -> tuple[Packed, Scales]:
    words, *tensors, key = arguments
    fields = dict(zip(Scales._tensor_fields, tensors, strict=True))
    return Packed._build(_key=key, _words=words), Scales._build(_key=key, **fields)


def _plain_arguments(a: torch.Tensor, bias: torch.Tensor | None, ends: torch.Tensor | None, *rest: Any) -> GemmArgs:
    act, out_dtype, backend, config = rest[_WEIGHT_ARGUMENTS:]
    return GemmArgs(
        a, *parse_weight(rest[:_WEIGHT_ARGUMENTS]), ends, bias, None, out_dtype, act, backend, **_options(config)
    )


def _activations(
    codes: torch.Tensor, token_scales: torch.Tensor, group_scales: Any, format: str, group: int, k: int, natural: bool
) -> Activations:
    tensors = {"_codes": codes, "_token_scales": token_scales, "_group_scales": group_scales}
    static = {"format": format, "group_size": group or None, "dtype": torch.bfloat16, "_k": k, "_natural": natural}
    return Activations._build(**tensors, **static)


def _quantized_arguments(bias: torch.Tensor | None, ends: torch.Tensor | None, *rest: Any) -> GemmArgs:
    (*parts, out_dtype, backend, config), weight = rest[_WEIGHT_ARGUMENTS:], parse_weight(rest[:_WEIGHT_ARGUMENTS])
    return GemmArgs(_activations(*parts), *weight, ends, bias, None, out_dtype, None, backend, **_options(config))


def _result_shape(args: GemmArgs) -> torch.Tensor:
    a, spec, words = args.a, args.b_packed._spec, args.b_packed._words
    checks.check_operands(a, spec, words.device, args.bias, args.ends)
    if isinstance(a, torch.Tensor):
        checks.resolve_act(spec, args.act, None)
    backends.requested(args.backend)
    like = a if isinstance(a, torch.Tensor) else a._codes
    return like.new_empty((*a.shape[:-1], checks.check_fusion(args, spec.n)), dtype=args.out_dtype)


def _dequantize(dtype: torch.dtype, *weight: Any) -> torch.Tensor:
    return weights.values(*parse_weight(weight), dtype)


def _dequantize_shape(dtype: torch.dtype, *weight: Any) -> torch.Tensor:
    return weight[0].new_empty(Spec.parse(weight[-1]).shape, dtype=dtype)  # type: ignore[no-any-return]


def _input_gradient(grad: torch.Tensor, ends: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    return gradients.of_input(grad, ends, *parse_weight(rest[:-1]), rest[-1])


def _input_gradient_shape(grad: torch.Tensor, ends: torch.Tensor | None, *rest: Any) -> torch.Tensor:
    return grad.new_empty((*grad.shape[:-1], Spec.parse(rest[-2]).k))


def _quantize(a: torch.Tensor, format: str, group: int, natural: bool, scale: Any) -> list[torch.Tensor]:
    quantized = operands.quantize_activations(a, format, group or None, natural, scale, backends.requested(None))
    return list(quantized._tensors().values())


def _quantize_shape(a: torch.Tensor, format: str, group: int, natural: bool, scale: Any) -> list[torch.Tensor]:
    return list(empty_activations(a, format, group or None, natural)._tensors().values())


def keep(ctx: Any, *tensors: torch.Tensor | None) -> None:
    """For `ctx.saved_tensors`, which checkpointing lets a backward pass read only once."""
    ctx.save_for_backward(*tensors)
    ctx.save_for_forward(*tensors)


def _save(ctx: Any, bias: torch.Tensor | None, rest: tuple[Any, ...], backend: str | None, y: torch.Tensor) -> None:
    """`rest` starts with `ends` and the weight."""
    ctx.key, ctx.backend, ctx.out_dtype = rest[_WEIGHT_ARGUMENTS], backend, y.dtype
    ctx.bias_dtype = None if bias is None else bias.dtype
    keep(ctx, *rest[:_WEIGHT_ARGUMENTS])


def _bias_gradient(ctx: Any, grad: torch.Tensor, ends: torch.Tensor | None) -> torch.Tensor:
    if ends is not None:
        return gradients.of_grouped_bias(grad, ends).to(ctx.bias_dtype)
    rows = grad.reshape(-1, grad.shape[-1]) if Spec.parse(ctx.key).experts is None else grad
    return rows.sum(-2, dtype=torch.float32).to(ctx.bias_dtype)


def _only(ctx: Any, *first: torch.Tensor | None) -> tuple[torch.Tensor | None, ...]:
    return (*first, *[None] * (len(ctx.needs_input_grad) - len(first)))


def _save_matmul(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.dtype = inputs[0].dtype
    _save(ctx, inputs[1], inputs[2:], inputs[-2], output)


def _backward(
    ctx: Any, grad: torch.Tensor, ends: torch.Tensor | None, of_input: Callable[[torch.Tensor], torch.Tensor]
) -> tuple[torch.Tensor | None, ...]:
    for_a = None
    if ctx.needs_input_grad[0]:
        dtype = ctx.dtype if ctx.dtype in (torch.bfloat16, grad.dtype) else torch.float32  # fp16 may not hold `grad`.
        for_a = of_input(grad.to(dtype)).to(ctx.dtype)
    return _only(ctx, for_a, _bias_gradient(ctx, grad, ends) if ctx.needs_input_grad[1] else None)


def _matmul_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    saved = (*ctx.saved_tensors, ctx.key, ctx.backend)
    return _backward(ctx, grad, saved[0], lambda x: differentiable(torch.ops.qmm.input_gradient, x, *saved))


class EagerMatmul(torch.autograd.Function):
    """`qmm::matmul` where nothing watches operators. Torch's dispatcher would leave a LoRA step bound by the host."""

    @staticmethod
    def forward(ctx: Any, a: torch.Tensor, bias: torch.Tensor | None, args: GemmArgs) -> torch.Tensor:
        # Checkpointing takes long over each saved tensor, and the codes alone show that a weight was overwritten.
        ctx.save_for_backward(args.ends, args.b_packed._words)
        ctx.scales, ctx.key, ctx.backend, ctx.dtype = args.scales, args.scales._key, args.backend, a.dtype
        ctx.bias_dtype = None if bias is None else bias.dtype
        return dispatch.run(args)

    @staticmethod
    def backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        ends, words = ctx.saved_tensors
        weight = Packed._build(_key=ctx.key, _words=words), ctx.scales

        def of_input(x: torch.Tensor) -> torch.Tensor:
            if torch.is_grad_enabled() or is_observed(x):
                return differentiable(torch.ops.qmm.input_gradient, x, ends, *weight_arguments(*weight), ctx.backend)
            return gradients.of_input(x, ends, *weight, ctx.backend)

        return _backward(ctx, grad, ends, of_input)


def _matmul_tangent(ctx: Any, a: torch.Tensor, bias: torch.Tensor | None, *_: Any) -> torch.Tensor:
    """Straight through any `act`. The product's own backend may not serve that."""
    options = ("none", ctx.out_dtype, "reference" if backends.requested(ctx.backend) == "reference" else "auto", "")
    return differentiable(torch.ops.qmm.matmul, a, bias, *ctx.saved_tensors, ctx.key, *options)


def _save_matmul_quantized(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    ctx.rows = output.shape[:-1]
    _save(ctx, inputs[0], inputs[1:], inputs[-2], output)


def _matmul_quantized_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _only(ctx, _bias_gradient(ctx, grad, ctx.saved_tensors[0]) if ctx.needs_input_grad[0] else None)


def _matmul_quantized_tangent(ctx: Any, bias: torch.Tensor | None, *_: Any) -> torch.Tensor:
    zeros = ctx.saved_tensors[1].new_zeros((*ctx.rows, Spec.parse(ctx.key).k), dtype=torch.bfloat16)
    return _matmul_tangent(ctx, zeros, bias)


def _save_gradient(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    _save(ctx, None, inputs[1:], inputs[-1], output)


def _gradient_backward(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    return _only(ctx, _matmul_tangent(ctx, grad, None))


def _gradient_tangent(ctx: Any, grad: torch.Tensor, *_: Any) -> torch.Tensor:
    return differentiable(torch.ops.qmm.input_gradient, grad, *ctx.saved_tensors, ctx.key, ctx.backend)


def differentiable(operator: Any, *arguments: Any) -> torch.Tensor:
    """Call an operator. torch's own registration has no forward mode, and does not work under `torch.func`."""
    return (_functions[operator] if is_transformed() else operator)(*arguments)  # type: ignore[no-any-return]


def define(schema: str, real: Any, shape: Any, backward: Any = None, save: Any = None, tangent: Any = None) -> None:
    name = _library.define(schema, tags=(torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides))
    _library.impl(name, real, "CompositeExplicitAutograd")
    torch.library.register_fake(f"qmm::{name}", shape, lib=_library)
    if backward is not None:
        torch.library.register_autograd(f"qmm::{name}", backward, setup_context=save, lib=_library)
        operator = getattr(torch.ops.qmm, name)
        rules = {"forward": lambda *x: operator(*x), "setup_context": save, "backward": backward, "jvp": tangent}
        members = {key: staticmethod(rule) for key, rule in rules.items()} | {"generate_vmap_rule": True}
        _functions[operator] = type(name, (torch.autograd.Function,), members).apply  # type: ignore[attr-defined]


def _define_product(schema: str, parse: Callable[..., GemmArgs], *rules: Any) -> None:
    """Define a product, and its fused form, which has no gradient."""

    def fused(residual: torch.Tensor | None, activation: str | None, gated: bool, limit: Any, *rest: Any) -> GemmArgs:
        args = parse(*rest)
        args.residual, args.epilogue = residual, epilogue.Epilogue(activation, gated=gated, limit=limit)
        return args

    define(schema, lambda *x: dispatch.run(parse(*x)), lambda *x: _result_shape(parse(*x)), *rules)
    schema = "fused_" + schema.replace("(", f"({_FUSION}, ", 1)
    define(schema, lambda *x: dispatch.run(fused(*x)), lambda *x: _result_shape(fused(*x)))


_schema = f"matmul(Tensor a, Tensor? bias, Tensor? ends, {WEIGHT}, str? act, {_OPTIONS}) -> Tensor"
_define_product(_schema, _plain_arguments, _matmul_backward, _save_matmul, _matmul_tangent)
_schema = f"matmul_quantized(Tensor? bias, Tensor? ends, {WEIGHT}, {_QUANTIZED}, {_OPTIONS}) -> Tensor"
_rules = (_matmul_quantized_backward, _save_matmul_quantized, _matmul_quantized_tangent)
_define_product(_schema, _quantized_arguments, *_rules)
_schema = f"input_gradient(Tensor grad, Tensor? ends, {WEIGHT}, str? backend) -> Tensor"
define(_schema, _input_gradient, _input_gradient_shape, _gradient_backward, _save_gradient, _gradient_tangent)
_library.define(f"grouped_input_gradient(Tensor grad, Tensor ends, {WEIGHT}) -> Tensor")  # Exported graphs call it.
_library.impl("grouped_input_gradient", lambda *x: torch.ops.qmm.input_gradient(*x, None), "CompositeImplicitAutograd")
_schema = "quantize_activations(Tensor a, str format, int group_size, bool natural, Tensor? scale) -> Tensor[]"
define(_schema, _quantize, _quantize_shape)
define(f"dequantize(ScalarType dtype, {WEIGHT}) -> Tensor", _dequantize, _dequantize_shape)
