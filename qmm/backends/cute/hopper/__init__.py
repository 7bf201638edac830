"""What the two warp-specialised Hopper kernels share: their roles, producers and split-K in a cluster."""
