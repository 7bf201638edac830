"""Formats that qmm has under other names, and formats that it lacks.

data/writers.safetensors holds one layer from each of auto-round 0.16, llmcompressor 0.15, amd-quark 0.13, ModelOpt 0.49
and transformers 5.17, with its config in the metadata. `expected` is every 17th row of the tool's own bf16 weight, or
of the float original where the tool computes none on a CPU.
"""

import json
import os
import resource
import signal
import sys

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import qmm
from qmm.checkpoints.bits import pack_bits
from qmm.checkpoints.container import DTYPES
from qmm.cli import main
from tests.checkpoints.support import Copy, assert_same_checkpoint
from tests.support import ROOT, assert_same_weight, limited

SAMPLES = ROOT / "tests/data/writers.safetensors"
LAYER = "model.layers.0.self_attn.q_proj"
WEIGHT, E4M3 = f"{LAYER}.weight", torch.float8_e4m3fn
# The format, group size and act, and whether it is calibrated.
WRITERS = {
    "auto_round_fp8_static": ("fp8", "channel", "fp8", True),
    "auto_round_mxfp4": ("mxfp4", 32, "mxfp4", False),
    "auto_round_nvfp4": ("nvfp4", 16, "nvfp4", True),
    "auto_round_w2asym": ("int4", 32, None, False),
    "auto_round_w3asym": ("int4", 128, None, False),
    "auto_round_w3gptq": ("int4", 128, None, False),
    "llm_compressor_mxfp4xfp8": ("mxfp4", 32, "fp8", False),
    "llm_compressor_mxfp6a8": ("mxfp6_e2m3", 32, "mxfp8", False),
    "llm_compressor_w3a16": ("int4", 128, None, False),
    "llm_compressor_w6a16": ("int8", 128, None, False),
    "modelopt_mxfp8": ("mxfp8", 32, "mxfp8", False),
    "quark_int4_wo_32": ("int4", 32, None, False),
    "quark_int4_wo_per_channel": ("int4", "channel", None, False),
    "quark_int8": ("int8", "tensor", "int8", True),
    "quark_mxfp4": ("mxfp4", 32, "mxfp4", False),
    "quark_mxfp6_e3m2": ("mxfp6_e3m2", 32, "mxfp6_e3m2", False),
    "quark_nvfp4": ("nvfp4", 16, "nvfp4", True),
    "quark_ptpc_fp8": ("fp8", "channel", "fp8", False),
    "quark_uint4_wo_32": ("int4", 32, None, False),
    "transformers_mx": ("mxfp8", 32, "mxfp8", False),
    "transformers_tensor": ("fp8", "tensor", "fp8", False),
    "transformers_ue8m0": ("fp8", (128, 128), "fp8", False),
}


def sample(name, layer=LAYER):
    with safe_open(SAMPLES, "pt") as file:
        keys = [key for key in file.offset_keys() if key.startswith(f"{name}/{LAYER}")]
        tensors = {key.replace(f"{name}/{LAYER}", layer): file.get_tensor(key) for key in keys}
        return tensors, json.loads(file.metadata()[name]), file.get_tensor(f"{name}/expected")


def opened(folder, tensors, config):
    (folder / "model.safetensors").unlink(missing_ok=True)
    save_file({key: tensor.contiguous() for key, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": config}))
    return qmm.load(folder)


@pytest.mark.parametrize("name", WRITERS)
def test_the_values_are_the_writers(name, tmp_path):
    tensors, config, expected = sample(name)
    q = opened(tmp_path, tensors, config)[WEIGHT]
    assert (q.format, q.group_size, q.act, q.act_scale is not None) == WRITERS[name]
    rows = qmm.dequantize(q)[::17]
    if name.startswith(("modelopt", "transformers")):
        assert (rows - expected).norm() < 0.05 * expected.float().norm()
    elif name == "auto_round_fp8_static":  # It stores its scales in bf16 after using them in fp32.
        torch.testing.assert_close(rows, expected.float(), rtol=2.0**-7, atol=0)
    else:
        assert torch.equal(rows.bfloat16(), expected)


def test_auto_rounds_bits_may_differ_by_layer_under_any_name(tmp_path):
    (narrow, config, first), (wider, _, second) = sample("auto_round_w2asym"), sample("auto_round_w3asym", "mlp.up")
    config["extra_config"] = {".*up.*": {"bits": 3, "group_size": 128}, "lm_head": {"bits": 16}}
    loaded = opened(tmp_path, narrow | wider, config)
    for key, expected in ((WEIGHT, first), ("mlp.up.weight", second)):
        assert torch.equal(qmm.dequantize(loaded[key])[::17].bfloat16(), expected)


@pytest.mark.parametrize(
    ("case", "packing"),
    [
        ("awq_gemm_w4_g128", "auto_round:auto_awq"),
        ("gptq_v1_w8_sym_g128", None),
        ("gptq_v2_w4_asym_g64", "auto_round:gptqmodel"),
    ],
)
def test_auto_round_borrows_other_layouts(case, packing, tmp_path):
    copy = Copy(case, tmp_path)
    config = {"quant_method": "auto-round", "packing_format": packing, "group_size": copy.config["group_size"]}
    copy.whole["quantization_config"] = config
    assert_same_checkpoint(copy.load(), case)


def test_quarks_rules_by_layer(tmp_path):
    (fp4, config, first), (fp8, other, second) = sample("quark_mxfp4"), sample("quark_ptpc_fp8", "mlp.up")
    config["layer_quant_config"] = {"*mlp*": other["global_quant_config"]}
    loaded = opened(tmp_path, fp4 | fp8, config)
    for key, expected in ((WEIGHT, first), ("mlp.up.weight", second)):
        assert torch.equal(qmm.dequantize(loaded[key])[::17].bfloat16(), expected)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("quark_mxfp4", {"algo_config": [{"name": "rotation", "r4": True}]}, "rotates at run time"),
        ("quark_mxfp4", {"export": {"weight_format": "fake_quantized"}}, "weight_format must be"),
        ("auto_round_w2asym", {"rotation_config": {"block_size": 32}}, "rotates at run time"),
        ("auto_round_w2asym", {"act_bits": 4}, "cannot quantize activations to 4-bit int"),
        ("auto_round_mxfp4", {"data_type": "mx_int"}, "data_type must be"),
    ],
)
def test_what_would_change_the_result_is_refused(name, change, message, tmp_path):
    tensors, config, _ = sample(name)
    with pytest.raises(qmm.UnsupportedError, match=message):
        opened(tmp_path, tensors, config | change)


@pytest.mark.parametrize("bits", [2, 3])
@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
def test_narrow_gptq_with_zero_points(bits, version, tmp_path):
    codes, zeros = torch.randint(2**bits, (32, 64)), torch.randint(1, 2**bits, (32, 2))
    scales, stored = torch.rand(32, 2).half(), zeros - int(version == "gptq")
    words = [pack_bits(fields.contiguous().byte(), bits).view(torch.int32) for fields in (codes, stored.T)]
    tensors = {"x.qweight": words[0].T, "x.qzeros": words[1], "x.scales": scales.T}
    config = {"quant_method": "gptq", "checkpoint_format": version, "bits": bits, "group_size": 32}
    q = opened(tmp_path, tensors, config)["x.weight"]
    expected = (codes.view(32, 2, 32) - zeros[..., None]) * scales.float()[..., None]
    assert q.format == "int4" and torch.equal(qmm.dequantize(q), expected.flatten(1))


@pytest.mark.parametrize(
    ("config", "name", "group", "shape"),
    [
        ({"quant_method": "fbgemm_fp8", "activation_scale_ub": 1200.0}, "weight_scale", "channel", (160, 1)),
        ({"quant_method": "fp8", "fmt": "float8_e4m3fn"}, "weight_scale_inv", (128, 128), (2, 2)),
        ({"quant_method": "fp8", "weight_block_size": None}, "weight_scale_inv", "tensor", (1, 1)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "scale", (128, 128), (2, 2)),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, "weight_scale", "tensor", ()),
    ],
)
def test_fp8_under_other_names(config, name, group, shape, tmp_path):
    q = qmm.quantize(torch.randn(160, 256), "fp8", group_size=group, method="absmax", act="fp8")
    tensors = {"x.weight": q.codes.view(E4M3), f"x.{name}": q.scales.reshape(shape), "router.scale": torch.ones(4)}
    loaded = opened(tmp_path, tensors, config)
    assert_same_weight(loaded["x.weight"], q)
    assert list(loaded) == ["router.scale", "x.weight"]


def test_a_stack_with_an_uncalibrated_expert(tmp_path):
    q = qmm.quantize(torch.randn(3, 16, 32), "fp8", group_size="tensor", method="absmax", act="fp8")
    tensors = {
        "up": q.codes.view(E4M3),
        "up_scale_inv": q.scales,
        "up_activation_scale": torch.tensor([2, torch.inf, 3]),
    }
    loaded = opened(tmp_path, tensors, {"quant_method": "fp8", "activation_scheme": "static"})
    with pytest.warns(UserWarning, match="infinite in up.weight"):
        assert_same_weight(loaded["up.weight"], q._replace(act_scale=torch.tensor([2.0, 3, 3])))
    with pytest.raises(ValueError, match="in each of 3 experts, up_scale_inv must have shape"):
        opened(tmp_path, tensors | {"up_scale_inv": torch.ones(3, 5, 7)}, {"quant_method": "fp8"})


@pytest.mark.parametrize(
    ("file", "key", "config", "name"),
    [
        ("model-Q4_K_M.gguf", None, None, "GGUF"),
        ("model.safetensors", None, None, "GGUF"),
        ("model.safetensors", "x.weight.quant_state.bitsandbytes__nf4", None, "NF4"),
        ("model.safetensors", "x.weight", {"quant_method": "bitsandbytes", "load_in_4bit": True}, "NF4"),
        ("model.safetensors", "x.weight", {"load_in_8bit": True}, "bitsandbytes"),
        ("model.safetensors", "x._weight_qdata", None, "torchao"),
        ("pytorch_model.bin", "x.weight", {"quant_method": "torchao"}, "torchao"),
        ("model.safetensors", "q_proj.biases", {"bits": 4, "group_size": 64}, "MLX"),
    ],
)
def test_other_formats_are_refused_by_name(file, key, config, name, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps({"quantization_config": config}))
    if key is None:
        (tmp_path / file).write_bytes(b"GGUF\3\0\0\0" + bytes(16))
    else:
        save_file({key: torch.ones(1)}, tmp_path / file)
    with pytest.raises(qmm.UnsupportedError, match=f"{name}.*run `qmm quantize` on the float model"):
        qmm.load(tmp_path)


def test_the_safetensors_package_and_qmm_read_each_others_files(tmp_path):
    tensors = {name: torch.arange(1, 4).to(dtype) for name, dtype in DTYPES.items()} | {"empty": torch.ones(0, 2)}
    qmm.save(tmp_path / "ours", tensors)
    save_file(tensors, tmp_path / "theirs")
    expected = {key: (x.dtype, x.tolist()) for key, x in tensors.items()}
    for loaded in (load_file(tmp_path / "ours"), qmm.load(tmp_path / "theirs")):
        assert {key: (x.dtype, x.tolist()) for key, x in loaded.items()} == expected


@pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")
def test_inspect_needs_no_address_space_for_the_tensors(tmp_path, capsys):
    header = json.dumps({"x": {"dtype": "U8", "shape": [1 << 30], "data_offsets": [0, 1 << 30]}}).encode()
    with (tmp_path / "model.safetensors").open("wb") as file:
        file.truncate(file.write(len(header).to_bytes(8, "little") + header) + (1 << 30))
    with open("/proc/self/statm") as file:
        used = int(file.read().split()[0]) * resource.getpagesize()
    with limited(resource.RLIMIT_AS, used + 10**8):
        assert main(["inspect", str(tmp_path)]) == 0
    assert "Plain: 1, in 1.07 GB" in capsys.readouterr().out


@pytest.mark.skipif(sys.platform != "linux", reason="needs O_TMPFILE")
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_killed_save_leaves_only_the_old_file(tmp_path):
    (file := tmp_path / "model.safetensors").write_bytes(b"old")
    if (child := os.fork()) == 0:
        os.fsync = lambda descriptor: os.kill(os.getpid(), signal.SIGKILL)
        try:
            qmm.save(file, {"w": torch.ones(4)})
        finally:
            os._exit(0)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == -signal.SIGKILL
    assert list(tmp_path.iterdir()) == [file] and file.read_bytes() == b"old"


def test_saving_where_every_file_has_a_name(tmp_path, monkeypatch):
    monkeypatch.delattr(os, "O_TMPFILE", raising=False)
    monkeypatch.delattr(os, "preadv", raising=False)
    qmm.save(tmp_path / "model.safetensors", {"w": torch.ones(4)})
    assert os.listdir(tmp_path) == ["model.safetensors"] and qmm.load(tmp_path)["w"].tolist() == [1] * 4
