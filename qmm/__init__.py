"""Quantized matrix multiplication: `quantize` a weight, `pack` it once, then `matmul`."""

import importlib
from typing import TYPE_CHECKING, Any

from qmm import layouts, nn, parallel, reference
from qmm.api import explain, grouped_matmul, matmul, quantize_activations, supported_configs
from qmm.backends.base import Config, Plan
from qmm.epilogue import Epilogue
from qmm.errors import UnsupportedError
from qmm.layouts.packing import pack
from qmm.ops.weights import dequantize, unpack
from qmm.quantization.weights import quantize
from qmm.tensors.activations import Activations
from qmm.tensors.concat import concat
from qmm.tensors.packed import Packed, Scales
from qmm.tensors.quantized import Quantized

if TYPE_CHECKING:
    from qmm.checkpoints.loading import load
    from qmm.checkpoints.saving import save

# Imported at first use, to keep `import qmm` short. `QmmConfig` needs transformers, which is an extra.
_DEFERRED = {"load": "qmm.checkpoints.loading", "save": "qmm.checkpoints.saving", "QmmConfig": "qmm.transformers"}

__version__ = "0.2.0"

__all__ = [
    "Activations",
    "Config",
    "Epilogue",
    "Packed",
    "Plan",
    "Quantized",
    "Scales",
    "UnsupportedError",
    "concat",
    "dequantize",
    "explain",
    "grouped_matmul",
    "layouts",
    "load",
    "matmul",
    "nn",
    "pack",
    "parallel",
    "quantize",
    "quantize_activations",
    "reference",
    "save",
    "supported_configs",
    "unpack",
]


def __getattr__(name: str) -> Any:
    if name not in _DEFERRED:
        raise AttributeError(f"module 'qmm' has no attribute {name!r}")
    return getattr(importlib.import_module(_DEFERRED[name]), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
