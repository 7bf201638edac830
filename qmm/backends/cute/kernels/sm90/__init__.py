"""The Hopper kernel, on TMA and `wgmma`."""
