"""Kernels on `cp.async` and `mma.sync`, for 16-bit activations on sm_80 and later."""
