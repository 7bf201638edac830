"""Compiling, caching, checking and launching CuTe kernels, on the host."""
