"""What `qmm export` writes, as compressed-tensors and vLLM's own classes read it."""

import json
from types import SimpleNamespace

import pytest
import torch
import vllm
from compressed_tensors.compressors import BaseCompressor
from compressed_tensors.quantization import QuantizationConfig
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, CompressedTensorsConfig
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.kernels.linear.mixed_precision import triton_w4a16
from vllm.model_executor.layers.quantization.compressed_tensors import schemes
from vllm.model_executor.layers.quantization.utils.nvfp4_emulation_utils import dequantize_to_dtype

from tests.cli.exports import MIXTURES, SCHEMES, export, quantized, values
from tests.transformers.support import tiny
from tests.vllm.support import IS_OLD, LAYERS, NEW_TOKENS, PROMPT, TOLERANCE, disagreement, engine_config, load

# The package dequantizes in bf16, which rounds a scale and then the product.
ROUNDING = {"rtol": 2**-6, "atol": 0, "check_dtype": False}
EXPORTED = SCHEMES | ({} if IS_OLD else {"mxfp6": ("mxfp6_e2m3", {})})


@pytest.mark.parametrize("scheme", EXPORTED)
def test_transformers_reads_it_through_compressed_tensors(scheme, tmp_path):
    format, options = EXPORTED[scheme]
    model = quantized(format, **options)
    assert export(model, tmp_path) == 0
    # While loading, the package cannot keep zero points packed, and transformers cannot dequantize several schemes.
    groups = json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["config_groups"]
    config = CompressedTensorsConfig(run_compressed=len(groups) > 1)
    theirs, found = AutoModelForCausalLM.from_pretrained(
        tmp_path / "out", quantization_config=config, output_loading_info=True
    )
    assert not any(found.values())
    if len(groups) > 1:
        theirs.hf_quantizer.compressor.decompress_model(theirs)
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


def use_kernels_that_need_no_gpu(monkeypatch):
    """vLLM's own Triton kernel for int4, in the interpreter, and its own decoder for NVFP4."""

    def multiply(layer, x, bias):
        w = dequantize_to_dtype(layer.weight, layer.weight_scale, layer.weight_global_scale, x.dtype, 16, False)
        return x @ w.T

    nvfp4 = SimpleNamespace(process_weights_after_loading=id, apply_weights=multiply, input_quant_key=lambda: None)
    int4 = triton_w4a16.TritonW4A16LinearKernel
    monkeypatch.setattr(schemes.compressed_tensors_w4a4_nvfp4, "init_nvfp4_linear_kernel", lambda **options: nvfp4)
    monkeypatch.setattr(schemes.compressed_tensors_wNa16, "choose_mp_linear_kernel", lambda config: int4)
    monkeypatch.setattr(int4, "can_implement", lambda self, config: (True, None))
    monkeypatch.setattr(triton_w4a16, "triton_w4a16_gemm", triton_w4a16._triton_w4a16_gemm_impl)


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 runs no Triton kernel on a CPU")
@pytest.mark.parametrize("options", [{}, {"symmetric": False}, {"overrides": {"self_attn": "nvfp4"}}], ids=str)
def test_stock_vllm_multiplies_by_the_same_weights(options, tmp_path, monkeypatch):
    use_kernels_that_need_no_gpu(monkeypatch)
    model = quantized("int4", tiny(num_hidden_layers=1, hidden_size=192, intermediate_size=256, head_dim=64), **options)
    assert (model.model.layers[0].mlp.up_proj.to_quantized().scales < 0).any() == ("symmetric" not in options)
    assert export(model, tmp_path) == 0
    block = load(engine_config(tmp_path / "out", quantization=None, dtype="float16")).model.layers[0]
    for name, parts in LAYERS.items():
        layer, w = block.get_submodule(name), torch.cat([values(model)[f"model.layers.0.{x}.weight"] for x in parts])
        assert type(layer.quant_method).__name__ == "CompressedTensorsLinearMethod"
        found = layer.quant_method.apply(layer, torch.eye(w.shape[1], dtype=torch.float16))
        torch.testing.assert_close(found.T.float(), w, rtol=2**-10, atol=0)


def generate(folder, dtype):
    """The greedy tokens of the real engine, in this process, and their log-probabilities."""
    sizes = {"max_model_len": 32, "max_num_seqs": 1, "max_num_batched_tokens": 32, "kv_cache_memory_bytes": 2**22}
    sampling = vllm.SamplingParams(temperature=0, max_tokens=NEW_TOKENS, ignore_eos=True, logprobs=0, detokenize=False)
    try:
        engine = vllm.LLM(
            str(folder),
            dtype=dtype,
            skip_tokenizer_init=True,
            enforce_eager=True,
            distributed_executor_backend="uni",
            gpu_memory_utilization=0.1,
            compilation_config={"custom_ops": ["none"]},
            kernel_config={"enable_jit_warmup": False},
            **sizes,
        )
        assert engine.model_config.quantization == "compressed-tensors"
        (found,) = engine.generate([{"prompt_token_ids": PROMPT}], sampling, use_tqdm=False)[0].outputs
    finally:
        cleanup_dist_env_and_memory()
    steps = zip(found.logprobs, found.token_ids, strict=True)
    return list(found.token_ids), torch.tensor([step[token].logprob for step, token in steps])


@pytest.mark.skipif(IS_OLD, reason="vLLM 0.26 runs no Triton kernel on a CPU")
# Triton's interpreter, which runs the int4 layers, lacks bf16.
@pytest.mark.parametrize(("scheme", "dtype"), [("fp8", "bfloat16"), ("mixed", "float16")])
def test_stock_vllm_generates_the_same_tokens(scheme, dtype, tmp_path, monkeypatch):
    use_kernels_that_need_no_gpu(monkeypatch)
    (format, options), sizes = SCHEMES[scheme], {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}
    model = quantized(format, tiny(vocab_size=500, **sizes), **options)
    assert export(model, tmp_path) == 0
    assert disagreement(model, *generate(tmp_path / "out", dtype)) < TOLERANCE
