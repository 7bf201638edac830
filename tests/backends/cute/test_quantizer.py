"""The CuTe kernels for activations give the reference's bits: as codes, as values, and when widening."""

import math

import pytest
import torch

import qmm
from qmm.backends import cute, self_check
from qmm.backends.base import Target
from qmm.backends.conversions import Conversion
from qmm.backends.cute.activations.variant import HELD, MOST_THREADS
from qmm.formats import ACTIVATION_FORMATS, FORMATS
from qmm.ops import operands
from tests import model, simulator
from tests.support import BF16, DEVICE, FP16, FP32, HAS_GPU, Kind, assert_same_activations, assert_widened, awkward_rows

LAYOUTS = [(format, FORMATS[format].resolve_activation_group(None), False) for format in ACTIVATION_FORMATS]
LAYOUTS += [("fp8", 128, False), ("int8", 128, True), ("nvfp4", 32, True), ("mxfp4", 64, True), ("mxfp8", 64, True)]
CASES = [("sm_90", (BF16, FP16, FP32)[i % 3], *layout) for i, layout in enumerate(LAYOUTS)]
CASES += [("sm_80", BF16, *layout) for layout in LAYOUTS if layout[0] in ("fp8", "fp8_e5m2", "nvfp4")]
# M, K, the values' exponent, and a calibrated scale. Between them, a row takes one CTA and many, of every size.
SMALL = [(5, 139, 0, None), (2, 40, -125, 0.013)]
LARGE = [
    (m, k, 0, None) for m, k in ((1, 28672), (16, 4096), (130, 8300), (300, 14336), (270, 33000), (700, 1), (1153, 768))
]
LARGE += [(9, 3000, exponent, scale) for exponent in (-125, -10, 8, 100) for scale in (None, 0.013, "rows")]


@pytest.fixture
def card(request, monkeypatch):
    def install(arch, processors=2):
        if not HAS_GPU and not request.config.getoption("--fill-cache"):
            simulator.convert_as(monkeypatch, arch, processors=processors)
        elif arch != "sm_90":
            model.install(monkeypatch, arch)
            monkeypatch.setattr(Target, "of", lambda device: Target.named(arch))

    return install


def check(dtype, format, group, natural, a, scale):
    options = {"group_size": group, "global_scale": scale, "sparse": natural}
    expected = qmm.reference.quantize_activations(a, format, **options)
    scale = None if scale is None else torch.as_tensor(scale, device=DEVICE)
    assert_same_activations(
        operands.convert(a, Conversion(dtype, format, group, natural, False), scale, "cute"), expected
    )
    assert_widened(operands.convert(a, Conversion(dtype, format, group, True, True), scale, "cute"), expected)
    assert_widened(operands.convert(expected, Conversion(None, format, group, natural, True), None, "cute"), expected)


@pytest.mark.cute
@pytest.mark.small(every=2)
@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case)).replace("torch.", ""))
def test_the_references_bits(case, card):
    arch, dtype, *_ = case
    card(arch)
    for m, k, exponent, scale in SMALL + LARGE * HAS_GPU:
        scale = torch.rand(m, device=DEVICE) + 0.01 if scale == "rows" else scale
        check(*case[1:], awkward_rows(m, k, dtype, exponent).to(DEVICE), scale)


@pytest.mark.cute
@pytest.mark.small
@pytest.mark.parametrize(("processors", "k"), [(2, 4200), (0, 1100)])
def test_a_row_in_parts_and_several_runs_a_thread(processors, k, card):
    card("sm_90", processors)
    a = awkward_rows(1, k, BF16).to(DEVICE)
    for last in (1000, math.inf):
        a[0, -1] = last
        check(BF16, "fp8", None, False, a, None)


@pytest.mark.cute
@pytest.mark.gpu
@pytest.mark.parametrize("format", ["fp8", "int8"])
def test_every_bf16_value_is_divided_exactly(format):
    """The kernel has no division instruction for them."""
    every = torch.arange(-(2**15), 2**15, device=DEVICE).short().view(BF16).nan_to_num(0, 0, 0)
    scales = (torch.rand(600, device=DEVICE) + 1) * torch.linspace(-118, 120, 600, device=DEVICE).round().exp2()
    scales[::2] = scales[::2].bfloat16().float() / 3  # Many quotients are then nearly ties.
    check(BF16, format, None, False, every.expand(600, -1), scales)


@pytest.mark.cute
@pytest.mark.small(every=3)
@pytest.mark.parametrize("case", CASES[: len(LAYOUTS)], ids=lambda case: "-".join(map(str, case[1:])))
def test_from_codes_in_one_kernel(case, card, monkeypatch, request):
    (_, dtype, format, group, natural), element = case, FORMATS[case[2]].element
    card("sm_90")
    for m, k, multiplier in [(4, 139, 0.3), (3, 48, torch.rand(3, device=DEVICE))] + [(200, 9008, None)] * HAS_GPU:
        q = Kind(format, group, dtype, sparse=natural).random(m, k)
        codes, scales = q.codes.clone(), q.scales.T.contiguous().T
        codes[1, -1], scales[2, -1] = 0xFF, 0xFF  # Each spoils its row, where the format has no such value.
        arguments = (format, codes.view(element.dtype) if multiplier is None or k == 48 else codes, scales)
        options = {"group_size": group, "global_scale": multiplier, "sparse": natural, "dtype": FP16}
        with monkeypatch.context() as patch:
            patch.setenv("QMM_BACKEND", "reference")
            expected = qmm.Activations.from_codes(*arguments, **options)
        with monkeypatch.context() as patch:
            if not request.config.getoption("--fill-cache"):
                patch.setattr(qmm.Activations, "_from_plain", None)
            got = qmm.Activations.from_codes(*arguments, **options)
        if element.bits == 4:  # An invalid code does not fit its nibble.
            got._codes[1] = expected._codes[1]
        assert_same_activations(got, expected)


@pytest.mark.cute
@pytest.mark.small
def test_rows_of_no_expert_are_skipped(card, pytestconfig):
    card("sm_90")
    a, live = awkward_rows(3, 64, BF16).to(DEVICE), torch.tensor([2], dtype=torch.int32, device=DEVICE)
    conversion, expected = Conversion(BF16, "fp8", None, False, False), qmm.reference.quantize_activations(a, "fp8")
    kernel = operands._converter(conversion, "cute", Target.of(DEVICE))
    if not pytestconfig.getoption("--fill-cache"):  # which only compiles it
        out = expected._replace(_codes=torch.ones_like(expected._codes))
        simulator.machine.card.map(live.cpu())
        kernel(a, 64, None, out, live.data_ptr())
        assert torch.equal(out._codes[:2], expected._codes[:2]) and (out._codes[2] == 1).all()


@pytest.mark.cute
@pytest.mark.small
@pytest.mark.parametrize("dtype", [BF16, None])
def test_the_first_use_check_sees_a_wrong_converter(dtype, card, pytestconfig):
    card("sm_90")
    conversion = Conversion(dtype, "fp8", None, dtype is not None, True)
    kernel = operands._converter(conversion, "cute", Target.of(DEVICE))
    if not pytestconfig.getoption("--fill-cache"):  # which only compiles it
        self_check.check_converter(kernel, conversion, DEVICE)
    with pytest.raises(qmm.UnsupportedError, match="was wrong on a trial input"):
        self_check.check_converter(lambda a, stride, scale, out, live: out._codes.fill_(1), conversion, DEVICE)


@pytest.mark.parametrize("widens", [False, True])
def test_every_row_is_covered_by_whole_warps(widens):
    target = Target.named("sm_90")
    kernel, _ = cute._row_kernel(Conversion(BF16, "mxfp8", 32, widens, widens), target)
    for m in (1, 2, 16, 100, 200, 5000):
        for k in (1, 129, 4096, 8300, 28672, 32769, 2**24):
            parts, columns, threads, teams, grid = kernel.shares(m, k, target.processors)
            assert (parts - 1) * columns < k <= parts * columns and columns % 128 == 0
            assert columns <= threads * HELD and threads % 32 == 0 and threads * teams <= MOST_THREADS
            assert teams * grid >= m * parts and (teams == 1 or threads == 32)
