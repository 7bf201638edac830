"""SM120's GEMM on the block-scaled MMA, for NVFP4, MX and FP8 activations."""
