"""The quantizers, in plain torch on any device."""
