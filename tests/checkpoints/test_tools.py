"""Other tools' checkpoints, against what those tools say is in them."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file

import qmm
from qmm.checkpoints.container import Shard
from qmm.cli import main
from tests.checkpoints.support import K_PROJ, V_PROJ, WEIGHT, Copy, assert_same_checkpoint, original
from tests.support import (
    BACKENDS,
    BF16,
    DEVICE,
    FP16,
    FP32,
    activations,
    assert_same_weight,
    assert_within_contract,
    shared,
)

# Each case's format, group size, act, and tensors besides codes and scales.
CASES = {
    "awq_gemm_w4_g128": ("int4", 128, None, "zeros"),
    "ct_fp8_block": ("fp8", (128, 128), "fp8"),
    "ct_fp8_channel": ("fp8", "channel", "fp8"),
    "ct_fp8_tensor_static": ("fp8", "tensor", "fp8", "act_scale"),
    "ct_mxfp4": ("mxfp4", 32, None),
    "ct_mxfp8": ("mxfp8", 32, "mxfp8"),
    "ct_nvfp4": ("nvfp4", 16, "nvfp4", "global_scale", "act_scale"),
    "ct_sparse24_fp8": ("fp8", "channel", "fp8"),
    "ct_w4a16_actorder_group": ("int4", 128, None, "group_index"),
    "ct_w4a16_actorder_weight": ("int4", 128, None),
    "ct_w4a16_asym_g128": ("int4", 128, None, "zeros"),
    "ct_w4a16_sym_g128": ("int4", 128, None),
    "ct_w8a16_sym_channel": ("int8", "channel", None),
    "ct_w8a8_int8_channel": ("int8", "channel", "int8"),
    "deepseek_fp8_block_ragged_n": ("fp8", (128, 128), "fp8"),
    "gptoss_mxfp4_experts": ("mxfp4", 32, None),
    "gptq_v1_w4_asym_g128_actorder": ("int4", 128, None, "zeros", "group_index"),
    "gptq_v1_w4_asym_g32_zero_wrap": ("int4", 32, None, "zeros"),
    "gptq_v1_w4_sym_g128": ("int4", 128, None),
    "gptq_v1_w4_sym_g128_ragged_k": ("int4", 128, None),
    "gptq_v1_w4_sym_gm1": ("int4", "channel", None),
    "gptq_v1_w8_sym_g128": ("int8", 128, None),
    "gptq_v2_w4_asym_g64": ("int4", 64, None, "zeros"),
    "modelopt_fp8_tensor": ("fp8", "tensor", "fp8", "act_scale"),
    "modelopt_nvfp4": ("nvfp4", 16, "nvfp4", "global_scale", "act_scale"),
}
AWQ, GPTQ, PACKED = "awq_gemm_w4_g128", "gptq_v1_w4_sym_g128", "ct_w4a16_sym_g128"
BLOCKS, EXPERTS = "deepseek_fp8_block_ragged_n", "gptoss_mxfp4_experts"
TOLERANCES = {FP16: (2.0**-10, 2.0**-24), BF16: (2.0**-7, 0), FP32: (2.0**-21, 0)}


def test_every_case_is_listed():
    assert {path.name for path in shared("conformance/checkpoints").iterdir()} == CASES.keys()


@pytest.mark.parametrize("case", CASES)
def test_weights_are_the_tools(case, tmp_path):
    loaded, expected = qmm.load(original(case)), load_file(original(case) / "expected.safetensors")
    assert loaded.keys() == expected.keys()
    for key, wanted in expected.items():
        assert loaded.shape(key) == wanted.shape
        if key.endswith(".bias"):
            assert torch.equal(loaded[key], wanted)
            continue
        q, (rtol, atol) = loaded[key], (0, 0) if "mx" in case else TOLERANCES[wanted.dtype]
        assert (q.format, q.group_size, q.act, *list(q._tensors())[2:]) == CASES[case]
        assert q.sparse == loaded.quantized[key].sparse == ("sparse" in case)
        torch.testing.assert_close(qmm.dequantize(q), wanted.float(), rtol=rtol, atol=atol)
    qmm.save(tmp_path / "again.safetensors", loaded)
    assert_same_checkpoint(qmm.load(tmp_path / "again.safetensors"), case)


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize("case", CASES)
def test_products(case, backend):
    loaded, expected = qmm.load(original(case), device=DEVICE), load_file(original(case) / "expected.safetensors")
    for key in loaded.quantized:
        q, w = loaded[key], expected[key].to(DEVICE)
        q, w = (q[1], w[1]) if w.ndim == 3 else (q, w)
        a, packed = activations(5, w.shape[1]), qmm.pack(q)
        y, exact = qmm.matmul(a, *packed, act="none", backend=backend), a.double() @ w.double().T
        assert_within_contract(y, a, q, act="none")
        assert ((y - exact).norm(dim=-1) <= 2.0**-7 * exact.norm(dim=-1)).all()
        # Hopper only emulates the block-scaled pairs, which tests/backends/test_emulation.py covers on CuTe.
        if q.act is not None and (backend != "cute" or q.act in ("fp8", "int8")):
            assert_within_contract(qmm.matmul(a, *packed, backend=backend), a, q)


@pytest.mark.parametrize(
    ("case", "name", "power"),
    [
        ("ct_fp8_tensor_static", "input_scale", 1),
        ("ct_nvfp4", "input_global_scale", -1),
        ("modelopt_fp8_tensor", "input_scale", 1),
        ("modelopt_nvfp4", "input_scale", 1),
    ],
)
def test_act_scales_multiply(case, name, power):
    stored = load_file(original(case) / "model.safetensors")[f"{K_PROJ}.{name}"].item()
    assert qmm.load(original(case))[WEIGHT].act_scale.item() == pytest.approx(stored**power, rel=2.0**-23)


def test_a_lookup_reads_one_layer(monkeypatch):
    names, read = [], Shard.read
    monkeypatch.setattr(Shard, "read", lambda shard, stored: names.append(stored.name) or read(shard, stored))
    loaded = qmm.load(original(GPTQ))
    assert WEIGHT in loaded and f"{K_PROJ}.qweight" not in loaded and loaded.get("absent") is None
    assert loaded.shape(WEIGHT) == (96, 384) and loaded.config["model_type"] and not names
    loaded[WEIGHT]
    assert sorted(names) == [f"{K_PROJ}.{part}" for part in ("g_idx", "qweight", "qzeros", "scales")]


@pytest.mark.parametrize("case", CASES)
def test_other_tensors_are_kept(case, tmp_path):
    copy = Copy(case, tmp_path)
    names = ["lm_head.weight", "model.embed_tokens.weight", "model.layers.0.mlp.gate.weight"]
    extras = {name: torch.randn(4, 16).bfloat16() for name in names}
    extras |= {name: torch.rand(()) for name in (f"{K_PROJ}.k_scale", "model.layers.0.self_attn.v_scale")}
    copy.tensors |= extras
    loaded = copy.load()
    assert len(loaded) == len(qmm.load(original(case))) + len(extras)
    assert all(torch.equal(loaded[name], tensor) for name, tensor in extras.items())


def test_gptq_dynamic_overrides(tmp_path):
    copy = Copy(GPTQ, tmp_path)
    copy.config["dynamic"] = {
        r"-:.*\.o_proj$": {},
        r"+:.*experts\.\d+\.up": {"bits": 8},
        r"(?!model)\D+": {"group_size": 32, "sym": False},
        r".*\.up": {"group_size": 16},
    }
    wanted = {"model.experts.7.up": "gptq_v1_w8_sym_g128", "lm_head": "gptq_v1_w4_asym_g32_zero_wrap", K_PROJ: GPTQ}
    weights = {name: copy.adopt(case, name) for name, case in wanted.items()}
    loaded = copy.load()
    for name, q in weights.items():
        assert_same_weight(loaded[f"{name}.weight"], q)


def test_compressed_tensors_names_beat_patterns_which_beat_classes(tmp_path):
    copy = Copy(PACKED, tmp_path)
    copy.config["format"] = "mixed-precision"
    copy.config["ignore"].append("re:.*gate$")
    weights = {K_PROJ: qmm.load(original(PACKED))[WEIGHT]}
    for name, target, case in [
        ("mlp.gate_proj", r"re:mlp\.", "ct_nvfp4"),
        ("mlp.down_proj", "mlp.down_proj", "ct_fp8_block"),
        ("embed_tokens", "Embedding", "ct_w8a16_sym_channel"),
    ]:
        copy.config["config_groups"][name] = Copy(case, None).group | {"targets": [target]}
        weights[name] = copy.adopt(case, name)
    loaded = copy.load()
    for name, q in weights.items():
        assert_same_weight(loaded[f"{name}.weight"], q)


def test_modelopt_mixed_precision(tmp_path):
    copy = Copy("modelopt_nvfp4", tmp_path)
    layers = {"model.layers.0.self_attn": {"quant_algo": "NVFP4", "group_size": 16}, V_PROJ: {"quant_algo": "FP8"}}
    copy.config |= {"quant_algo": "MIXED_PRECISION", "quantized_layers": layers, "ignore": ["*.mlp.gate", "mtp*"]}
    del copy.tensors[f"{V_PROJ}.weight_scale_2"]
    q = copy.adopt("modelopt_fp8_tensor", V_PROJ)
    assert_same_weight(copy.load()[f"{V_PROJ}.weight"], q)
    assert_same_weight(copy.load()[WEIGHT], qmm.load(original("modelopt_nvfp4"))[WEIGHT])


@pytest.mark.parametrize(
    ("case", "config", "shape", "act"),
    [
        ("modelopt_fp8_tensor", {"quant_method": "fp8", "activation_scheme": "static"}, (), "fp8"),
        ("ct_fp8_channel", {"quant_algo": "FP8_PER_CHANNEL_PER_TOKEN"}, (96,), "fp8"),
        ("ct_fp8_block", {"quant_algo": "fp8_pb_wo"}, (2, 1, 3, 1), None),
        ("modelopt_nvfp4", {"quant_algo": "W4A16_NVFP4"}, (96, 18), None),
    ],
)
def test_schemes_that_store_another_cases_tensors(case, config, shape, act, tmp_path):
    copy = Copy(case, tmp_path)
    copy.whole["quantization_config"] = config
    copy.tensors[f"{K_PROJ}.weight_scale"] = copy.tensors[f"{K_PROJ}.weight_scale"].reshape(shape)
    q = qmm.load(original(case))[WEIGHT]
    assert_same_weight(copy.load()[WEIGHT], q if act else q._replace(act=None, act_scale=None))


def test_early_compressed_tensors_stored_unpacked_zero_points_and_unused_indices(tmp_path):
    for case in (PACKED, "ct_w4a16_asym_g128"):
        copy, q = Copy(case, tmp_path), qmm.load(original(case))[WEIGHT]
        zeros = torch.zeros_like(q.scales) if q.zeros is None else q.zeros.int() - 8
        copy.tensors[f"{K_PROJ}.weight_zero_point"] = zeros.to(torch.int8)
        copy.tensors[f"{K_PROJ}.weight_g_idx"] = torch.full((384,), -1, dtype=torch.int32)
        copy.whole["compression_config"] = copy.whole.pop("quantization_config")
        assert_same_checkpoint(copy.load(), case)


def test_packed_words_may_end_part_empty(tmp_path):
    copy = Copy(PACKED, tmp_path)
    copy.tensors[f"{K_PROJ}.weight_shape"] = torch.tensor([96, 379])
    assert torch.equal(qmm.dequantize(copy.load()[WEIGHT]), qmm.dequantize(qmm.load(original(PACKED))[WEIGHT])[:, :379])


def shouted(value):
    if isinstance(value, dict):
        return {key.upper(): shouted(entry) for key, entry in value.items()}
    return value.upper() if value in ("gemm", "gptq", "gptq_v2", "awq", "float", "group") else value


@pytest.mark.parametrize("case", CASES)
def test_letter_case_byte_order_mark_and_crlf(case, tmp_path):
    copy = Copy(case, tmp_path)
    text = json.dumps(shouted(copy.whole), indent=2).replace("\n", "\r\n")
    (copy.write() / "config.json").write_bytes(text.encode("utf-8-sig"))
    assert_same_checkpoint(qmm.load(tmp_path), case)


@pytest.mark.parametrize(
    ("case", "config"),
    [
        (GPTQ, {"quant_method": "gptq", "bits": 4}),
        ("gptq_v1_w4_sym_gm1", {"quant_method": "gptq", "bits": 4}),
        ("gptq_v1_w4_asym_g128_actorder", {"quant_method": "gptq", "bits": 4}),
        (AWQ, {"quant_method": "awq"}),
        (AWQ, {"quant_method": "awq", "modules_to_not_convert": ["k_", "model.layers.0.self_attn.k"]}),
        (BLOCKS, {"quant_method": "fp8"}),
        (EXPERTS, {"quant_method": "mxfp4"}),
        ("modelopt_nvfp4", {"quant_algo": "NVFP4"}),
        (
            PACKED,
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"g": {"weights": {"num_bits": 4, "group_size": 128}}},
            },
        ),
    ],
)
def test_optional_keys_may_be_missing(case, config, tmp_path):
    copy = Copy(case, tmp_path)
    copy.whole = {"text_config": {"quantization_config": config}}
    assert_same_checkpoint(copy.load(), case)


@pytest.mark.parametrize("case", ["gptq_v2_w4_asym_g64", "modelopt_nvfp4", "modelopt_fp8_tensor", BLOCKS])
def test_the_side_file_is_enough(case, tmp_path):
    for path in original(case).iterdir():
        if path.name != "config.json":
            shutil.copyfile(path, tmp_path / path.name)
    assert_same_checkpoint(qmm.load(tmp_path), case)
    (tmp_path / "config.json").write_text('{"quantization_config": null}')
    assert_same_checkpoint(qmm.load(tmp_path / "model.safetensors"), case)


@pytest.mark.parametrize(
    ("case", "main", "name", "side"),
    [
        (GPTQ, None, "quantize_config.json", {"bits": 4, "group_size": 128, "desc_act": False}),
        (AWQ, None, "quant_config.json", {"w_bit": 4, "q_group_size": 128, "version": "GEMM", "zero_point": True}),
        (
            "gptq_v2_w4_asym_g64",
            {"quant_method": "gptq", "bits": 4, "group_size": 64},
            "quantize_config.json",
            {"checkpoint_format": "gptq_v2", "group_size": 32},
        ),
    ],
)
def test_side_files_fill_gaps_and_weights_may_have_any_name(case, main, name, side, tmp_path):
    copy = Copy(case, tmp_path)
    copy.whole["quantization_config"] = main
    (copy.write() / "model.safetensors").rename(tmp_path / "model-4bit-128g.safetensors")
    (tmp_path / name).write_text(json.dumps(side))
    assert_same_checkpoint(qmm.load(tmp_path), case)


def config(**changes):
    return lambda copy: copy.config.update(changes)


def section(name, **changes):
    return lambda copy: copy.group.update({name: (copy.group[name] or {}) | changes})


def tensor(suffix, change):
    name = f"{K_PROJ}.{suffix}"
    return lambda copy: copy.tensors.update({name: change(copy.tensors.get(name))})


@pytest.mark.parametrize(
    ("case", "spoil", "message"),
    [
        (GPTQ, config(quant_method="bitsandbytes"), "config.json: quant_method must be .* got 'bitsandbytes'"),
        (GPTQ, config(quant_method="awq"), "config.json: checkpoint_format must be 'gemm'"),
        (GPTQ, config(quant_method="fp8"), "model.safetensors: .*qweight is part of a quantized weight"),
        (GPTQ, lambda copy: copy.whole.clear(), "holds the quantized .*qweight, but neither .*config.json"),
        (GPTQ, config(bits=1), "config.json: bits must be 2, 3, 4, 5, 6, 7 or 8"),
        (GPTQ, config(bits=None), "config.json lacks bits"),
        (GPTQ, config(BITS=8), "config.json gives bits two values"),
        (GPTQ, config(bits=8), r"model.safetensors, read as config.json .*qweight must have shape \[96, 96\]"),
        (GPTQ, config(group_size=64), r"scales must have shape \[6, 96\], got \[3, 96\]"),
        (GPTQ, config(group_size=0), "config.json: group_size must be -1 or a positive multiple of 16"),
        (GPTQ, config(group_size="128"), "config.json: group_size must be an integer"),
        (GPTQ, config(checkpoint_format="marlin"), "checkpoint_format must be 'gptq' or 'gptq_v2'"),
        (GPTQ, config(is_marlin_format=True), "is_marlin_format must be False"),
        (GPTQ, config(checkpoint_format="gptq_v2"), "model.safetensors: .*every zero point is 7"),
        (GPTQ, config(dynamic={"-:.*k_proj": {}}), "k_proj is quantized, but dynamic excludes it"),
        (GPTQ, config(dynamic={"+:.*": 8}), "config.json: each entry of dynamic must be an object"),
        (GPTQ, tensor("weight", lambda _: torch.ones(96, 384)), "both quantized and as a plain tensor"),
        (GPTQ, tensor("bias", lambda _: torch.ones(95)), r"bias must have shape \[96\]"),
        (GPTQ, tensor("scales", lambda x: x / 0), "model.safetensors: .*weight: scales must be finite"),
        (GPTQ, tensor("qweight", lambda x: x.float()), "qweight must have dtype torch.int32"),
        ("gptq_v1_w4_asym_g128_actorder", config(desc_act=False), "desc_act is false, but g_idx"),
        ("gptq_v1_w4_asym_g128_actorder", tensor("g_idx", lambda x: x + 1), r"must lie in 0\.\.3, got 4"),
        (AWQ, config(version="gemv"), "config.json: version must be 'gemm'"),
        (AWQ, config(quant_method="gptq"), "scales must have shape"),
        (AWQ, config(modules_to_not_convert=[K_PROJ]), "config.json excludes that layer"),
        (BLOCKS, config(weight_block_size=[80, 128]), r"weight_block_size must be \[128, 128\]"),
        (BLOCKS, config(activation_scheme="static"), "input_scale is missing"),
        (BLOCKS, tensor("weight", lambda x: x.bfloat16()), "weight must have dtype torch.float8_e4m3fn"),
        ("modelopt_nvfp4", config(quant_algo="W4A8_AWQ"), "config.json: quant_algo must be"),
        ("modelopt_nvfp4", config(quant_algo="FP8"), "weight must have dtype torch.float8_e4m3fn"),
        ("modelopt_nvfp4", config(quant_algo="MIXED_PRECISION"), "quantized_layers does not list it"),
        ("modelopt_nvfp4", config(ignore=["*.self_attn*"]), "config.json excludes that layer"),
        ("modelopt_nvfp4", tensor("pre_quant_scale", lambda _: torch.ones(288)), "pre_quant_scale is part of"),
        (PACKED, config(ignore=["re:.*k_proj"]), "config.json excludes that layer"),
        (PACKED, config(ignore=[1]), "ignore must be a list of strings"),
        (PACKED, lambda copy: copy.group.update(targets=["re:.*v_proj"]), "no entry of config_groups targets it"),
        (PACKED, lambda copy: copy.group.update(format="marlin-24"), "format must be .* got 'marlin-24'"),
        (PACKED, section("weights", num_bits=8), r"weight_packed must have shape \[96, 96\]"),
        (PACKED, section("weights", symmetric=False), "weight_zero_point is missing"),
        (PACKED, section("weights", actorder="group"), "weight_g_idx is missing"),
        (PACKED, section("weights", group_size=None), "lacks group_size"),
        (PACKED, section("input_activations", num_bits=4), "input_activations are int4"),
        (PACKED, section("input_activations", symmetric=False), "input_activations are asymmetric"),
        (PACKED, section("input_activations", group_size=128), "are int8 in groups of 128"),
        (PACKED, section("output_activations", num_bits=8), "output_activations must be null"),
        (PACKED, config(transform_config={"config_groups": {"R4": {"apply": [{"location": "input"}]}}}), "rotates"),
        (PACKED, tensor("weight_shape", lambda _: torch.tensor([2**40, 2**40])), "weight_packed must have shape"),
        (PACKED, tensor("weight_shape", lambda x: -x), "must hold positive sizes"),
        ("ct_w4a16_asym_g128", section("weights", symmetric=True), "symmetric is true"),
        ("ct_w8a8_int8_channel", section("weights", num_bits=4), r"weight must lie in -8\.\.7"),
        ("ct_nvfp4", tensor("weight_global_scale", torch.zeros_like), "weight_global_scale must be positive"),
        ("ct_sparse24_fp8", tensor("bitmask", lambda x: x | 7), "two bits set in every four"),
        ("ct_fp8_channel", tensor("weight_zero_point", lambda _: torch.ones(96, 1)), "must be zero for a float"),
    ],
)
def test_refusals_name_the_file_and_the_cause(case, spoil, message, tmp_path):
    copy = Copy(case, tmp_path)
    spoil(copy)
    with pytest.raises(ValueError, match=message) as caught:
        dict(copy.load())
    assert str(caught.value).startswith(str(tmp_path)) and "\n" not in str(caught.value)


@pytest.mark.parametrize("case", CASES)
def test_no_part_of_a_layer_can_go_missing_or_shrink_unnoticed(case, tmp_path):
    for name, whole in Copy(case, tmp_path).tensors.items():
        for replacement in (None, whole.flatten()[1:]):
            if replacement is None and (name.endswith("bias") or (name.endswith(".g_idx") and "actorder" not in case)):
                continue
            copy = Copy(case, tmp_path)
            del copy.tensors[name]
            copy.tensors |= {} if replacement is None else {name: replacement}
            if replacement is not None and name.endswith(".g_idx"):
                copy.tensors[name] = whole[8:]  # one fewer would be a last word that is part empty
            with pytest.raises(ValueError, match=r"model\.safetensors"):
                copy.load()


def test_inspect_folds_numbered_layers(tmp_path, capsys):
    copy = Copy("ct_nvfp4", tmp_path)
    copy.adopt("ct_nvfp4", K_PROJ.replace("0", "11"))
    copy.tensors["norm.weight"] = torch.ones(10)
    assert main(["inspect", str(copy.write())]) == 0
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line]
    assert lines == [
        f"{tmp_path}: compressed-tensors",
        "name count shape format group act size",
        "model.layers.*.self_attn.k_proj.weight 2 96x288 nvfp4 16 nvfp4 31.12 kB",
        f"{V_PROJ}.weight 1 96x288 nvfp4 16 nvfp4 15.56 kB",
        "norm.weight 1 10 float32 40 B",
        "Quantized: 3, in 46.68 kB, at 4.50 bits a weight",
        "Plain: 1, in 40 B",
    ]
    assert main(["inspect", str(tmp_path), "--all"]) == 0 and "layers.11." in capsys.readouterr().out


def test_inspect_checks_values_when_asked(tmp_path, capsys):
    copy = Copy(GPTQ, tmp_path)
    copy.tensors[f"{V_PROJ}.scales"][0, 0] = torch.nan
    assert main(["inspect", str(copy.write())]) == 0
    assert main(["inspect", str(tmp_path), "--check"]) == 2
    assert f"{V_PROJ}.weight: scales must be finite" in capsys.readouterr().err


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("change", "sparse"),
    [
        ({}, True),
        ({"targets": ["re:.*k_proj"]}, True),
        ({"targets": [V_PROJ]}, False),
        ({"ignore": [K_PROJ]}, False),
        ({"sparsity_structure": "unstructured"}, False),
    ],
)
def test_a_pruned_weight_that_is_stored_dense(change, sparse, tmp_path):
    copy, q = Copy("ct_sparse24_fp8", tmp_path), qmm.load(original("ct_sparse24_fp8"))[WEIGHT]
    copy.tensors = {WEIGHT: q.codes.view(torch.float8_e4m3fn), f"{WEIGHT}_scale": q.scales}
    copy.config["sparsity_config"] |= {"format": "dense"} | change
    assert_same_weight(copy.load()[WEIGHT], q._replace(sparse=sparse))


def test_a_weight_that_is_called_sparse_but_cannot_be(tmp_path, recwarn):
    for case, warns in [("ct_nvfp4", False), ("ct_w4a16_actorder_group", False), (PACKED, True)]:
        copy = Copy(case, tmp_path)
        copy.config["sparsity_config"] = {"format": "dense", "sparsity_structure": "2:4", "targets": ["Linear"]}
        assert_same_checkpoint(copy.load(), case)
        assert any("loads as dense, though its config says 2:4" in str(each.message) for each in recwarn) == warns


def test_inspect_marks_sparse_weights(capsys):
    for case in ("ct_sparse24_fp8", "ct_fp8_channel"):
        assert main(["inspect", str(original(case))]) == 0
        assert ("fp8 2:4" in capsys.readouterr().out) == ("sparse" in case)
