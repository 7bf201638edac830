"""Quantized matrix multiplication: `quantize` a weight, `pack` it once, then `matmul`."""

from qmm import layouts, reference
from qmm.api import explain, matmul, quantize_activations
from qmm.backends.base import Config, Plan
from qmm.checkpoints.loading import load
from qmm.checkpoints.saving import save
from qmm.errors import UnsupportedError
from qmm.layouts.packing import pack, unpack
from qmm.reference import dequantize, quantize
from qmm.tensors.activations import Activations
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.quantized import Quantized

__version__ = "0.1.0"

__all__ = [
    "Activations",
    "Config",
    "Packed",
    "Plan",
    "Quantized",
    "Scales",
    "UnsupportedError",
    "dequantize",
    "explain",
    "layouts",
    "load",
    "matmul",
    "pack",
    "quantize",
    "quantize_activations",
    "reference",
    "save",
    "unpack",
]
