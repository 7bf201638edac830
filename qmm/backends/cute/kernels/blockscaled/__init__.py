"""SM120's GEMM for quantized activations: NVFP4, MX and FP8 on the block-scaled MMA, and int8 on the plain one."""
