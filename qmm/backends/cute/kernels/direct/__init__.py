"""Hopper's FP8 GEMM for many tokens: `wgmma` with both operands from shared memory (SS)."""
