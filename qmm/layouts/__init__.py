"""Each packed layout and scale layout beside its inverse, in plain torch."""

from qmm.tensors.swizzle import from_mma_view, swizzle_scales, to_mma_view, unswizzle_scales

__all__ = ["from_mma_view", "swizzle_scales", "to_mma_view", "unswizzle_scales"]
