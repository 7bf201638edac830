"""The Triton kernels. Only `variants` imports without Triton."""
