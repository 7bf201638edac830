"""The activations of `qmm.Epilogue`, on fp32 registers. Each keeps a NaN."""

import math

import cutlass
from cutlass import Float32

from qmm.epilogue import Epilogue
from qmm.instructions import ptx

_LOG2_E = math.log2(math.e)
_SIGMOID_SLOPES = {"silu": 1.0, "gelu_tanh": 2 * math.sqrt(2 / math.pi), "gpt_oss": 1.702}
_MIDDLE = 2.0**-63  # This moves a sigmoid's denominator to the middle of fp32's range, so that two can be multiplied.
# These give erfc to 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
_ERFC_RATE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _exponent(name: str, x: Float32):
    """The `t` for which an activation is `x / (1 + 2^t)`."""
    return (x * (x * x * 0.044715 + 1.0) if name == "gelu_tanh" else x) * (-_SIGMOID_SLOPES[name] * _LOG2_E)


def _relu(x: Float32):
    return ptx.float_op("max.NaN", x, 0.0)


def _gelu(x: Float32):
    t = ptx.float_op("rcp.approx.ftz", ptx.float_op("abs", x) * (_ERFC_RATE * 0.5**0.5) + 1.0)
    series = t * (_ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        series = (series + term / 2) * t
    tail = series * ptx.float_op("ex2.approx.ftz", x * x * (-_LOG2_E / 2))
    return x * cutlass.select_(x < 0.0, tail, 1.0 - tail)


_OTHERS = {None: lambda x: x, "gelu": _gelu, "relu": _relu, "relu2": lambda x: _relu(x) * _relu(x)}


def _activate(name: str | None, x: Float32):
    if name in _OTHERS:
        return _OTHERS[name](x)
    return x * ptx.float_op("rcp.approx.ftz", ptx.float_op("ex2.approx.ftz", _exponent(name, x)) + 1.0)


def _activate_two(name: str, both: ptx.Floats):
    """Two sigmoids from one reciprocal, since the special function unit limits a gated tile's epilogue.

    The cap keeps the denominators' product finite, and one's NaN from the other. A capped sigmoid is flushed to zero.
    """
    powers = [ptx.float_op("ex2.approx.ftz", _exponent(name, x)) for x in both]
    first, second = (ptx.float_op("min", power * _MIDDLE + _MIDDLE, 1.5 / _MIDDLE) for power in powers)
    reciprocal = ptx.float_op("rcp.approx.ftz", first * second)
    sigmoids = [ptx.float_op("mul.ftz", reciprocal * other, _MIDDLE) for other in (second, first)]
    return [x * sigmoid for x, sigmoid in zip(both, sigmoids, strict=True)]


def of(epilogue: Epilogue, run: ptx.Floats, in_pairs: bool):
    """The outputs of a run of features that starts with an even one. A gate leaves half as many.

    With `in_pairs`, an output's last bit may depend on its neighbour, and so on the tiling.
    """
    name, gates, ups = epilogue.activation, run[0::2], run[1::2]
    if not epilogue.gated:
        return [_activate(name, x) for x in run]
    if epilogue.limit is not None:
        limit = float(epilogue.limit)
        gates = [ptx.float_op("min.NaN", x, limit) for x in gates]
        ups = [ptx.float_op("max.NaN", ptx.float_op("min.NaN", x, limit), -limit) for x in ups]
    is_pair = in_pairs and len(gates) == 2 and name in _SIGMOID_SLOPES
    gates = _activate_two(name, gates) if is_pair else [_activate(name, x) for x in gates]
    return [gate * (up + 1.0 if name == "gpt_oss" else up) for gate, up in zip(gates, ups, strict=True)]
