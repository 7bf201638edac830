"""Both builds of the CuTe DSL. It takes its CUDA 12 build under an old driver, so a stub of one selects that."""

import subprocess
from pathlib import Path

import pytest

from qmm.backends import cute
from qmm.backends.cute.runtime import cache, toolchain
from tests.backends.cute.support import ARCH, VARIANT
from tests.support import needs_compiler, run_python
from tools import hazards, sass

_COMPILE = """
import dataclasses, sys
from qmm.backends.cute.runtime import cache
from qmm.backends.cute.kernels.mma.variant import Mma
from qmm.backends.cute.kernels.multistage.variant import Multistage
from qmm.layouts.groups import Encoding

types = Encoding("int4", 128, None, None, False), "bfloat16", "bfloat16"
for variant in Mma(*types, 2, 16, 128, 1, 2), Multistage(*types, 16, 64, 64, 4, 2):
    for arch in sys.argv[1:]:
        print(cache.ensure(variant, arch))
"""


@needs_compiler
@pytest.mark.parametrize(("driver", "build"), [(12080, "cu12"), (13000, "cu13")])
def test_cp_async_is_sound_on_every_architecture(driver, build, tmp_path):
    (tmp_path / "stub.c").write_text(f"int cuDriverGetVersion(int *version) {{ *version = {driver}; return 0; }}")
    subprocess.run(["cc", "-shared", "-fPIC", "stub.c", "-o", "libcuda.so.1"], cwd=tmp_path, check=True)
    process = run_python("-c", _COMPILE, *cute.ARCHES.values(), LD_LIBRARY_PATH=str(tmp_path))
    assert process.returncode == 0, process.stderr
    entries = [Path(line) for line in process.stdout.splitlines()]
    assert len(entries) == 2 * len(cute.ARCHES)
    # One process compiled them all, and CUDA 12 names its release only in kernels for the newest architectures.
    assert f"release {build[2:]}.".encode() in entries[-1].read_bytes()
    for entry in entries:
        assert f"-{build}-" in entry.name
        code = sass.disassemble(entry.read_bytes())
        assert any(instruction.mnemonic == "LDGSTS" for instruction in code)
        assert not hazards.unwritten_uniform_registers(code), entry.name


def test_the_check_sees_a_descriptor_that_nothing_wrote():
    def code(descriptor):
        lines = [("ULDC.64", "UR4, c[0x0][0x208]"), ("LDGSTS.E.BYPASS.128", f"[R1], desc[{descriptor}][R2.64]")]
        return [sass.Instruction("", *line) for line in lines]

    assert hazards.unwritten_uniform_registers(code("UR1")) and not hazards.unwritten_uniform_registers(code("UR4"))


def test_each_build_has_its_own_entries_and_a_driver_takes_those_that_it_can_load(
    tmp_path, instant_compiler, monkeypatch
):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    entries = {}
    for build in (13, 12):
        monkeypatch.setattr(toolchain, "dsl_build", lambda build=build: build)
        assert not cache.holds(VARIANT, ARCH)
        entries[build] = cache.ensure(VARIANT, ARCH)
    monkeypatch.setattr(toolchain, "missing", lambda: "no compiler")
    for loadable in ((13, 12), (12,)):
        monkeypatch.setattr(toolchain, "loadable_builds", lambda loadable=loadable: loadable)
        assert cache.ensure(VARIANT, ARCH) == entries[loadable[0]]
    entries[12].unlink()
    assert not cache.holds(VARIANT, ARCH)
