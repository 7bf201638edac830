"""The GEMV-like kernel for few tokens, with 16-bit activations (W4A16, W8A16) on sm_80 and later."""
