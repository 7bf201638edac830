"""Hopper's mixed-input GEMM: `wgmma` with dequantized weights from registers (RS)."""
