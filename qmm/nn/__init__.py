"""Modules that multiply by quantized weights, and whole models made of them."""

from qmm.models.loading import load_model
from qmm.models.quantizing import quantize_model
from qmm.models.warming import warm_up
from qmm.nn.convert import Report
from qmm.nn.experts import Experts
from qmm.nn.linear import Linear

__all__ = ["Experts", "Linear", "Report", "load_model", "quantize_model", "warm_up"]
