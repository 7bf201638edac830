"""The skeleton that every CuTe kernel shares: scheduler, pipeline, dequantization, reduction and epilogue."""
