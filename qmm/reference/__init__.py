"""The oracle: plain torch on any device, written to be read."""

from qmm.reference.activations import quantize_activations
from qmm.reference.product import dequantize, matmul
from qmm.reference.weights import quantize

__all__ = ["dequantize", "matmul", "quantize", "quantize_activations"]
