"""Whole models: `from_pretrained`, `load_model` and `qmm quantize` all write and read one format."""

import copy
import json
import re
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.utils._python_dispatch import TorchDispatchMode

import qmm
from qmm.checkpoints.container import Stored
from qmm.cli import main
from qmm.nn import Linear, load_model, quantize_model
from tests.checkpoints.support import serve_as_hub
from tests.support import DEVICE, FP16, assert_same_weight, run_python, shared
from tests.transformers.support import (
    TOKENS,
    Auto,
    QmmConfig,
    as_gptq,
    as_modelopt,
    edit_config,
    logits,
    saved,
    tiny,
    transformers,
)

pytestmark = pytest.mark.usefixtures("on_the_reference")

DOWN = "model.layers.1.mlp.down_proj"


def layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear)}


def assert_same_model(expected, model):
    assert layers(expected).keys() == layers(model).keys() != set()
    for name, layer in layers(model).items():
        assert_same_weight(expected.get_submodule(name).to_quantized(), layer.to_quantized().to("cpu"))
    assert torch.equal(logits(expected), logits(model.cpu()))


@pytest.mark.parametrize(
    ("model_type", "fields"),
    [
        ("llama", {"tie_word_embeddings": True}),
        ("qwen2", {}),  # biases
        ("gpt_neox", {}),  # a head with another name in the checkpoint
        ("jamba", {"num_experts": 2, "attn_layer_offset": 1}),  # code that asks whether it is quantized
        ("mixtral", {"num_local_experts": 2}),  # experts that are merged while loading
    ],
)
def test_every_writer_meets_every_reader(model_type, fields, tmp_path):
    source = saved(tiny(model_type, **fields), tmp_path / "source")
    options = {"method": "absmax", "act": "nvfp4", "quantize_head": True}
    expected = Auto.from_pretrained(source)
    report = quantize_model(expected, "nvfp4", **options)
    on_the_fly = Auto.from_pretrained(source, quantization_config=QmmConfig("nvfp4", **options))
    assert_same_model(expected, on_the_fly)
    assert on_the_fly.qmm_report == report
    flags = ["--format", "nvfp4", "--method", "absmax", "--act", "nvfp4", "--quantize-head"]
    assert main(["quantize", str(source), "-o", str(tmp_path / "command"), *flags]) == 0
    for folder in (
        saved(expected, tmp_path / "in_place"),
        saved(on_the_fly, tmp_path / "sharded", max_shard_size="9KB"),
        tmp_path / "command",
        saved(load_model(tmp_path / "command"), tmp_path / "again"),
    ):
        model, found = Auto.from_pretrained(folder, output_loading_info=True)
        assert not any(found.values()) and model.config.quantization_config == QmmConfig("nvfp4", **options)
        assert_same_model(expected, model)
        assert_same_model(expected, load_model(folder, device=DEVICE))


@pytest.fixture
def source(tmp_path):
    return saved(tiny(), tmp_path / "source")


def test_the_config_gives_layers_their_own_formats(source, tmp_path):
    overrides = {"o_proj": "int8", "layers.1": {"format": "int4", "group_size": 32}}
    expected, config = Auto.from_pretrained(source), QmmConfig("nvfp4", overrides=overrides)
    quantize_model(expected, "nvfp4", overrides=overrides)
    model = Auto.from_pretrained(source, quantization_config=config)
    assert_same_model(expected, model)
    assert model.model.layers[1].self_attn.o_proj.to_quantized().format == "int8"
    assert Auto.from_pretrained(saved(expected, tmp_path / "out")).config.quantization_config == config
    with pytest.raises(ValueError, match="'o_porj', which fits none"):
        Auto.from_pretrained(source, quantization_config=QmmConfig("nvfp4", overrides={"o_porj": "int8"}))


@pytest.fixture
def quantized(source, tmp_path):
    config = QmmConfig("int4", group_size=32, method="absmax", act="fp8")
    return saved(Auto.from_pretrained(source, quantization_config=config), tmp_path / "quantized")


def test_dtype_changes_everything_but_the_quantized_layers(quantized):
    expected = qmm.load(quantized)[f"{DOWN}.weight"]
    for model in (
        load_model(quantized, dtype=FP16),
        Auto.from_pretrained(quantized, dtype=FP16),
        load_model(quantized).half(),
    ):
        assert_same_weight(expected, model.get_submodule(DOWN).to_quantized())
        assert logits(model).dtype == model.get_submodule(DOWN).weight.dtype == FP16


def test_the_activation_scheme_is_honoured_unless_overridden(quantized):
    models = [load_model(quantized), load_model(quantized, act="none")]
    assert [{layer.to_quantized().act for layer in layers(model).values()} for model in models] == [{"fp8"}, {"none"}]
    assert not torch.equal(*map(logits, models))


def test_load_model_never_makes_a_dense_weight(quantized):
    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            y = function(*args, **(kwargs or {}))
            assert not (torch.is_tensor(y) and y.shape == (64, 160) and y.is_floating_point() and not y.is_meta)
            return y

    with Watch():
        model = load_model(quantized)
    assert not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers())) and not model.training


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda tensors: tensors.pop("model.norm.weight"), "it lacks model.norm.weight"),
        (lambda tensors: tensors.pop(f"{DOWN}.weight"), f"it lacks {DOWN}.weight"),
        (lambda tensors: tensors.update(stray=torch.ones(1)), "the unexpected stray"),
        (lambda tensors: tensors.update({f"{DOWN}.bias": torch.ones(64)}), f"the unexpected {DOWN}.bias"),
        (lambda tensors: tensors.update({"x.weight": tensors[f"{DOWN}.weight"]}), "the unexpected x.weight"),
        (lambda tensors: tensors.update({"lm_head.weight": tensors[f"{DOWN}.weight"]}), r"\[64, 160\] for \[96, 64\]"),
        (
            lambda tensors: tensors.update({"model.embed_tokens.weight": qmm.quantize(torch.ones(95, 64), "int8")}),
            r"model.embed_tokens.weight as \[95, 64\] for \[96, 64\]",
        ),
    ],
)
def test_a_checkpoint_that_does_not_fit_its_model(quantized, spoil, message):
    tensors = dict(qmm.load(quantized))
    spoil(tensors)
    qmm.save(quantized / "model.safetensors", tensors)
    with pytest.raises(ValueError, match=message):
        load_model(quantized)


@pytest.mark.filterwarnings("ignore:.*KV cache")
@pytest.mark.parametrize(
    ("write", "config"),
    [
        (as_gptq, {"quant_method": "gptq", "checkpoint_format": "gptq_v2", "bits": 4, "group_size": 32, "sym": False}),
        (as_modelopt, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": ["lm_head"]}),
    ],
)
def test_another_tools_checkpoint_loads_and_saves_as_qmms(write, config, source, tmp_path):
    expected, tensors = Auto.from_pretrained(source), load_file(source / "model.safetensors")
    for name in [key.removesuffix(".weight") for key in tensors if key.endswith("_proj.weight")]:
        q, parts = write(tensors.pop(f"{name}.weight"))
        expected.set_submodule(name, Linear.from_quantized(q))
        tensors |= {f"{name}.{field}": part.contiguous() for field, part in parts.items()}
    (source / "model.safetensors").unlink()
    save_file(tensors, source / "model.safetensors")
    edit_config(source, quantization_config=config)
    model = load_model(source)
    assert_same_model(expected, model)
    assert_same_model(expected, Auto.from_pretrained(saved(model, tmp_path / "converted")))


@pytest.mark.parametrize("case", ["awq_gemm_w4_g128", "ct_nvfp4", "deepseek_fp8_block_ragged_n"])
def test_layers_that_the_tools_themselves_wrote(case, tmp_path):
    folder = shared(f"conformance/checkpoints/{case}")
    theirs, fields = qmm.load(folder / "model.safetensors"), json.loads((folder / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(fields))
    del fields["quantization_config"]
    dense = Auto.from_config(transformers.AutoConfig.for_model(**fields))
    rest = {key: tensor.clone() for key, tensor in dense.state_dict().items() if key not in theirs}
    save_file(rest | load_file(folder / "model.safetensors"), tmp_path / "model.safetensors")
    found = layers(load_model(tmp_path))
    assert {f"{name}.weight" for name in found} == theirs.quantized.keys() != set()
    for name, layer in found.items():
        assert_same_weight(theirs[f"{name}.weight"], layer.to_quantized())


def test_no_code_from_a_checkpoint_runs(quantized):
    (quantized / "custom.py").write_text("raise SystemExit('this ran')")
    auto_map = {"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.Model"}
    edit_config(quantized, auto_map=auto_map, attn_implementation="someone/kernel")
    assert load_model(quantized).config._attn_implementation == "sdpa"
    for fields, message in [
        ({"architectures": ["pipeline"]}, "architectures"),
        ({"model_type": "mine"}, "runs no code"),
    ]:
        edit_config(quantized, **fields)
        with pytest.raises(qmm.UnsupportedError, match=message):
            load_model(quantized)


def test_generation_follows_the_checkpoints_settings(quantized):
    (quantized / "generation_config.json").write_text('{"max_new_tokens": 3, "min_new_tokens": 3}')
    assert load_model(quantized).generate(TOKENS).shape == (1, 8)


def test_a_device_map_keeps_its_hooks_and_cannot_offload(source, monkeypatch):
    modeling = pytest.importorskip("accelerate.utils.modeling")
    monkeypatch.setattr(modeling, "check_device_same", lambda *devices: True)  # two CPUs stand in for two GPUs
    config = QmmConfig("int8", method="absmax", quantize_head=True)
    model = Auto.from_pretrained(source, quantization_config=config, device_map={"model": "cpu:0", "lm_head": "cpu:1"})
    assert isinstance(model.lm_head, Linear) and model.lm_head._hf_hook.execution_device == "cpu:1"
    assert torch.equal(logits(model), logits(Auto.from_pretrained(source, quantization_config=config)))
    with pytest.raises(qmm.UnsupportedError, match="must not offload"):
        Auto.from_pretrained(source, quantization_config=config, device_map={"model": "cpu", "lm_head": "disk"})


def test_a_model_whose_code_touches_its_layers_weights(tmp_path):
    config = transformers.T5Config(vocab_size=96, d_model=32, d_kv=16, d_ff=64, num_layers=1, num_heads=2)
    source = saved(transformers.T5ForConditionalGeneration(config), tmp_path / "source")
    model = transformers.T5ForConditionalGeneration.from_pretrained(source, quantization_config=QmmConfig("int8"))
    assert "reads its weight" in model.qmm_report.skipped["encoder.block.0.layer.1.DenseReluDense.wo"]
    again = load_model(saved(model, tmp_path / "quantized"))
    assert torch.equal(*(each(TOKENS, decoder_input_ids=TOKENS).logits for each in (model, again)))


def test_peft_trains_an_adapter(quantized):
    peft = pytest.importorskip("peft")
    base = load_model(quantized, act="none")
    before = copy.deepcopy(base)
    model = peft.get_peft_model(base, peft.LoraConfig(r=4, target_modules="all-linear"))
    optimizer, losses = torch.optim.Adam([p for p in model.parameters() if p.requires_grad], lr=0.01), []
    for _ in range(5):
        optimizer.zero_grad()
        losses.append(model(TOKENS, labels=TOKENS).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    with pytest.raises(AttributeError, match=r"is packed.*call model.dequantize\(\) first"):
        model.merge_adapter()
    assert_same_model(before, model.unload())


def test_the_command_reports_each_layer_and_copies_the_tokenizer(source, tmp_path, capsys):
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("another copy of the weights")
    out = tmp_path / "new" / "folder"
    assert main(["quantize", str(source), "--format", "int4", "--zeros", "--skip", "self_attn", "-o", str(out)]) == 0
    printed, w = capsys.readouterr(), qmm.load(source)[f"{DOWN}.weight"]
    q = qmm.load(out)[f"{DOWN}.weight"]
    error = float(re.search(rf"{DOWN}.weight +64x160 +(\S+)", printed.out)[1])
    assert q.zeros is not None and abs(error - (qmm.dequantize(q) - w).norm() / w.float().norm()) < 1e-4
    assert "Quantized 6 layers" in printed.out and "it matches skip" in printed.out and "100%" in printed.err
    names = {file.name for file in out.iterdir() if "safetensors" not in file.name}
    assert names == {"config.json", "generation_config.json", "tokenizer.json"}


def test_the_command_fetches_the_files_that_it_copies(source, tmp_path, monkeypatch):
    wanted, snapshot = {"LICENSE.md", "NOTICE", "source.spm", "vocab.tiktoken"}, tmp_path / "snapshot"
    for name in wanted:
        (source / name).write_text(name)
    serve_as_hub(monkeypatch, source, snapshot)
    assert main(["quantize", "someone/tiny", "--format", "int8", "-o", str(tmp_path / "out")]) == 0
    assert wanted <= {file.name for file in (tmp_path / "out").iterdir()}


def test_the_command_holds_one_source_tensor_at_a_time(source, tmp_path, monkeypatch):
    read, tensors, alive = Stored.read, [], []

    def watched(stored):
        alive.append(sum(tensor() is not None for tensor in tensors))
        tensors.append(weakref.ref(tensor := read(stored)))
        return tensor

    monkeypatch.setattr(Stored, "read", watched)
    assert main(["quantize", str(source), "--format", "int8", "--method", "absmax", "-o", str(tmp_path / "out")]) == 0
    assert len(alive) == 21 and max(alive) <= 1


def test_the_command_refuses_and_leaves_everything_as_it_was(source, quantized, tmp_path, capsys):
    def refusal(model, out, *flags):
        assert main(["quantize", str(model), "--format", "nvfp4", "-o", str(out), *flags]) == 2
        return capsys.readouterr().err.splitlines()[-1]

    before, out = {file: file.read_bytes() for file in source.iterdir()}, tmp_path / "out"
    assert "new or empty folder" in refusal(source, source)
    assert "quantized by qmm" in refusal(quantized, out)
    assert "symmetric for nvfp4" in refusal(source, out, "--zeros")
    assert "a linear layer to quantize" in refusal(source, out, "--skip", "layers")
    assert before == {file: file.read_bytes() for file in source.iterdir()} and not out.exists()
    tensors = load_file(source / "model.safetensors")
    save_file(tensors | {f"{DOWN}.weight": torch.full((64, 160), torch.nan)}, source / "spoilt.safetensors")
    assert f"{DOWN}.weight: w must be finite" in refusal(source / "spoilt.safetensors", out)
    assert not any(out.iterdir())


def test_the_example_quantizes_saves_reloads_and_generates(capsys):
    from examples import quantize_and_generate

    try:
        folder = qmm.load(quantize_and_generate.MODEL).folder
    except OSError as error:
        pytest.skip(f"the model cannot be downloaded: {error}")
    prompt = "Name the capital of France in one word."
    quantize_and_generate.main(["--model", str(folder), "--format", "int8", "--method", "absmax", "--prompt", prompt])
    assert "Paris" in capsys.readouterr().out


def test_transformers_is_imported_only_on_request():
    code = (
        "import sys, qmm, qmm.cli; qmm.nn.Linear, qmm.parallel.shard; assert 'transformers' not in sys.modules; "
        "sys.modules['transformers'] = None; from qmm import QmmConfig"
    )
    assert "pip install 'qmm-kernels[transformers]'" in run_python("-c", code).stderr.splitlines()[-1]
