"""Doing before the first call what it would otherwise stop for: planning, compiling and loading kernels."""
