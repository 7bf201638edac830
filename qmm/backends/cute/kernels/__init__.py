"""Everything that a compiled kernel depends on. Only `variants` imports without the CuTe DSL."""
