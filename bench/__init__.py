"""qmm beside its peers. `python -m bench --help` lists the benchmarks."""
