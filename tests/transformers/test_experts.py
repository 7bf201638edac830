"""Mixture-of-experts models of transformers, against twins that hold the dequantized weights as floats."""

import copy
import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

import qmm
from qmm.checkpoints.bits import pack_bits
from qmm.cli import main
from qmm.nn import Experts, Linear, load_model, quantize_model
from tests.support import FP16, FP32, assert_same_weight, shared
from tests.transformers.support import (
    EXPERTS,
    TOKENS,
    Auto,
    QmmConfig,
    as_gptq,
    as_modelopt,
    edit_config,
    logits,
    mixture,
    saved,
    tiny,
    transformers,
)

pytestmark = pytest.mark.usefixtures("on_the_reference")

GPTQ = {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32, "sym": False}


def twin_of(model, dense):
    twin = copy.deepcopy(dense)
    twin.set_experts_implementation("eager")
    for name, module in model.named_modules():
        if isinstance(module, Linear):
            twin.get_submodule(name).weight.data = qmm.dequantize(module.to_quantized())
        elif isinstance(module, Experts):
            for part, projection in module.named_children():
                w = qmm.dequantize(projection.to_quantized())
                twin.get_parameter(f"{name}.{part}_proj").data = w.mT if dense.config.model_type == "gpt_oss" else w
    return twin


def assert_close(model, twin):
    assert isinstance(model.get_submodule(EXPERTS), Experts)
    assert (logits(model) - logits(twin)).norm() < 1e-5 * logits(twin).norm()


def rewrite(folder, tensors, config):
    (folder / "model.safetensors").unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, folder / "model.safetensors")
    edit_config(folder, quantization_config=config)


@pytest.mark.parametrize(
    ("model_type", "format", "sparse"),
    [("gpt_oss", "mxfp4", False), ("qwen3_moe", "nvfp4", False), ("mixtral", "int8", True)],
)
def test_every_writer_meets_every_reader(model_type, format, sparse, tmp_path):
    dense, options = mixture(model_type), {"method": "absmax", "sparse": sparse}
    source, expected = saved(dense, tmp_path / "source"), copy.deepcopy(dense)
    report = quantize_model(expected, format, **options)
    assert EXPERTS in report.quantized and sum("routes tokens" in why for why in report.skipped.values()) == 1
    assert_close(expected, twin_of(expected, dense))
    w, down = dense.get_parameter(f"{EXPERTS}.down_proj"), expected.get_submodule(EXPERTS).down.to_quantized()
    assert_same_weight(qmm.quantize(w.mT if model_type == "gpt_oss" else w, format, **options), down)
    assert down.sparse == expected.model.layers[0].self_attn.q_proj.to_quantized().sparse == sparse

    on_the_fly = Auto.from_pretrained(source, quantization_config=QmmConfig(format, **options))
    assert on_the_fly.qmm_report == report and torch.equal(logits(on_the_fly), logits(expected))
    flags = ["--format", format, "--method", "absmax", *["--sparse"] * sparse]
    assert main(["quantize", str(source), "-o", str(tmp_path / "command"), *flags]) == 0
    for folder in (
        saved(expected, tmp_path / "in_place"),
        saved(on_the_fly, tmp_path / "sharded", max_shard_size="9KB"),
        tmp_path / "command",
        saved(load_model(tmp_path / "command"), tmp_path / "again"),
    ):
        model, found = Auto.from_pretrained(folder, output_loading_info=True)
        assert not any(found.values()) and model.config.quantization_config == QmmConfig(format, **options)
        for each in (model, load_model(folder)):
            assert torch.equal(logits(each), logits(expected))
            assert_same_weight(down, each.get_submodule(EXPERTS).down.to_quantized())


def test_gpt_osss_own_blocks(tmp_path):
    twin = mixture("gpt_oss")
    tensors = load_file(saved(twin, tmp_path / "source") / "model.safetensors")
    for key in (f"{EXPERTS}.gate_up_proj", f"{EXPERTS}.down_proj"):
        q = qmm.quantize(tensors.pop(key).mT, "mxfp4", method="absmax")
        tensors |= {f"{key}_blocks": pack_bits(q.codes, 4).unflatten(-1, (-1, 16)), f"{key}_scales": q.scales}
        twin.get_parameter(key).data = qmm.dequantize(q).mT
    rewrite(tmp_path / "source", tensors, {"quant_method": "mxfp4"})
    model = load_model(tmp_path / "source")
    assert_close(model, twin)
    assert_close(Auto.from_pretrained(saved(model, tmp_path / "converted")), twin)
    halved = load_model(tmp_path / "source", dtype=FP16, act="mxfp8").get_submodule(EXPERTS).down
    assert (halved.bias.dtype, halved.weight.dtype, halved.to_quantized().act) == (FP16, FP16, "mxfp8")


@pytest.mark.parametrize(
    ("model_type", "write", "config"),
    [("qwen3_moe", as_gptq, GPTQ), ("mixtral", as_modelopt, {"quant_method": "modelopt", "quant_algo": "FP8"})],
)
def test_experts_that_another_tool_stored_one_by_one(model_type, write, config, tmp_path):
    source = saved(mixture(model_type), tmp_path / "source")
    floats, tensors = load_file(source / "model.safetensors"), {}
    for key, w in floats.items():
        if number := re.search(r"experts\.(\d+)", key):
            torch.manual_seed(int(number[1]))  # an expert's gate and up see one input, and so get one order
            q, parts = write(w)
            parts.pop("k_scale", None)
            floats[key] = qmm.dequantize(q)
            tensors |= {key.removesuffix("weight") + field: part for field, part in parts.items()}
        else:
            tensors[key] = w
    rewrite(source, floats, None)
    twin = Auto.from_pretrained(source)
    rewrite(source, tensors, config)
    model = load_model(source, act="none")
    assert_close(model, twin)
    assert_close(Auto.from_pretrained(saved(model, tmp_path / "converted")), twin)
    assert load_model(source).get_submodule(EXPERTS).down.to_quantized().act == q.act


@pytest.mark.parametrize("ignore", [[], [r"re:.*experts\.1\.w1"]])
def test_a_stack_is_sparse_only_if_all_its_experts_are(ignore, tmp_path):
    floats, tensors = load_file(saved(mixture("mixtral"), tmp_path) / "model.safetensors"), {}
    for key in [key for key in floats if "experts" in key]:
        q = qmm.quantize(floats[key], "fp8", method="absmax", sparse=True)
        floats[key] = qmm.dequantize(q)
        tensors |= {key: q.codes.view(torch.float8_e4m3fn), f"{key}_scale": q.scales}
    rewrite(tmp_path, floats, None)
    twin = Auto.from_pretrained(tmp_path)
    config = {
        "quant_method": "compressed-tensors",
        "config_groups": {"all": {"weights": {"type": "float", "strategy": "channel"}}},
        "sparsity_config": {"sparsity_structure": "2:4", "ignore": ignore},
    }
    rewrite(tmp_path, floats | tensors, config)
    model = load_model(tmp_path)
    assert_close(model, twin)
    assert [part.to_quantized().sparse for part in model.get_submodule(EXPERTS).children()] == [not ignore, True]


def test_experts_that_the_tools_themselves_wrote(tmp_path):
    folder = shared("conformance/checkpoints/gptoss_mxfp4_experts")
    fields, expected = json.loads((folder / "config.json").read_text()), load_file(folder / "expected.safetensors")
    config = fields.pop("quantization_config")
    twin = Auto.from_config(transformers.AutoConfig.for_model(**fields), dtype=FP32).eval()
    rest = {key: w for key, w in load_file(saved(twin, tmp_path) / "model.safetensors").items() if EXPERTS not in key}
    rewrite(tmp_path, rest | load_file(folder / "model.safetensors"), config)
    for key, w in expected.items():
        name = key.removesuffix(".weight").replace(".bias", "_bias")
        twin.get_parameter(name).data = (w.mT if w.ndim == 3 else w).float()
    assert_close(load_model(tmp_path), twin)


def test_skipped_experts_stay_in_floats_through_saving_and_loading(tmp_path):
    dense = mixture("qwen3_moe")
    source, model = saved(dense, tmp_path / "source"), copy.deepcopy(dense)
    assert quantize_model(model, "int8", skip=["down_proj"]).skipped[EXPERTS] == "it matches skip"
    flags = ["--format", "int8", "--skip", "experts"]
    assert main(["quantize", str(source), "-o", str(tmp_path / "command"), *flags]) == 0
    for folder in (saved(model, tmp_path / "saved"), tmp_path / "command"):
        assert qmm.load(folder)[f"{EXPERTS}.10.up_proj.weight"].dtype == FP32
        assert all(torch.equal(logits(read(folder)), logits(model)) for read in (load_model, Auto.from_pretrained))


def test_experts_are_replaced_only_by_their_like():
    for activation in ("gelu", "gelu_pytorch_tanh", "relu"):
        model = copy.deepcopy(dense := mixture("mixtral", hidden_act=activation))
        assert quantize_model(model.model.layers[0].mlp, "int8", method="absmax").quantized == ["experts"]
        assert_close(model, twin_of(model, dense))
    assert quantize_model(model, "int8", method="absmax").skipped[EXPERTS] == "it is quantized already"
    unknown, hooked = mixture("mixtral", hidden_act="mish"), mixture("mixtral")
    hooked.get_submodule(EXPERTS).register_forward_hook(lambda module, inputs, y: -y)
    assert "activation is not one" in quantize_model(unknown, "int8", method="absmax").skipped[EXPERTS]
    assert "hooks" in quantize_model(hooked, "int8", method="absmax").skipped[EXPERTS]
    with pytest.raises(TypeError, match="lone experts"):
        quantize_model(hooked.get_submodule(EXPERTS), "int8")


def test_a_router_that_is_a_linear_layer_stays_in_floats():
    model = tiny("jamba", num_experts=2, attn_layer_offset=1)
    router = model.model.layers[1].feed_forward.router  # an nn.Linear in transformers 5.17
    report = quantize_model(model, "int8", method="absmax")
    assert "routes tokens" in report.skipped["model.layers.1.feed_forward.router"]
    assert model.model.layers[1].feed_forward.router is router and router.weight.is_floating_point()


def test_checkpoints_whose_experts_make_no_layer(tmp_path):
    model = mixture("mixtral")
    floats = load_file(saved(model, tmp_path) / "model.safetensors")
    apart = {key: qmm.quantize(w, "int8", method="absmax") if "experts" in key else w for key, w in floats.items()}
    last = "model.layers.0.block_sparse_moe.experts.2.w2.weight"
    quantize_model(model, "int8", method="absmax")
    fused = dict(qmm.load(saved(model, tmp_path)))
    (key,) = (key for key in fused if key.endswith("experts.down.weight"))
    down = fused.pop(key)
    both = (load_model, Auto.from_pretrained)
    for tensors, readers, message in [
        (apart, [Auto.from_pretrained], "only as qmm saves them, .* use qmm.nn.load_model"),
        (apart | {last: floats[last]}, [load_model], "got down_proj missing or in floats"),
        (apart | {last: qmm.quantize(floats[last], "fp8")}, [load_model], "cannot be joined: .* the same format"),
        (fused, both, "got down_proj missing or in floats"),
        (fused | {key: qmm.parallel.shard(down, 0, 0, 3)}, both, r"must have shape \[3, 64, 32\], got \[1, 64, 32\]"),
    ]:
        qmm.save(tmp_path / "model.safetensors", tensors)
        for read in readers:
            with pytest.raises(ValueError, match=message):
                read(tmp_path)
    qmm.save(tmp_path / "model.safetensors", fused | {key: down})
    edit_config(tmp_path, hidden_act="mish")
    for read in both:
        with pytest.raises(qmm.UnsupportedError, match="is quantized, but its experts' activation"):
            read(tmp_path)


def test_the_command_refuses_a_source_that_lacks_experts(tmp_path, capsys):
    source = saved(mixture("mixtral"), tmp_path / "source")
    tensors = load_file(source / "model.safetensors")
    for lost, message in [("2.w2", "must have shape [3, 64, 32]"), ("2.w1", "do not fit"), ("w2", "got no down_proj")]:
        rewrite(source, {key: w.clone() for key, w in tensors.items() if lost not in key}, None)
        assert main(["quantize", str(source), "-o", str(tmp_path / "out"), "--format", "int8"]) == 2
        assert message in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize("model_type", ["qwen3_moe", "gpt_oss"])
def test_an_adapter_on_the_float_models_experts(model_type, tmp_path):
    peft, dense = pytest.importorskip("peft"), mixture(model_type).float()
    quantize_model(model := copy.deepcopy(dense), "int8")
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], target_parameters=["gate_up_proj", "down_proj"])
    twin, keys, before = peft.get_peft_model(twin_of(model, dense), config), set(model.state_dict()), logits(model)
    for name, parameter in twin.named_parameters():
        if "experts.lora_" in name or "experts.base_layer.lora_" in name:
            parameter.data.normal_(std=0.1)
    twin.save_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True)
    assert (logits(adapted) - before).norm() > 0.05 * before.norm()
    torch.testing.assert_close(logits(copy.deepcopy(adapted).float()), logits(twin), rtol=1e-4, atol=1e-4)
    for one in (twin, adapted):
        one(TOKENS, labels=TOKENS).loss.backward()
    gradients = ({name: x.grad for name, x in one.named_parameters() if "lora_" in name} for one in (adapted, twin))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)
    with pytest.raises(TypeError, match="cannot be merged into packed experts"):
        next(x for x in adapted.modules() if type(x).__name__ == "ParamWrapper").merge(safe_merge=True)
    assert set(adapted.unload().state_dict()) == keys
