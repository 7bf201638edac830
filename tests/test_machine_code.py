"""What the compilers make of a covering sample of kernels; this needs no GPU."""

import dataclasses
import json

import pytest

from qmm.backends import cute
from qmm.backends.base import Config, Problem, Target
from qmm.backends.candidates import Tiling
from qmm.backends.cute import cache, planner
from qmm.dispatch import resolve_act
from qmm.formats import FORMATS
from qmm.layouts.packing import describe
from tests import sass
from tests.support import BF16, FP16, KINDS, Kind, run_python
from tests.tilings import CUTE_PAIRS, MMA, TILINGS, name, wgmma

_SAMPLE = [
    *((kind, (BF16, FP16)[i % 2], None, (MMA, wgmma(32, 128, 8, 3))[i // 2 % 2], 1) for i, kind in enumerate(KINDS)),
    *((Kind("int4"), BF16, None, case.values[1], 1) for case in TILINGS if hasattr(case, "marks")),
    *((kind, BF16, act, wgmma(16, 64, 4, 4, 3), 1) for kind, act in CUTE_PAIRS),
    *((Kind(format), BF16, None, None, m) for format in ("int4", "nvfp4", "mxfp4", "fp8") for m in (1, 64, 4096)),
    *((kind, BF16, act, None, 4096) for kind, act in CUTE_PAIRS),
]


@pytest.mark.cute_binary
@pytest.mark.parametrize(("kind", "dtype", "act", "config", "m"), _SAMPLE, ids=name)
def test_cute_kernels(kind, dtype, act, config, m):
    spec = dataclasses.replace(describe(kind.random(8, 512, device="cpu")), n=4096, k=4096)
    problem = Problem(spec, m, dtype, dtype, Target.named("sm_90"), *resolve_act(spec, act, None))
    variant = planner.variant(problem, Tiling.of(cute.plan(problem, config or Config()).config))
    code = sass.disassemble(cache.ensure(variant, cute.ARCH).read_bytes())
    mnemonics = {instruction.name.split(".")[0] for instruction in code}
    expected = {None: "HGMMA", "fp8": "QGMMA", "int8": "IGMMA"}[act] if variant.name == "wgmma" else "HMMA"
    assert {mnemonic for mnemonic in mnemonics if mnemonic.endswith("MMA")} == {expected}
    assert not sass.spills(code)
    assert not mnemonics & {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"}
    if variant.name == "wgmma":
        assert "UTMALDG" in mnemonics
        assert not sass.clobbered_operands(code)
        assert sass.waits_per_wgmma(code) < 1


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "gfx942"])
def test_triton_kernels(arch):
    process = run_python("-m", "tests.triton_sample", arch)
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert {kernel["format"] for kernel in kernels} == FORMATS.keys()
    for kernel in kernels:
        assert kernel["shared"] <= Target.named(arch).shared_bytes, kernel
        assert kernel["mma"] and not kernel["clobbered"], kernel
        assert (kernel["plan"] == "dot_scaled") == any("block_scale" in mma for mma in kernel["mma"]), kernel
        if kernel["act"] in ("fp8", "int8"):
            narrow = any(word in mma for mma in kernel["mma"] for word in ("e4m3", "f8f6f4", "s8", "i8"))
            assert narrow != kernel["emulated"], kernel


def test_the_operand_check_sees_a_write_in_the_next_iteration():
    def loop(pending):
        return [
            sass.Instruction(False, "LDS", "R9, [R0]"),
            sass.Instruction(False, "HGMMA.64x8x16.F32", "R24, R8, gdesc[UR4], R24, gsb0"),
            sass.Instruction(False, "WARPGROUP.DEPBAR.LE", f"gsb0, {pending:#x}"),
            sass.Instruction(True, "BRA", "0x0"),
        ]

    assert sass.clobbered_operands(loop(1)) and not sass.clobbered_operands(loop(0))
