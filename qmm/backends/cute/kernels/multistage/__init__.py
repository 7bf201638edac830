"""The W4A16 and W8A16 GEMM for many tokens on cards without `wgmma`."""
