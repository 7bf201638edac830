"""The activations of `qmm.Epilogue`, on fp32 registers. Each keeps a NaN."""

import math

import cutlass
from cutlass import Float32

from qmm.epilogue import Epilogue
from qmm.instructions import ptx

_LOG2_E = math.log2(math.e)
# These give erfc to 1.5e-7, by formula 7.1.26 of Abramowitz and Stegun.
_ERFC_RATE, _ERFC_TERMS = 0.3275911, (1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592)


def _sigmoid(x: Float32, slope: float):
    return ptx.float_op("rcp.approx.ftz", ptx.float_op("ex2.approx.ftz", x * (-slope * _LOG2_E)) + 1.0)


def _relu(x: Float32):
    return ptx.float_op("max.NaN", x, 0.0)


def _gelu(x: Float32):
    t = ptx.float_op("rcp.approx.ftz", ptx.float_op("abs", x) * (_ERFC_RATE * 0.5**0.5) + 1.0)
    series = t * (_ERFC_TERMS[0] / 2)
    for term in _ERFC_TERMS[1:]:
        series = (series + term / 2) * t
    tail = series * ptx.float_op("ex2.approx.ftz", x * x * (-_LOG2_E / 2))
    return x * cutlass.select_(x < 0.0, tail, 1.0 - tail)


_ACTIVATIONS = {
    None: lambda x: x,
    "silu": lambda x: x * _sigmoid(x, 1),
    "gelu": _gelu,
    "gelu_tanh": lambda x: x * _sigmoid(x * (x * x * 0.044715 + 1.0), 2 * math.sqrt(2 / math.pi)),
    "relu": _relu,
    "relu2": lambda x: _relu(x) * _relu(x),
    "gpt_oss": lambda x: x * _sigmoid(x, 1.702),
}


def _gated(epilogue: Epilogue, gate: Float32, up: Float32):
    if epilogue.limit is not None:
        limit = float(epilogue.limit)
        gate, up = ptx.float_op("min.NaN", gate, limit), ptx.float_op("min.NaN", up, limit)
        up = ptx.float_op("max.NaN", up, -limit)
    return _ACTIVATIONS[epilogue.activation](gate) * (up + 1.0 if epilogue.activation == "gpt_oss" else up)


def of(epilogue: Epilogue, run: ptx.Floats):
    """The outputs of a run of features that starts with an even one. A gate leaves half as many."""
    if epilogue.gated:
        return [_gated(epilogue, *pair) for pair in zip(run[0::2], run[1::2], strict=True)]
    return [_ACTIVATIONS[epilogue.activation](x) for x in run]
