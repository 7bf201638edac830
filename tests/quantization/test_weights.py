import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import load_file

import qmm
from qmm.elements import E2M1, E2M3, E3M2, E4M3, E5M2
from qmm.formats import FORMATS, group_extent
from tests.support import BF16, DEVICE, FP16, FP32, kinds, seeds, shared

MX_FORMATS = {"e2m1": "mxfp4", "e2m3": "mxfp6_e2m3", "e3m2": "mxfp6_e3m2", "e4m3": "mxfp8", "e5m2": "mxfp8_e5m2"}


def vectors(name):
    return load_file(shared(f"conformance/numeric/{name}.safetensors"), device=str(DEVICE))


def unpacked(codes, like):
    return codes if codes.shape == like.shape else torch.stack((codes & 15, codes >> 4), dim=-1).flatten(-2)


@pytest.mark.parametrize("element", [E2M1, E2M3, E3M2, E4M3, E5M2], ids=lambda element: element.name)
def test_element_codecs_match_ml_dtypes(element):
    data = vectors("elements")
    values, x = data[f"{element.name}.values"], data[f"{element.name}.input"]
    codes = torch.arange(len(values), device=DEVICE).to(torch.uint8)[values.isfinite()]
    assert torch.equal(element.decode(codes).view(torch.int32), values[values.isfinite()].view(torch.int32))
    assert torch.equal(element.encode(x[~x.isnan()]), data[f"{element.name}.code_saturating"][~x.isnan()])


def test_mx_rules_match_torchao():
    data = vectors("mx")
    names = [name.split(".") for name in data if name.endswith(".codes") and not name.startswith("quirk")]
    assert {element for _, element, _, _ in names} == MX_FORMATS.keys()
    for source, element, mode, _ in names:
        x, prefix = data[f"{source}.input"], f"{source}.{element}.{mode}"
        q = qmm.quantize(x, MX_FORMATS[element], method={"floor": "absmax", "rceil": "rceil"}[mode])
        assert torch.equal(q.scales, data[f"{prefix}.scales"].view(torch.uint8)), prefix
        assert torch.equal(q.codes, unpacked(data[f"{prefix}.codes"], x)), prefix
        assert torch.equal(qmm.dequantize(q), data[f"{prefix}.dequant"]), prefix
        if mode == "rceil":
            a = qmm.quantize_activations(x, MX_FORMATS[element])
            assert torch.equal(qmm.dequantize(a), qmm.dequantize(q)), prefix


def test_nvfp4_rule_matches_torchao_above_its_scale_floor():
    data = vectors("nvfp4")
    sources = [name.removesuffix(".codes") for name in data if name.endswith(".codes") and "quirk" not in name]
    assert {"static_scale", "no_tensor_scale"} < set(sources)
    for source in sources:
        x, scales = data[f"{source}.input"], data[f"{source}.scales"].view(torch.uint8)
        tensor_scale = data.get(f"{source}.tensor_scale", torch.ones((), device=DEVICE)).reshape(())
        q = qmm.quantize(x, "nvfp4", method="absmax", global_scale=tensor_scale if "_scale" in source else None)
        assert q.global_scale == tensor_scale, source
        assert torch.equal(q.scales.clamp_min(0x08), scales), source  # torchao stops at 2^-6
        same = (q.scales == scales).repeat_interleave(16, dim=1)
        assert torch.equal(q.codes[same], unpacked(data[f"{source}.codes"], x)[same]), source
        torch.testing.assert_close(qmm.dequantize(q)[same], data[f"{source}.dequant"][same], rtol=2**-22, atol=0)


def squared_error_by_group(q, w):
    height, width = group_extent(q.group_size, *w.shape)
    error = (qmm.dequantize(q, torch.float64) - w).square()
    error = torch.nn.functional.pad(error, (0, -w.shape[1] % width, 0, -w.shape[0] % height))
    return error.view(-1, height, error.shape[1] // width, width).sum((1, 3))


@pytest.mark.parametrize("format", FORMATS)
@settings(max_examples=20)
@given(data=st.data(), n=st.integers(1, 140), k=st.integers(1, 300), exponent=st.integers(-90, 90), seed=seeds)
def test_search_is_never_worse_than_absmax_on_any_group(format, data, n, k, exponent, seed):
    kind = data.draw(kinds(format))
    torch.manual_seed(seed)
    w = (torch.randn(n, k) * torch.randn(n, k).exp() * 2.0**exponent).to(
        DEVICE, data.draw(st.sampled_from([BF16, FP32]))
    )
    searched, plain = (
        squared_error_by_group(
            qmm.quantize(w, format, group_size=kind.group_size, symmetric=not kind.zeros, method=method), w
        )
        for method in ("search", "absmax")
    )
    rounding = 2.0**-44 * w.double().square().sum()  # of fp32 scales, where both fit all but exactly
    assert (searched <= plain + rounding).all()
    assert plain.sum() < 0.5 * w.double().square().sum()


@pytest.fixture(scope="module")
def smollm2_linears():
    hub = pytest.importorskip("huggingface_hub")
    try:
        path = hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "model.safetensors")
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    return [w.to(DEVICE) for name, w in load_file(path).items() if name.endswith("_proj.weight")]


@pytest.mark.parametrize(
    ("format", "group_size", "plain", "searched"),
    [("int4", 64, 19.35, 20.4), ("nvfp4", 16, 20.47, 21.7), ("mxfp4", 32, 18.59, 18.85)],
)
def test_decibels_on_real_weights(smollm2_linears, format, group_size, plain, searched):
    def decibels(method):
        quantized = ((qmm.quantize(w, format, group_size=group_size, method=method), w) for w in smollm2_linears)
        noise = sum((qmm.dequantize(q) - w).double().square().sum() for q, w in quantized)
        return 10 * math.log10(sum(w.double().square().sum() for w in smollm2_linears) / noise)

    assert len(smollm2_linears) == 210
    assert decibels("absmax") == pytest.approx(plain, abs=0.02)
    assert decibels("search") >= searched


@pytest.mark.parametrize(("format", "divisor"), [("int4", 7.5), ("int8", 127), ("fp8", 448), ("fp8_e5m2", 57344)])
@pytest.mark.parametrize("group_size", ["channel", "tensor"])
def test_absmax_scale_over_several_chunks(format, divisor, group_size):
    w = torch.randn(600, 1000)
    amax = w.abs().amax(1, keepdim=True) if group_size == "channel" else w.abs().max().reshape(1, 1)
    q = qmm.quantize(w.to(DEVICE), format, group_size=group_size, method="absmax")
    assert torch.equal(q.scales.cpu(), amax / divisor)
    assert (qmm.dequantize(q).cpu() - w).norm() < 0.25 * w.norm()


@pytest.mark.parametrize("method", ["absmax", "search"])
@pytest.mark.parametrize("format", FORMATS)
def test_zero_blocks_stay_exactly_zero(format, method):
    w = torch.ones(4, 128, device=DEVICE)
    w[2] = 0
    back = qmm.dequantize(qmm.quantize(w, format, method=method))
    assert not back[2].any() and (back - w).abs().max() < 0.13
    assert not qmm.dequantize(qmm.quantize(0 * w, format, method=method)).any()


def test_a_block_scale_saturates():
    q = qmm.quantize(torch.full((1, 16), 6000.0, device=DEVICE), "nvfp4", global_scale=1)
    assert q.scales.item() == 0x7E and (qmm.dequantize(q) == 2688).all()


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
def test_a_weight_that_is_not_finite_is_refused(value):
    w = torch.ones(3, 40, device=DEVICE)
    w[1, 39] = value
    with pytest.raises(ValueError, match="w must be finite"):
        qmm.quantize(w, "int4")


def test_default_scale_dtypes():
    w = torch.randn(4, 128, device=DEVICE)
    assert [qmm.quantize(w.to(dtype), "int4").scales.dtype for dtype in (FP16, BF16, FP32)] == [FP16, BF16, BF16]
    assert qmm.quantize((w * 1e-5).half(), "int4").scales.dtype == BF16
    assert qmm.quantize(w.half(), "int4", group_size="channel").scales.dtype == FP32
    assert qmm.quantize(w.half(), "fp8", group_size=(128, 128)).scales.dtype == FP32
    with pytest.raises(ValueError, match="scale_dtype must be"):
        qmm.quantize(w * 1e9, "int4", scale_dtype=FP16)


@pytest.mark.gpu
@pytest.mark.parametrize("format", FORMATS)
def test_temporaries_weigh_less_than_the_weight(format):
    w = torch.randn(4096, 4096, device=DEVICE, dtype=BF16)

    def checked(step, *arguments):
        torch.cuda.reset_peak_memory_stats()
        result = step(*arguments)
        assert torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated() <= w.nbytes
        return result

    checked(qmm.pack, checked(qmm.quantize, w, format))
