"""Checkpoints as tools lay them out, against a float twin that transformers loads by itself."""

import copy
import json
import re
import warnings
import weakref

import pytest
import torch
from safetensors.torch import load_file, save_file

import qmm
from qmm.checkpoints.bits import pack_bits
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.cli import main
from qmm.nn import Experts, Linear, load_model, quantize_model
from qmm.nn.packed_module import PackedModule
from tests.support import BF16, FP16, FP32
from tests.transformers.architectures import random_model
from tests.transformers.support import TOKENS, Auto, QmmConfig, edit_config, saved, tiny, transformers

pytestmark = pytest.mark.usefixtures("on_the_reference")

E4M3 = torch.float8_e4m3fn
INT8_FLAGS = ["--format", "int8", "--method", "absmax"]


def fp8(w, group="channel", scale="weight_scale", **scalars):
    q = qmm.quantize(w, "fp8", group_size=group, method="absmax")
    scalars = {name: torch.full(w.shape[:-2], value) for name, value in scalars.items()}
    return {"weight": q.codes.view(E4M3), scale: q.scales} | scalars, q


def blocks(w):
    return fp8(w, (128, 128), "weight_scale_inv")


def static(w):
    return fp8(w, "tensor", "weight_scale_inv", activation_scale=0.5)


def nvfp4(w):
    q = qmm.quantize(w, "nvfp4", method="absmax")
    parts = {"weight": pack_bits(q.codes, 4), "weight_scale": q.scales.view(E4M3), "weight_scale_2": q.global_scale}
    return parts | {"input_scale": torch.tensor(0.01)}, q


def gptq(w, format="int4", group=32):
    q, bits = qmm.quantize(w, format, group_size=group, method="absmax", scale_dtype=FP16), int(format[3:])
    zeros = torch.full((q.scales.shape[1], -(-len(w) // 8) * 8), 2 ** (bits - 1) - 1, dtype=torch.uint8)
    words = [pack_bits(fields, bits).view(torch.int32) for fields in (q.codes, zeros)]
    return {"qweight": words[0].T, "qzeros": words[1], "scales": q.scales.T}, q


CONFIGS = {
    fp8: {
        "quant_method": "compressed-tensors",
        "config_groups": {"g": {"weights": {"type": "float", "group_size": -1}}},
    },
    blocks: {"quant_method": "fp8", "weight_block_size": [128, 128]},
    static: {"quant_method": "fp8", "activation_scheme": "static"},
    nvfp4: {"quant_method": "modelopt", "quant_algo": "NVFP4"},
    gptq: {"quant_method": "gptq", "bits": 4, "group_size": 32},
}


@torch.no_grad()
def logits(model):
    return model(input_ids=TOKENS, use_cache=False).logits


class Written:
    """A model's tensors: `stored` as a tool would write them, and `floats` with the same values for the twin."""

    def __init__(self, name, folder, **fields):
        self.kind, self.folder = getattr(transformers, name), folder / "quantized"
        self.twin = saved(random_model(name, **fields), folder / "twin")
        self.floats = {key: w.clone() for key, w in load_file(self.twin / "model.safetensors").items()}
        self.stored = dict(self.floats)

    def matching(self, pattern):
        keys = [key for key in self.floats if re.search(pattern, key)]
        assert keys
        return keys

    def put(self, prefix, write, w):
        parts, q = write(w)
        self.stored |= {prefix + suffix: part for suffix, part in parts.items()}
        return q if torch.is_tensor(q) else qmm.dequantize(q)

    def layers(self, write, pattern, transposed=False):
        for key in self.matching(pattern + r"\.weight$"):
            w = self.stored.pop(key)
            values = self.put(key.removesuffix("weight"), write, w.mT if transposed else w)
            self.floats[key] = values.mT if transposed else values
        return self

    def split(self, write, name="{e}.{role}", transposed=False, interleaved=False, fused=False):
        for key in self.matching(r"experts\.(gate_up|down)_proj$"):
            (prefix, _, role), w = key.rpartition("."), self.stored.pop(key).clone()
            self.floats[key], bias = w, self.stored.pop(f"{key}_bias", None)
            w, rows = w.mT if transposed else w, {role: slice(None)}
            if role == "gate_up_proj" and not fused:
                half = w.shape[1] // 2
                cuts = (slice(0, None, 2), slice(1, None, 2)) if interleaved else (slice(half), slice(half, None))
                rows = dict(zip(("gate_proj", "up_proj"), cuts, strict=True))
            for e in range(len(w)):
                for role, cut in rows.items():
                    layer = f"{prefix}.{name.format(e=e, role=role)}."
                    w[e, cut] = self.put(layer, write, w[e, cut].clone())
                    self.stored |= {} if bias is None else {f"{layer}bias": bias[e, cut]}
        return self

    def stacks(self, write, ending=lambda suffix: suffix[6:], transposed=False, turned=False):
        """Quantize whole stacks. They are [E, K, N] in both models if `transposed`, and only as stored if `turned`."""
        for key in self.matching(r"experts\.(gate_up|down)_proj$"):
            parts, q = write(self.floats[key].mT if transposed else self.floats[key])
            self.floats[key] = qmm.dequantize(q).mT if transposed else qmm.dequantize(q)
            for suffix, part in parts.items():
                name = key if suffix == "weight" else key + (ending(suffix) if "weight" in suffix else f"_{suffix}")
                self.stored[name] = part.mT if part.ndim == 3 and (transposed or turned) else part
        return self

    def write(self, config, **fields):
        self.folder.mkdir(exist_ok=True)
        for folder, tensors in ((self.folder, self.stored), (self.twin, self.floats)):
            (folder / "model.safetensors").unlink(missing_ok=True)
            save_file({key: x.contiguous().clone() for key, x in tensors.items()}, folder / "model.safetensors")
        (self.folder / "config.json").write_text((self.twin / "config.json").read_text())
        edit_config(self.folder, quantization_config=CONFIGS[config] if callable(config) else config, **fields)
        return self

    def check(self, packed):
        """The model has the twin's logits and that many packed weights, and so has what it saves, for both readers."""
        model, expected = load_model(self.folder, act="none"), logits(self.kind.from_pretrained(self.twin))
        assert (logits(model) - expected).norm() < 1e-5 * expected.norm()
        again = saved(model, self.folder.parent / "again")
        reopened, found = self.kind.from_pretrained(again, output_loading_info=True)
        assert not any(found.values())
        for each in (model, reopened, load_model(again)):
            assert sum(isinstance(module, PackedModule) for module in each.modules()) == packed
            assert torch.equal(logits(each), logits(model))
        return model


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("Gemma4ForCausalLM", nvfp4, {}),
        ("Qwen3VLMoeForConditionalGeneration", gptq, {"name": "{role}.{e}"}),
        ("Llama4ForCausalLM", fp8, {"transposed": True}),
        ("GptOssForCausalLM", blocks, {"transposed": True, "interleaved": True}),
        ("GptOssForCausalLM", nvfp4, {"transposed": True, "fused": True, "name": "{role}s.{e}"}),
    ],
)
def test_a_layer_for_each_expert_where_the_float_model_has_stacks(name, write, options, tmp_path):
    Written(name, tmp_path).split(write, **options).write(write).check(packed=2)


def test_split_experts_that_stayed_in_floats(tmp_path):
    case = Written("GptOssForCausalLM", tmp_path).layers(fp8, "q_proj")
    case.split(lambda w: ({"weight": w}, w), transposed=True, interleaved=True).write(fp8).check(packed=1)


def test_a_split_expert_that_is_missing(tmp_path):
    case = Written("Gemma4ForCausalLM", tmp_path).split(fp8)
    case.stored = {key: x for key, x in case.stored.items() if "experts.1.up_proj" not in key}
    with pytest.raises(ValueError, match=r"must give each of the 3 experts of \S+ 64 rows"):
        load_model(case.write(fp8).folder)


@pytest.mark.parametrize(
    ("name", "write", "options"),
    [
        ("Qwen3VLMoeForConditionalGeneration", blocks, {"turned": True}),
        ("Mistral4ForCausalLM", static, {}),
        ("GptOssForCausalLM", static, {"transposed": True}),  # Its `down` is square.
        ("Llama4ForCausalLM", fp8, {"transposed": True}),
    ],
)
def test_fp8_stacks(name, write, options, tmp_path):
    config = {"quant_method": "fbgemm_fp8"} if write is fp8 else write
    Written(name, tmp_path).stacks(write, **options).write(config).check(packed=2)


def test_modelopts_transposed_nvfp4_stacks(tmp_path):
    def write(w):
        parts, q = nvfp4(w.flatten(0, 1))
        parts |= {name: parts[name].unflatten(0, w.shape[:2]) for name in ("weight", "weight_scale")}
        return parts, qmm.Quantized("nvfp4", q.codes.view(w.shape), parts["weight_scale"], global_scale=q.global_scale)

    case = Written("Llama4ForCausalLM", tmp_path).stacks(write, lambda suffix: f"_{suffix}", transposed=True)
    case.write(nvfp4).check(packed=2)


@pytest.mark.parametrize("write", [fp8, blocks])
def test_stacks_under_a_linear_layers_names(write, tmp_path):
    Written("GraniteMoeForCausalLM", tmp_path).layers(write, "put_linear").write(write).check(packed=2)


@pytest.mark.parametrize(("write", "activation"), [(nvfp4, "relu2"), (gptq, "gelu")])
def test_experts_with_no_gate(write, activation, tmp_path):
    case = Written("NemotronHForCausalLM", tmp_path, mlp_hidden_act=activation)
    case.layers(write, r"\.experts\..*").write(write).check(packed=2)


def test_deepseek_v4s_names_fp4_experts_and_block_diagonal_layer(tmp_path):
    def fp4(w):
        q = qmm.quantize(w, "mxfp4", method="absmax")
        return {"weight": pack_bits(q.codes, 4).view(torch.int8), "scale": q.scales.view(torch.float8_e8m0fnu)}, q

    def powers(w):
        codes = (w * 64).to(E4M3)
        return {"weight": codes, "scale": torch.full((1, 1), 1 / 64).to(torch.float8_e8m0fnu)}, codes.float() / 64

    case = Written("DeepseekV4ForCausalLM", tmp_path).layers(fp4, r"\.experts\..*").layers(powers, "wo_[ab]")
    expected = logits(case.write(CONFIGS[blocks] | {"scale_fmt": "ue8m0"}).check(packed=4))
    for model in (load_model(case.folder, dtype=BF16), case.kind.from_pretrained(tmp_path / "again", dtype=BF16)):
        assert logits(model).dtype == BF16 and (logits(model) - expected).norm() < 0.2 * expected.norm()


def test_experts_of_mixed_bits_and_groups(tmp_path):
    case = Written("Qwen3MoeForCausalLM", tmp_path).layers(gptq, r"experts\.[01]\..*")
    case.layers(lambda w: gptq(w, "int8", 16), r"experts\.2\..*")
    case.write({"quant_method": "auto-round", "group_size": 32, "extra_config": {".*2.*": {"group_size": 16}}}).check(2)


@pytest.mark.parametrize(
    ("name", "write", "pattern", "packed"),
    [
        ("FalconForCausalLM", gptq, "(dense.*|query_key_value)", 4),
        ("GPT2LMHeadModel", gptq, r"\.c_\w+", 4),
        ("HrmTextForCausalLM", blocks, "(gqkv|gate_up)_proj", 12),  # transformers cuts these up, across a block.
        ("NomicBertForMaskedLM", nvfp4, "Wqkv", 3),
    ],
)
def test_unusual_linear_layers_stay_quantized(name, write, pattern, packed, tmp_path):
    Written(name, tmp_path).layers(write, pattern, transposed="GPT2" in name).write(write).check(packed)


@pytest.mark.parametrize(
    ("name", "pattern", "module"),
    [
        ("MixtralForCausalLM", r"\.gate", "model.layers.0.mlp.gate"),
        ("Llama4ForCausalLM", "router", "model.layers.0.feed_forward.router"),
        ("Gemma4ForCausalLM", "embed_tokens", "model.embed_tokens"),  # The head is tied to it.
    ],
)
def test_what_is_no_product_is_dequantized_and_reported(name, pattern, module, tmp_path):
    case = Written(name, tmp_path).layers(fp8, f"({pattern}|q_proj)").write(fp8)
    with pytest.warns(UserWarning, match=f"{module}: it was dequantized"):
        report = case.check(packed=1).qmm_report
    assert list(report.skipped) == [module] and "dequantized" in str(report) and len(report.quantized) == 1


@pytest.mark.parametrize(
    "fields", [{"model_type": "kimi_k2"}, {"architectures": ["Deepseek_V3ForCausalLM"]}], ids=["type", "class"]
)
def test_other_names_for_a_shipped_model(fields, tmp_path):
    Written("DeepseekV3ForCausalLM", tmp_path).layers(gptq, "o_proj").write(gptq, **fields).check(packed=1)


@pytest.mark.parametrize(
    ("name", "write", "scale", "roles"),
    [
        ("MixtralForCausalLM", static, "activation_scale", ("w1", "w3", "w2")),
        ("Qwen3MoeForCausalLM", nvfp4, "input_scale", ("gate_proj", "up_proj", "down_proj")),
    ],
)
def test_scales_that_do_not_matter(name, write, scale, roles, tmp_path):
    case = Written(name, tmp_path).layers(write, r"(experts\..*|q_proj)")
    gate, up, down = roles
    prefix = case.matching(r"experts\.0")[0].rpartition("experts")[0] + "experts"
    for key in (key for key in case.stored if key.endswith(scale)):
        case.stored[key] = torch.tensor(0.25)
    changes = {f"0.{up}": 0.5, f"1.{gate}": torch.inf, f"1.{up}": 0.0, f"0.{down}": 2.0}
    case.stored |= {f"{prefix}.{layer}.{scale}": torch.tensor(value) for layer, value in changes.items()}
    del case.stored[f"{prefix}.2.{down}.{scale}"]
    leftovers = ("q_scale", "k_zero_point", "prob_scale", "k_proj.k_bias", "q_proj.input_zero_point")
    case.stored |= {f"model.layers.0.self_attn.{key}": torch.zeros(1) for key in leftovers}
    with warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        case.write(write).check(packed=3)
    with pytest.warns(UserWarning) as caught:
        layer = load_model(case.folder).model.layers[0].mlp.experts
    (message,) = (str(each.message) for each in caught)
    assert all(part in message for part in (f"experts.2.{down}", f"experts.1.{gate}", f"experts.0.{up}", "k_bias"))
    assert layer.gate_up.to_quantized().act_scale.tolist() == [0.5, 0.5, 0.25]
    assert layer.down.to_quantized().act_scale.tolist() == [2, 0.25, 2]


@pytest.mark.parametrize(
    ("suffix", "value", "message", "is_of_activations"),
    [
        ("activation_scale", None, "input_scale is missing", True),
        ("activation_scale", torch.inf, "must be finite", True),
        ("input_zero_point", 3.0, "input_zero_point is not zero", True),
        ("weight_zero_point", 3.0, "weight_zero_point must be zero", False),
        ("smooth_scale", 2.0, "unexpected .*smooth_scale", False),
    ],
)
def test_tensors_that_would_change_the_result(suffix, value, message, is_of_activations, tmp_path):
    case = Written("LlamaForCausalLM", tmp_path).layers(static, "q_proj")
    key = f"model.layers.0.self_attn.q_proj.{suffix}"
    case.stored.pop(key, None)
    case.stored |= {} if value is None else {key: torch.tensor(value)}
    with pytest.raises(ValueError, match=message):
        load_model(case.write(static).folder, act=None if is_of_activations else "none")
    if is_of_activations:
        assert isinstance(load_model(case.folder, act="none").model.layers[0].self_attn.q_proj, Linear)


@pytest.mark.parametrize("name", ["Qwen2_5_VLForConditionalGeneration", "Qwen3VLMoeForConditionalGeneration"])
def test_a_quantized_head_that_a_nested_config_calls_tied(name, tmp_path):
    case = Written(name, tmp_path).layers(nvfp4, "lm_head")
    text = json.loads((case.twin / "config.json").read_text())["text_config"] | {"tie_word_embeddings": True}
    model = case.write(nvfp4, tie_word_embeddings=True, text_config=text).check(packed=1)
    edit_config(tmp_path / "again", tie_word_embeddings=True, text_config=text)  # as release 0.1 saved it
    assert torch.equal(logits(case.kind.from_pretrained(tmp_path / "again")), logits(model))


def test_loading_holds_one_layers_weights_at_a_time(tmp_path, monkeypatch):
    case = Written("Gemma4ForCausalLM", tmp_path, num_hidden_layers=3, layer_types=["full_attention"] * 3)
    case.split(fp8).layers(fp8, "self_attn.._proj").write(fp8)
    read, held, alive = Checkpoint._read_for_packing, [], []

    def watched(checkpoint, key):
        alive.append(sum(codes() is not None for codes in held))
        held.append(weakref.ref((q := read(checkpoint, key)).codes))
        return q

    monkeypatch.setattr(Checkpoint, "_read_for_packing", watched)
    load_model(case.folder)
    assert len(alive) == 3 * (9 + 4) and max(alive) <= 3


@pytest.mark.parametrize(
    ("name", "floats"),
    [
        ("GPT2LMHeadModel", ["wte", "wpe", "lm_head"]),
        ("FalconForCausalLM", ["word_embeddings", "lm_head"]),
        ("Llama4ForCausalLM", ["embed_tokens", "router", "lm_head"]),
        ("NemotronHForCausalLM", ["embeddings", "gate", "lm_head"]),
        ("Qwen2MoeForCausalLM", ["embed_tokens", "gate", "shared_expert_gate", "lm_head"]),
        ("DeepseekV4ForCausalLM", ["embed_tokens", "gate", "fn", "fn", "hc_fn", "lm_head"]),
    ],
)
def test_every_way_to_quantize_reaches_unusual_layers(name, floats, tmp_path):
    model = random_model(name)
    source, expected = saved(model, tmp_path / "source"), logits(model)
    report = quantize_model(model, "int8", method="absmax")
    assert [key.rpartition(".")[2] for key in report.skipped] == floats
    assert 0 < (logits(model) - expected).norm() < 0.05 * expected.norm()
    assert main(["quantize", str(source), "-o", str(tmp_path / "command"), *INT8_FLAGS]) == 0
    for each in (
        Auto.from_pretrained(source, quantization_config=QmmConfig("int8", method="absmax")),
        Auto.from_pretrained(saved(model, tmp_path / "saved")),
        Auto.from_pretrained(tmp_path / "command"),
    ):
        assert torch.equal(logits(each), logits(model))


def test_llama_4s_experts_give_the_float_layers_gradients():
    model = random_model("Llama4ForCausalLM")
    block = model.model.layers[0].feed_forward
    twin, x = copy.deepcopy(block), torch.randn(5, 64, requires_grad=True)
    quantize_model(block, "int8", skip=["shared_expert"], method="absmax")
    assert isinstance(block.experts, Experts)
    for part, projection in block.experts.named_children():
        twin.experts.get_parameter(f"{part}_proj").data = qmm.dequantize(projection.to_quantized()).mT
    ours, theirs = (torch.autograd.grad(each(x)[0].square().sum(), x)[0] for each in (block, twin))
    assert (ours - theirs).norm() < 1e-5 * theirs.norm()


def test_what_qmm_saved_never_opens_as_random_weights(tmp_path, monkeypatch):
    whole, part, nested = tiny(), tiny(), random_model("Qwen2_5_VLForConditionalGeneration")
    source = saved(whole, tmp_path / "source")
    for each in (whole, part.model.layers[1].mlp, nested):
        quantize_model(each, "int8", method="absmax")
    assert main(["quantize", str(source), "-o", str(tmp_path / "command"), *INT8_FLAGS]) == 0
    models = [whole, part, nested, load_model(tmp_path / "command"), Auto.from_pretrained(tmp_path / "command")]
    folders = {saved(model, tmp_path / str(number)): model for number, model in enumerate(models)}
    for folder, model in folders.items():
        assert torch.equal(logits(type(model).from_pretrained(folder)), logits(model))
    monkeypatch.delitem(transformers.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "qmm")
    for folder, model in (folders | {tmp_path / "command": whole}).items():
        with pytest.raises(ValueError, match=r"import qmm\.transformers before loading it"):
            type(model).from_pretrained(folder)


def test_a_diffusers_model_records_that_it_is_quantized():
    class Model(torch.nn.Sequential):
        def register_to_config(self, **fields):
            self.recorded = fields

    quantize_model(model := Model(torch.nn.Linear(8, 8)), "int8")
    assert model.recorded == {"quantization_config": {"quant_method": "qmm"}}


def test_renamed_floats_take_the_dtype_that_was_asked_for(tmp_path):
    model = tiny("mixtral", num_local_experts=2, num_hidden_layers=1)
    quantize_model(model, "int8", method="absmax")
    assert {x.dtype for x in Auto.from_pretrained(saved(model, tmp_path), dtype=FP32).parameters()} == {FP32}


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"dtype": "bf16"}, "dtype cannot be 'bf16'"),
        ({"hidden_act": "swiglu9"}, "hidden_act cannot be 'swiglu9'"),
        ({"rope_parameters": {"rope_type": "spiral"}}, "rope_parameters.rope_type cannot be 'spiral'"),
        ({"hidden_size": "64"}, ".*hidden_size"),
    ],
)
def test_a_config_that_transformers_cannot_follow(fields, message, tmp_path, capsys):
    edit_config(source := saved(tiny(num_hidden_layers=1), tmp_path / "source"), **fields)
    with pytest.raises(ValueError, match=rf"source/config\.json: {message}"):
        load_model(source)
    assert main(["quantize", str(source), "-o", str(tmp_path / "out"), "--format", "int8"]) == 2
    assert re.search(message, capsys.readouterr().err)


def test_dora_sees_the_quantized_weights_values(tmp_path):
    peft = pytest.importorskip("peft")
    case = Written("LlamaForCausalLM", tmp_path).layers(gptq, "q_proj").write(gptq)
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], use_dora=True, init_lora_weights=False)
    trained = peft.get_peft_model(Auto.from_pretrained(case.twin), config)
    model = peft.PeftModel.from_pretrained(load_model(case.folder), saved(trained, tmp_path / "adapter"))
    torch.testing.assert_close(logits(model), logits(trained))
