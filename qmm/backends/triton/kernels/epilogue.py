"""The epilogue of every Triton product. It takes complete sums, so under split-K it runs after the reduction."""

import triton
import triton.language as tl

from qmm.instructions import numbers


@triton.jit
def add_bias(sums, bias, feature, v: tl.constexpr):
    """`sums` are [features, tokens], and no `feature` may lie past N."""
    if v.output.bias:
        sums += numbers.widen(tl.load(bias + feature))[:, None]
    return sums


@triton.jit
def _activation(x, name: tl.constexpr):
    if name == "silu":
        return x * tl.sigmoid(x)
    elif name == "gpt_oss":
        return x * tl.sigmoid(1.702 * x)
    elif name == "gelu_tanh":
        return x * tl.sigmoid(1.5957691216057308 * x * (1 + 0.044715 * x * x))
    elif name == "gelu":
        return 0.5 * x * (1 + tl.erf(x * 0.7071067811865476))
    elif name == "relu":
        return tl.where(x < 0, 0.0, x)
    elif name == "relu2":
        return tl.where(x < 0, 0.0, x * x)
    else:
        tl.static_assert(name is None)
        return x


@triton.jit
def _gated(y, own: tl.constexpr):
    gate, up = tl.split(y.reshape(y.shape[0], y.shape[1] // 2, 2))
    if own.limit is not None:  # Comparisons keep a NaN, which `tl.minimum` would not.
        gate = tl.where(gate > own.limit, own.limit, gate)
        up = tl.where(up > own.limit, own.limit, tl.where(up < -own.limit, -own.limit, up))
    return _activation(gate, own.activation) * (up + 1 if own.activation == "gpt_oss" else up)


@triton.jit
def finish(y, out, residual, strides, first_token, first_feature, stop_token, n, v: tl.constexpr):
    """Apply the activation to `y`, which is [tokens, features] with its bias, add any residual, and store."""
    out_stride, residual_stride = strides
    if v.output.epilogue.gated:
        y, first_feature, n = _gated(y, v.output.epilogue), first_feature // 2, n // 2
    else:
        y = _activation(y, v.output.epilogue.activation)
    if v.output.aligned:  # This is written so that the compiler sees it.
        out_stride, residual_stride, n = out_stride // 8 * 8, residual_stride // 8 * 8, n // 8 * 8
    token, feature = first_token + tl.arange(0, y.shape[0])[:, None], first_feature + tl.arange(0, y.shape[1])[None, :]
    inside = (token < stop_token) & (feature < n)
    if v.output.residual:
        y += numbers.widen(tl.load(residual + token.to(tl.int64) * residual_stride + feature, inside))
    if y.dtype == tl.float32:
        y = numbers.narrow(y, out.dtype.element_ty, v.machine)
    tl.store(out + token.to(tl.int64) * out_stride + feature, y, inside)
