"""Thin wrappers over single instructions: PTX for the CuTe kernels, and `numbers` for Triton's."""
