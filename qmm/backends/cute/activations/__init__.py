"""The kernels that quantize activations, widen them, and pack codes. Only `variant.py` needs no DSL."""
