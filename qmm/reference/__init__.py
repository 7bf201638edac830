"""The oracle: plain torch on any device, written to be read."""

from qmm.reference.activations import quantize_activations
from qmm.reference.product import dequantize, grouped_matmul, matmul
from qmm.reference.weights import quantize

__all__ = ["dequantize", "grouped_matmul", "matmul", "quantize", "quantize_activations"]
