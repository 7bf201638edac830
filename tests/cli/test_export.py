"""Exports, read back by qmm. tests/vllm/test_export.py has compressed-tensors and vLLM read them."""

import json

import pytest
import torch

import qmm
from qmm.export import schemes
from tests.cli.exports import MIXTURES, SCHEMES, export, quantized, values
from tests.transformers.support import tiny


@pytest.mark.parametrize("scheme", SCHEMES)
def test_the_values_are_the_same(scheme, tmp_path, capsys):
    format, options = SCHEMES[scheme]
    model = quantized(format, **options)
    assert export(model, tmp_path) == 0 and "warning" not in capsys.readouterr().err
    exported = qmm.load(tmp_path / "out")
    assert exported.method == "compressed-tensors"
    assert {layer.act for layer in exported.quantized.values()} == {options.get("act")}
    # A global scale is stored as its rounded reciprocal.
    slack = 2**-22 if "nvfp4" in str(SCHEMES[scheme]) else 0
    torch.testing.assert_close(values(qmm.nn.load_model(tmp_path / "out")), values(model), rtol=slack, atol=0)
    if format == "nvfp4":
        assert len({float(exported[f"model.layers.0.self_attn.{x}_proj.weight"].global_scale) for x in "qkv"}) == 1


@pytest.mark.parametrize("model_type", MIXTURES)
@pytest.mark.parametrize(("format", "group_size"), [("nvfp4", None), ("fp8", (128, 128)), ("int4", 32)])
def test_each_expert_becomes_three_layers(model_type, format, group_size, tmp_path):
    model = tiny(model_type, num_hidden_layers=1, num_experts_per_tok=2, **MIXTURES[model_type])
    experts = quantized(format, model, group_size=group_size).model.layers[0].mlp.experts
    assert export(model, tmp_path) == 0
    exported, gate_up = qmm.load(tmp_path / "out"), qmm.dequantize(experts.gate_up.to_quantized())
    gate, up = (gate_up[:, ::2], gate_up[:, 1::2]) if model_type == "gpt_oss" else gate_up.chunk(2, 1)
    parent, names = "mlp", ("gate_proj", "up_proj", "down_proj")
    if model_type == "mixtral":
        parent, names = "block_sparse_moe", ("w1", "w3", "w2")
    for name, stack in zip(names, (gate, up, qmm.dequantize(experts.down.to_quantized())), strict=True):
        found = [qmm.dequantize(exported[f"model.layers.0.{parent}.experts.{e}.{name}.weight"]) for e in range(3)]
        torch.testing.assert_close(torch.stack(found), stack, rtol=2**-22 * (format == "nvfp4"), atol=0)
    if model_type == "gpt_oss":
        assert torch.equal(exported["model.layers.0.mlp.experts.2.up_proj.bias"], experts.gate_up.bias[2, 1::2])
    ignored = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["ignore"]
    assert {"lm_head", f"model.layers.0.{parent}.{'router' if model_type == 'gpt_oss' else 'gate'}"} <= set(ignored)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("int4_fp8", {}, "down_proj.weight: compressed-tensors has no equivalent of int4_fp8"),
        ("fp8_e5m2", {}, "no equivalent of fp8_e5m2"),
        ("int8", {"act": "fp8"}, "no equivalent of int8 with act='fp8'"),
        ("nvfp4", {"act": "nvfp4"}, "no equivalent of nvfp4 activations without an act_scale"),
    ],
)
def test_what_has_no_equivalent_is_named(format, options, message, tmp_path, capsys):
    model = quantized(format, tiny(num_hidden_layers=1), method="absmax", **options)
    assert export(model, tmp_path) == 2 and message in capsys.readouterr().err
    assert not any((tmp_path / "out").iterdir())
    assert export(model, tmp_path, "--act", "none") == (0 if options else 2)


@pytest.mark.parametrize(
    ("format", "options", "message"),
    [
        ("nvfp4", {"method": "absmax"}, "it needs one global scale"),
        ("int4", {"overrides": {"v_proj": "int8"}}, "it needs one scheme"),
        ("fp8", {"group_size": 32}, "no kernel for fp8 in groups"),
    ],
)
def test_what_vllm_cannot_serve_gets_a_warning(format, options, message, tmp_path, capsys):
    assert export(quantized(format, tiny(num_hidden_layers=1), **options), tmp_path) == 0
    assert message in capsys.readouterr().err


def test_a_shared_global_scale_changes_only_groups_that_are_nearly_zero():
    w = torch.randn(3, 16) * torch.tensor([[1], [0], [1e-4]])
    q = qmm.quantize(w, "nvfp4", global_scale=2.0**-9)
    shared, changed = schemes.rebase(q, torch.tensor(2.0**-5))
    difference = (qmm.dequantize(shared) - qmm.dequantize(q)).abs()
    assert changed == 1 and not difference[:2].any() and 0 < difference.max() <= 6 * 2.0 ** (-10 - 5)


def test_experts_in_a_format_of_their_own_are_targeted_by_pattern(tmp_path):
    model = tiny("mixtral", num_experts_per_tok=2, **MIXTURES["mixtral"])
    assert export(quantized("int4", model, group_size=32, overrides={"0.mlp.experts": "mxfp4"}), tmp_path) == 0
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    assert groups["group_1"]["targets"][0] == r"re:model\.layers\.0\.block_sparse_moe\.experts\.\d+\.w1$"
    torch.testing.assert_close(values(qmm.nn.load_model(tmp_path / "out")), values(model), rtol=0, atol=0)
