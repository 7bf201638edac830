"""What the compilers make of a covering sample of kernels; this needs no GPU."""

import dataclasses
import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import qmm
from qmm import backends
from qmm.backends import cute
from qmm.backends.base import Config, Problem, Target
from qmm.backends.cute.hopper.variant import Hopper
from qmm.backends.cute.runtime import cache
from qmm.formats import FORMATS
from qmm.layouts.packing import describe
from qmm.ops import layer
from qmm.ops.checks import resolve_act
from tests.backends.triton import sample as triton_sample
from tests.support import BF16, FP16, KINDS, Kind, needs_compiler, run_python
from tests.tilings import (
    BYTE_PAIRS,
    CUTE_PAIRS,
    DIRECT,
    DRAINED,
    EPILOGUES,
    GROUPED,
    HOPPER_SPARSE,
    LAYERS,
    MMA,
    QUANTIZING,
    SM120_PAIRS,
    TILINGS,
    TWO_DECODERS,
    UNFILLED,
    few_rows,
    multistage,
    name,
    sm120_tiles,
    wgmma,
)
from tools import hazards, sass

_DECODERS = [
    (kind, (BF16, FP16)[i % 2], None, (MMA, wgmma(32, 128, 8, 3))[i // 2 % 2], 1) for i, kind in enumerate(KINDS)
]
# Each format, and the kernels that the planner picks.
_HOPPER_USUAL = [
    *_DECODERS[: len(FORMATS)],
    *((Kind(format), BF16, None, None, m) for format in ("int4", "nvfp4", "mxfp4", "fp8") for m in (1, 64, 4096)),
    *((kind, BF16, act, None, 4096) for kind, act in CUTE_PAIRS),
]
_HOPPER_OTHERS = [
    *_DECODERS[len(FORMATS) :],
    *((Kind("int4"), BF16, None, case.values[1], 1) for case in TILINGS if hasattr(case, "marks")),
    *((kind, BF16, act, wgmma(16, 64, 4, 4, 3), 1) for kind, act in CUTE_PAIRS),
    *((kind, BF16, kind.act, config, 1) for kind, config in DIRECT + UNFILLED + TWO_DECODERS[3:]),
    *((kind, dtype, kind.act, config, 1) for kind, dtype, config in HOPPER_SPARSE),
]


def problem_on(arch, kind, dtype=BF16, act=None, m=4096, experts=None):
    spec = dataclasses.replace(describe(kind.random(8, 512, device="cpu")), n=4096, k=4096, experts=experts)
    return Problem(spec, m, dtype, dtype, Target.named(arch), *resolve_act(spec, act, None))


def compiled(problem, config):
    variant, arch = cute.kernel_of(problem, backends.choose(problem, "cute", config))
    code = sass.disassemble(cache.ensure(variant, arch).read_bytes())
    assert not hazards.unwritten_uniform_registers(code)
    # This is `griddepcontrol.wait`, once in the kernel and once in any other of its launch.
    waits = sum(instruction.mnemonic == "ACQBULK" for instruction in code)
    others = variant.workspace_split + variant.combines_apart + (variant.gathers and not variant.by_slot)
    before_leaving = variant.combines_apart and not variant.persistent and not isinstance(variant, Hopper)
    assert waits == (1 + others + before_leaving) * (problem.target.capability >= 90)
    return variant, code


def pytest_generate_tests(metafunc):
    everything = metafunc.config.getoption("--every-tile")
    if metafunc.function is test_hopper_kernels:
        cases = dict.fromkeys(_HOPPER_USUAL + _HOPPER_OTHERS[:: 1 if everything else 3])
        metafunc.parametrize(("kind", "dtype", "act", "config", "m"), list(cases), ids=name)
    if metafunc.function is test_sm120_kernels:
        arches = ("sm_120", "sm_121")
        cases = [
            (arch, *case)
            for i, case in enumerate(sm120_tiles(everything))
            for arch in (arches if everything else [arches[i // 2 % 2]])
        ]
        metafunc.parametrize(("arch", "kind", "tile"), cases, ids=name)


@pytest.mark.cute_binary
def test_sm120_kernels(arch, kind, tile):
    variant, code = compiled(problem_on(arch, kind), dataclasses.replace(tile, split_k=1))
    native = {None: "HMMA.16816", "nvfp4": "OMMA.SF.16864", "mxfp4": "OMMA.SF.16864"}.get(kind.act, "QMMA.SF.16832")
    if kind.sparse:
        native = {"OMMA.SF.16864": "OMMA.SF.SP.168128", "QMMA.SF.16832": "QMMA.SF.SP.16864"}[native]
    assert {instruction.name[: len(native)] for instruction in code if instruction.is_mma} == {native}
    if kind.act is not None:
        mnemonics = {instruction.mnemonic for instruction in code}
        assert "UTMALDG" in mnemonics and ("USETMAXREG" in mnemonics) == variant.donates_registers
        assert not hazards.unfenced_releases(code)
    assert not sass.spills(code)
    assert variant.shared_bytes <= 101_376


@pytest.mark.cute_binary
@pytest.mark.parametrize("config", [MMA, multistage(128, 128, 4, 3)], ids=name)
@pytest.mark.parametrize(("arch", "format"), [("sm_80", "int4_fp8"), ("sm_86", "mxfp4"), ("sm_89", "int4")])
def test_weight_only_kernels_for_older_cards(arch, format, config):
    _, code = compiled(problem_on(arch, Kind(format)), config)
    assert {instruction.mnemonic for instruction in code if instruction.is_mma} == {"HMMA"}
    assert not sass.spills(code)


@pytest.mark.cute_binary
@pytest.mark.parametrize(("arch", "kind", "config"), BYTE_PAIRS, ids=name)
@pytest.mark.small(every=2)
def test_8_bit_pairs_on_mma_sync(arch, kind, config):
    _, code = compiled(problem_on(arch, kind), config)
    assert {x.mnemonic for x in code if x.is_mma} == {"IMMA" if kind.act == "int8" else "QMMA"}
    assert not sass.spills(code) and not hazards.unfenced_releases(code)


@pytest.mark.cute_binary
@pytest.mark.parametrize(("arch", "kind", "tile_m", "dtype"), QUANTIZING, ids=name)
@pytest.mark.small(every=4)
def test_a_product_that_quantizes_fits_the_registers(arch, kind, tile_m, dtype):
    variant, code = compiled(problem_on(arch, kind, dtype), few_rows(tile_m, 8))
    assert variant.quantizer and not sass.spills(code)


@needs_compiler  # Hypothesis draws other tiles on other machines, so no cache holds them all.
@settings(max_examples=60)
@given(
    kind=st.sampled_from([*SM120_PAIRS, Kind("int4"), Kind("int8", 32, zeros=True)]),
    tile_m=st.sampled_from([None, 1, 16, 24, 32, 64, 128, 256, 512]),
    tile_n=st.sampled_from([None, 8, 32, 64, 96, 128, 256]),
    tile_k=st.sampled_from([None, 32, 64, 128, 256, 1024]),
    warps=st.sampled_from([None, None, 2, 4, 8]),
    stages=st.sampled_from([None, None, 1, 2, 5]),
)
def test_a_tile_compiles_or_is_refused_in_a_sentence(kind, **fields):
    try:
        _, code = compiled(problem_on("sm_120", kind), Config(**fields))
    except qmm.UnsupportedError as refusal:
        assert "\n" not in str(refusal) and " these work: " in str(refusal)
    else:
        assert any(instruction.is_mma for instruction in code)


@pytest.mark.parametrize("kind", [*SM120_PAIRS, Kind("int4")], ids=str)
@pytest.mark.parametrize(("field", "value"), [("tile_m", 32), ("tile_n", 128), ("tile_k", 128), ("stages", 2)])
def test_a_tile_with_one_ordinary_field_is_not_refused(kind, field, value, with_compiler):
    plan = backends.choose(problem_on("sm_120", kind), "cute", Config(**{field: value}))
    assert getattr(plan.config, field) == value


@pytest.mark.cute_binary
def test_hopper_kernels(kind, dtype, act, config, m):
    variant, code = compiled(problem_on("sm_90", kind, dtype, act, m), config or Config())
    mnemonics = {instruction.mnemonic for instruction in code}
    expected = {None: "HGMMA", "fp8": "QGMMA", "int8": "IGMMA"}[act] if isinstance(variant, Hopper) else "HMMA"
    assert {mnemonic for mnemonic in mnemonics if mnemonic.endswith("MMA")} == {expected}
    assert all((".SP." in instruction.name) == kind.sparse for instruction in code if instruction.is_mma)
    assert not sass.spills(code)
    assert not mnemonics & {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"}
    if isinstance(variant, Hopper):
        assert "UTMALDG" in mnemonics
        assert not hazards.clobbered_operands(code)
        assert hazards.waits_per_wgmma(code) < 1


@pytest.mark.cute_binary
@pytest.mark.parametrize(("arch", "kind", "config"), GROUPED[::3], ids=name)
def test_grouped_kernels(arch, kind, config):
    _, code = compiled(problem_on(arch, kind, experts=8), config)
    assert any(instruction.mnemonic in ("REDUX", "CREDUX") for instruction in code)
    assert not sass.spills(code)
    assert not hazards.clobbered_operands(code)


@pytest.mark.cute_binary
@pytest.mark.parametrize(
    ("arch", "kind", "config"),
    [*EPILOGUES[2::2], ("sm_90", Kind("int4"), wgmma(256, 128, 8, 3)), ("sm_90", *DIRECT[0])],
    ids=name,
)
def test_an_epilogue_and_a_residual_fit_the_registers(arch, kind, config):
    fused = {"epilogue": qmm.Epilogue("gelu", gated=config.tile_m <= 64), "residual_dtype": BF16}
    _, code = compiled(dataclasses.replace(problem_on(arch, kind), **fused), config)
    assert any(instruction.name.startswith("MUFU.EX2") for instruction in code)
    assert not sass.spills(code) and not hazards.clobbered_operands(code)


@pytest.mark.cute_binary
@pytest.mark.parametrize("experts", [None, 8])
@pytest.mark.parametrize(("kind", "config"), DRAINED, ids=name)
@pytest.mark.small(every=5)
def test_outputs_are_fenced_before_tma_takes_them(kind, config, experts):
    _, code = compiled(dataclasses.replace(problem_on("sm_90", kind, experts=experts), residual_dtype=BF16), config)
    assert any(x.mnemonic == "UTMASTG" for x in code) and any(x.name.startswith("FENCE.VIEW.ASYNC") for x in code)
    # A load through the stores' sliding map would fault at the start of an allocation.
    assert {x.name for x in code if x.mnemonic == "UTMALDG"} == {"UTMALDG.2D"}
    assert not sass.spills(code) and not hazards.clobbered_operands(code)


@pytest.mark.cute_binary
@pytest.mark.parametrize("gathers", [True, False])
@pytest.mark.parametrize(("arch", "kind", "config", "is_sorted"), [x for x in LAYERS if x[2].kernel != "dot"], ids=name)
@pytest.mark.small(first=10)
def test_an_expert_layers_kernels(arch, kind, config, is_sorted, gathers):
    fused = {"epilogue": qmm.Epilogue("silu", gated=True)} if gathers else {}
    routing = layer.routings(is_sorted, 3)[not gathers]
    variant, code = compiled(dataclasses.replace(problem_on(arch, kind, experts=8), **fused, routing=routing), config)
    assert not sass.spills(code) and not hazards.clobbered_operands(code)
    assert not {instruction.mnemonic for instruction in code} & {"ATOM", "ATOMG", "ATOMS", "RED", "REDG"}
    if isinstance(variant, Hopper) and gathers:
        assert any(instruction.name.startswith("FENCE.VIEW.ASYNC") for instruction in code)
        assert hazards.waits_per_wgmma(code) < 1


@pytest.mark.cute_binary
def test_a_large_tile_of_experts_overlaps_its_mmas():
    _, code = compiled(problem_on("sm_90", Kind("mxfp4"), experts=8), wgmma(144, 256, 8, 4))
    assert hazards.waits_per_wgmma(code) < 1


@pytest.mark.parametrize("arch", triton_sample.SHARES)
def test_triton_kernels(arch, pytestconfig):
    everything = pytestconfig.getoption("--every-tile")
    process = run_python("-m", "tests.backends.triton.sample", arch, *["--every-tile"] * everything)
    assert process.returncode == 0, process.stderr
    kernels = json.loads(process.stdout)
    assert [kernel["format"] for kernel in kernels] == [case[0].format for case in triton_sample.of(arch, everything)]
    for kernel in kernels:
        assert kernel["shared"] <= Target.named(arch).shared_bytes, kernel
        assert kernel["mma"] and not kernel["clobbered"], kernel
        assert (kernel["plan"] == "dot_scaled") == any("block_scale" in mma for mma in kernel["mma"]), kernel
        if kernel["act"] in ("fp8", "int8"):
            narrow = any(word in mma for mma in kernel["mma"] for word in ("e4m3", "f8f6f4", "s8", "i8"))
            assert narrow != kernel["emulated"], kernel


def test_the_kernels_for_training(pytestconfig):
    arches = [*triton_sample.SHARES] if pytestconfig.getoption("--every-tile") else ["sm_90"]
    process = run_python("-m", "tests.backends.triton.sample", "--training", *arches)
    assert process.returncode == 0, process.stderr
    for arch, kernel in zip([arch for arch in arches for _ in range(2)], json.loads(process.stdout), strict=True):
        assert kernel["shared"] <= Target.named(arch).shared_bytes and not kernel["clobbered"], (arch, kernel)


@pytest.mark.parametrize(
    ("mma", "operands"),
    [("HGMMA.64x8x16.F32", "R24, R8, gdesc[UR4], R24"), ("HGMMA.SP.64x8x32.F32", "R24, R12, gdesc[UR4], R24, R9, 0x1")],
)
def test_the_operand_check_sees_a_write_in_the_next_iteration(mma, operands):
    def loop(pending):
        return [
            sass.Instruction("", "LDS", "R9, [R0]"),
            sass.Instruction("", mma, f"{operands}, gsb0"),
            sass.Instruction("", "WARPGROUP.DEPBAR.LE", f"gsb0, {pending:#x}"),
            sass.Instruction("@P0", "BRA", "", targets=(0,)),
        ]

    assert hazards.clobbered_operands(loop(1)) and not hazards.clobbered_operands(loop(0))


@pytest.mark.cute_binary
def test_every_width_is_reached_through_a_jump_table():
    variant, code = compiled(problem_on("sm_90", Kind("int4")), wgmma(256, 128, 8, 3))
    jumps = [instruction for instruction in code if instruction.mnemonic.startswith("BRX")]
    assert jumps and len(variant.token_widths) > 1
    for jump in jumps:
        reached = [next(x.name for x in code[target:] if x.is_mma) for target in jump.targets]
        assert reached == [f"HGMMA.64x{width - variant.fixed_n}x16.F32.BF16" for width in variant.token_widths]
