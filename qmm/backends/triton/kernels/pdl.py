"""Programmatic dependent launch (PDL), which starts a kernel while the last one ends. Other cards skip both calls."""

import triton
import triton.language as tl
from triton.language.extra import cuda


@triton.jit
def wait(v: tl.constexpr):
    """Wait until the previous kernel has finished. No input may be read before this."""
    if v.machine.dependent_launch:
        cuda.gdc_wait()


@triton.jit
def launch_dependents(v: tl.constexpr):
    if v.machine.dependent_launch:
        cuda.gdc_launch_dependents()
