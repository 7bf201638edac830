"""Kernels for other architectures, run on Hopper.

A kernel is compiled for its own architecture. Its PTX, with a software model in place of the block-scaled MMA, is then
assembled for Hopper and linked under the kernel's own host code. So plans, layouts, grids, tensor maps and barriers
are the real ones. Speed, the machine code, the accumulator's rounding and the timing of races are not.
"""

import dataclasses
import functools
import hashlib
import subprocess
import tempfile
from pathlib import Path

import triton

from qmm.backends import cute, verified
from qmm.backends import triton as triton_backend
from qmm.backends.base import Target
from qmm.backends.cute.runtime import cache, toolchain
from qmm.ops import operands
from tests.model.retarget import retarget
from tests.support import HAS_GPU, plan_for

_PTXAS = Path(triton.__file__).parent / "backends/nvidia/bin/ptxas"
_LOADER = r"""
__asm__(".section .rodata\n.balign 64\nimage: .incbin \"kernel.cubin\"\n.text");
extern const char image[] __attribute__((visibility("hidden")));
int __real__cudaLibraryLoadData(void *, const void *, void *, void *, unsigned, void *, void *, unsigned);
int __wrap__cudaLibraryLoadData(void *to, const void *own, void *a, void *b, unsigned c, void *d, void *e, unsigned f) {
  return __real__cudaLibraryLoadData(to, image, a, b, c, d, e, f);
}
"""


def ensure(variant, arch, swapped=None):
    sources = b"".join(Path(__file__).with_name(name).read_bytes() for name in ("mma.cu", "retarget.py"))
    name = f"{cache.path(variant, arch).stem}-{hashlib.sha256(sources).hexdigest()[:8]}-{swapped or 'true'}.so"
    entry = cache.directory() / "model" / name
    if entry.exists():
        return entry
    from qmm.backends.cute.common.entry import compile_object

    entry.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=entry.parent) as temporary:
        folder = Path(temporary)
        compile_object(variant, arch, folder / "kernel.o", f"--keep-ptx --dump-dir {folder}")
        (ptx,) = folder.glob("*.ptx")
        ptx.write_text(retarget(ptx.read_text(), swapped))
        (folder / "loader.c").write_text(_LOADER)
        assemble = [_PTXAS, "-O1", "-arch=sm_90a", ptx, "-o", "kernel.cubin"]  # -O3 can take minutes
        subprocess.run(assemble, cwd=folder, check=True)
        toolchain.link(folder / name, "-Wl,--wrap=_cudaLibraryLoadData", "loader.c", "kernel.o")
        (folder / name).replace(entry)
    return entry


def _converter(modelled, conversion, backend, target):
    """A CuTe product's own quantizer is modelled too. Any other is Triton's, which needs nothing in the cache."""
    if backend == "cute":
        return cute.converter(conversion, modelled)
    return None if backend == "reference" else triton_backend.converter(conversion, target)


def install(patch, arch, *, processors=2, swapped=None):
    """Make products plan for `arch` and load the model's kernels. Few SMs make small inputs take many tiles each."""
    plan_for(patch, dataclasses.replace(Target.named(arch), processors=processors))
    patch.setattr(cache, "missing_compiler", lambda: None)
    patch.setattr(cache, "ensure", functools.partial(ensure, swapped=swapped))
    patch.setattr(cache, "load", cache.load.__wrapped__)  # which would otherwise remember another model's
    if HAS_GPU:
        patch.setattr(operands, "_converter", functools.partial(_converter, Target.named(arch)))
    patch.setattr(verified, "failures", {})
    patch.setattr(verified, "has_passed", lambda *kernel: False)
    patch.setattr(verified, "record", lambda *kernel: None)
