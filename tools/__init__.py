"""Tools for those who change kernels. `python -m tools --help` lists them."""
