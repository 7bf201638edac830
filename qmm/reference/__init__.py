"""The oracle: plain torch on any device, written to be read. The plain-torch quantizers are offered here too."""

from qmm.quantization.activations import quantize_activations
from qmm.quantization.weights import quantize
from qmm.reference.product import dequantize, grouped_matmul, matmul

__all__ = ["dequantize", "grouped_matmul", "matmul", "quantize", "quantize_activations"]
