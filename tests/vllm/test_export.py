"""What `qmm export` writes, as compressed-tensors and vLLM's own classes read it."""

import json

import pytest
import torch
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig

from tests.cli.test_export import MIXTURES, SCHEMES, export, quantized, values
from tests.transformers.support import tiny
from tests.vllm.support import IS_OLD

# The package dequantizes in bf16, which rounds a scale and then the product.
ROUNDING = {"rtol": 2**-6, "atol": 0, "check_dtype": False}
EXPORTED = SCHEMES | ({} if IS_OLD else {"mxfp6": ("mxfp6_e2m3", {})})


@pytest.mark.parametrize("scheme", EXPORTED)
def test_transformers_reads_it_through_compressed_tensors(scheme, tmp_path):
    format, options = EXPORTED[scheme]
    model = quantized(format, **options)
    assert export(model, tmp_path) == 0
    config = CompressedTensorsConfig(run_compressed=False)
    theirs, found = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=config, output_loading_info=True
    )
    assert not any(found.values())
    torch.testing.assert_close(values(theirs), values(model), **ROUNDING)


def test_compressed_tensors_reads_the_experts(tmp_path):
    model = tiny("qwen3_moe", num_hidden_layers=1, num_experts_per_tok=2, **MIXTURES["qwen3_moe"])
    assert export(quantized("int4", model, group_size=32), tmp_path) == 0
    config = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]
    (scheme,) = QuantizationConfig.model_validate(config).config_groups.values()
    tensors, prefix = load_file(*(tmp_path / "out").glob("*.safetensors")), "model.layers.0.mlp.experts.1.up_proj."
    own = {name.removeprefix(prefix): x for name, x in tensors.items() if name.startswith(prefix)}
    found = BaseCompressor.get_value_from_registry(config["format"]).decompress(own, scheme)["weight"]
    torch.testing.assert_close(found, values(model)["model.layers.0.mlp.experts.gate_up.weight"][1, 96:], **ROUNDING)
