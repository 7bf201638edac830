"""qmm as one of transformers' quantization methods. Importing this registers it."""

from importlib.util import find_spec

if find_spec("transformers") is None:
    raise ModuleNotFoundError("this needs transformers: pip install 'qmm-kernels[transformers]'", name="transformers")

from qmm.transformers.quantizer import QmmConfig

__all__ = ["QmmConfig"]
