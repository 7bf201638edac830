"""Random products against the reference, and compute-sanitizer, over a fixed set of kernels."""
