"""The block-scaled kernel for SM120 and SM121."""
