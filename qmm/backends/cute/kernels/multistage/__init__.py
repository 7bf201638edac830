"""The GEMM of cards without `wgmma` for many 16-bit tokens, and of those without TMA for 8-bit ones."""
