"""peft as people use it, and the way back to floats."""

import copy
import re

import pytest
import torch

import qmm
from qmm.nn import load_model, quantize_model
from qmm.nn.packed_module import PackedModule
from tests.support import BF16, FP32
from tests.transformers.support import TOKENS, Auto, QmmConfig, logits, mixture, saved, tiny, transformers

peft = pytest.importorskip("peft")
INT8 = {"format": "int8", "method": "absmax"}
STACKS = {"target_modules": ["q_proj"], "target_parameters": ["gate_up_proj", "down_proj"]}


def pair(model):
    """The model quantized, in fp32, and its twin in floats."""
    quantize_model(model.float(), **INT8)
    return model, copy.deepcopy(model).dequantize()


def adapted(model, **options):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, **options))
    for parameter in (x for x in model.parameters() if x.requires_grad):
        parameter.data.normal_(std=0.1)
    return model.eval()


def assert_same_logits(one, other):
    torch.testing.assert_close(logits(one), logits(other), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("way", ["from_pretrained", "load_model"])
def test_the_stock_qlora_recipe_checkpoints_and_stays_in_16_bits(way, tmp_path):
    model = Auto.from_pretrained(saved(tiny("qwen2"), tmp_path / "float"), quantization_config=QmmConfig(**INT8))
    model = model if way == "from_pretrained" else load_model(saved(model, tmp_path / "int8"), device="cpu")
    model = adapted(peft.prepare_model_for_kbit_training(model), target_modules="all-linear", bias="all").train()
    seen = []
    model.get_base_model().model.layers[0].self_attn.q_proj.base_layer.register_forward_pre_hook(
        lambda _, inputs: seen.append(inputs[0].dtype)
    )
    model(TOKENS, labels=TOKENS, use_cache=False).loss.backward()
    assert seen == [BF16, BF16]  # The second call is the recomputation.
    assert all(x.grad.any() for x in model.parameters() if x.requires_grad)


def test_an_adapters_input_is_widened_only_without_autocast():
    quantize_model(model := tiny(), **INT8)
    model, seen = copy.deepcopy(adapted(model, target_modules=["o_proj"])), []
    first = model.get_base_model().model.layers[0].self_attn.o_proj.lora_A["default"]
    first.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    for enabled in (False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            logits(model)
    assert seen == [FP32, BF16, FP32]


def test_a_tasks_head_stays_in_floats_and_trains(tmp_path):
    classifier = transformers.AutoModelForSequenceClassification
    model = classifier.from_pretrained(saved(tiny(), tmp_path), quantization_config=QmmConfig(**INT8))
    assert model.qmm_report.skipped["score"] == "it is the output head"
    model = adapted(model, task_type="SEQ_CLS")
    model(TOKENS, labels=torch.tensor([1])).loss.backward()
    assert model.score.modules_to_save["default"].weight.grad.any()


@pytest.mark.parametrize("name", ["down_proj", "mlp"])
def test_a_quantized_layer_cannot_be_trained_whole(name):
    with pytest.raises(TypeError, match="modules_to_save must hold no quantized layer"):
        adapted(pair(tiny())[0], modules_to_save=[name])


def test_an_adapter_on_a_linear_layers_parameter_is_not_passed_over():
    with pytest.raises(ValueError, match=r"(?s)format='int8'.*weight"):
        logits(adapted(pair(tiny())[0], target_modules=["q_proj"], target_parameters=["up_proj.weight"]))


@pytest.mark.parametrize(
    ("build", "options"),
    [
        (tiny, {"target_modules": "all-linear", "use_dora": True}),
        (lambda: tiny("gpt2"), {"target_modules": ["attn.c_proj", "c_fc"]}),
        (lambda: mixture("qwen3_moe"), {"target_modules": "all-linear"}),
        (lambda: mixture("gpt_oss"), STACKS | {"bias": "all"}),
    ],
    ids=["dora", "conv1d", "all-linear", "biases"],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_a_float_models_adapter_applies_and_merges_after_dequantize(build, options, tmp_path):
    dense = build()
    kinds, count = [type(x) for x in dense.modules()], dense.num_parameters()
    model, twin = pair(dense)
    assert [type(x) for x in twin.modules()] == kinds and model.num_parameters() == twin.num_parameters() == count
    assert_same_logits(model, twin)
    trained = adapted(twin, **options)
    model = peft.PeftModel.from_pretrained(model, saved(trained, tmp_path / "adapter"))
    assert_same_logits(model, trained)
    with pytest.raises((AttributeError, TypeError), match=r"call model.dequantize\(\) first"):
        copy.deepcopy(model).merge_and_unload()
    model.dequantize()
    merged = model.merge_and_unload()
    assert not any(isinstance(x, PackedModule) for x in merged.modules())
    assert_same_logits(Auto.from_pretrained(saved(merged, tmp_path / "merged"), dtype=FP32), trained)
    assert not re.search("qmm|quantiz", (tmp_path / "merged" / "config.json").read_text())


def test_transformers_loads_an_adapter_and_dequantizes_what_it_loaded(tmp_path):
    model, twin = pair(mixture("gpt_oss"))
    model = Auto.from_pretrained(saved(model, tmp_path / "int8"), dtype=FP32)
    trained = adapted(twin, **STACKS)
    found = model.load_adapter(saved(trained, tmp_path / "adapter"))
    assert not found.missing_keys and not found.unexpected_keys
    assert_same_logits(model, trained)
    assert_same_logits(model.dequantize(), trained)
    assert {x.dtype for x in pair(tiny())[0].dequantize(BF16).parameters()} == {BF16}


def test_adapters_on_experts_add_up_and_one_is_never_multiplied_out(monkeypatch):
    models = pair(mixture("qwen3_moe"))
    for model in models:
        torch.manual_seed(0)
        model = adapted(model, **STACKS)
        with monkeypatch.context() as patch:
            patch.setattr("qmm.nn.adapters.row_ranges", None)
            logits(model)
        model.add_adapter("second", peft.LoraConfig(r=3, init_lora_weights=False, **STACKS))
        model.base_model.set_adapter(["default", "second"])
    assert_same_logits(*models)


def test_the_example_fine_tunes_saves_and_reloads(capsys, tmp_path):
    from examples import fine_tune

    try:
        folder = qmm.load(fine_tune.MODEL).folder
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    # Two of its thirty blocks, since the reference takes seconds over each pass of them all.
    Auto.from_pretrained(folder, num_hidden_layers=2).save_pretrained(tmp_path)
    transformers.AutoTokenizer.from_pretrained(folder).save_pretrained(tmp_path)
    fine_tune.main(["--model", str(tmp_path), "--format", "int8", "--method", "absmax", "--steps", "3"])
    losses = [float(x) for x in re.findall(r"loss (\S+)", capsys.readouterr().out)]
    assert len(losses) == 4 and losses == sorted(losses, reverse=True) and losses[-1] < 0.7 * losses[0]
