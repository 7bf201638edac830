"""Writing quantized models for other engines."""
