"""Modules that multiply by quantized weights, and whole models made of them."""

from qmm.nn.convert import Report, quantize_model
from qmm.nn.experts import Experts
from qmm.nn.linear import Linear
from qmm.nn.loading import load_model
from qmm.nn.warming import warm_up

__all__ = ["Experts", "Linear", "Report", "load_model", "quantize_model", "warm_up"]
