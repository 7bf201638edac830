"""Random checkpoints of Llama and of Qwen3's mixture of experts, in the layouts that other tools write."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file

import qmm
from qmm.checkpoints import native
from qmm.checkpoints.bits import pack_bits
from qmm.formats import BLOCK, FORMATS

Tensors = dict[str, torch.Tensor]
_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "vocab_size": 128256,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": False,
    "dtype": "bfloat16",
}
QWEN3_MOE = {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "norm_topk_prob": True}
_QWEN3_30B = {"hidden_size": 2048, "num_key_value_heads": 4, "vocab_size": 151936, "hidden_act": "silu"}
_QWEN3_30B |= {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
MODELS: dict[str, dict[str, Any]] = {
    "llama": _LLAMA,  # Llama-3-8B
    "wide": _LLAMA | {"hidden_size": 8192, "intermediate_size": 28672, "num_attention_heads": 64},  # 32 layers of 70B
    "short": _LLAMA | {"num_hidden_layers": 4, "vocab_size": 32000},
    "moe": _LLAMA | QWEN3_MOE | _QWEN3_30B | {"num_hidden_layers": 8},  # 8 of Qwen3-30B-A3B's 48 layers
}
_DISTINCT_BLOCKS = 4  # later ones repeat these, which keeps a large model quick to write


def _words(codes: torch.Tensor, bits: int) -> torch.Tensor:
    return pack_bits(codes, bits).flatten().view(torch.int32).view(*codes.shape[:-1], -1)


def _zero_points(q: qmm.Quantized) -> torch.Tensor:
    assert q.scales is not None
    central = torch.full_like(q.scales, FORMATS[q.format].element.zero_code, dtype=torch.uint8)
    return central if q.zeros is None else q.zeros


def _elements(q: qmm.Quantized) -> torch.Tensor:
    """The codes in their own dtype, or FP4's two to a byte."""
    element = FORMATS[q.format].element
    return pack_bits(q.codes, 4) if element.dtype == torch.uint8 else (q.codes - element.zero_code).view(element.dtype)


def _scales(q: qmm.Quantized) -> torch.Tensor:
    assert q.scales is not None
    return q.scales.view(torch.float8_e4m3fn) if q.format == "nvfp4" else q.scales


def _gptq(q: qmm.Quantized) -> Tensors:
    bits, k = FORMATS[q.format].element.bits, q.shape[1]
    index = torch.arange(k, dtype=torch.int32) // (q.group_size if isinstance(q.group_size, int) else k)
    ones = _words(q.codes.new_ones(32 // bits), bits)
    tensors = {"qweight": _words(q.codes, bits).T, "qzeros": _words(_zero_points(q).T, bits) - ones}
    return tensors | {"scales": _scales(q).T, "g_idx": index if q.group_index is None else q.group_index}


def _awq(q: qmm.Quantized) -> Tensors:
    def words(codes: torch.Tensor) -> torch.Tensor:
        return _words(codes.T.unflatten(1, (-1, 4, 2)).mT.flatten(1), 4)

    return {"qweight": words(q.codes), "qzeros": words(_zero_points(q)), "scales": _scales(q).T}


def _compressed(q: qmm.Quantized) -> Tensors:
    element = FORMATS[q.format].element
    tensors = {"weight_scale": _scales(q).flatten() if q.group_size == "tensor" else _scales(q)}
    if element.is_integer and (element.bits == 4 or q.act is None):
        tensors |= {"weight_packed": _words(q.codes, element.bits), "weight_shape": torch.tensor(q.shape)}
    else:
        tensors["weight_packed" if element.bits == 4 else "weight"] = _elements(q)
    if q.zeros is not None:
        tensors["weight_zero_point"] = _words(q.zeros.T, element.bits).T
    if q.group_index is not None:
        tensors["weight_g_idx"] = q.group_index
    if q.global_scale is not None:
        tensors["weight_global_scale"] = 1 / q.global_scale[None]
    if q.act_scale is not None:
        scale = q.act_scale[None]
        tensors |= {"input_global_scale": 1 / scale} if q.act == "nvfp4" else {"input_scale": scale}
    return tensors


def _modelopt(q: qmm.Quantized) -> Tensors:
    scales = _scales(q)
    shapes = {"tensor": (), "channel": (-1,), BLOCK: (len(scales), 1, -1, 1)}
    tensors = {"weight": _elements(q), "weight_scale": scales.reshape(shapes.get(q.group_size, scales.shape))}  # type: ignore[arg-type]
    more = {"weight_scale_2": q.global_scale, "input_scale": q.act_scale}
    return tensors | {name: tensor for name, tensor in more.items() if tensor is not None}


def _fp8(q: qmm.Quantized) -> Tensors:
    return {"weight": _elements(q), "weight_scale_inv": _scales(q)} if q.group_size == BLOCK else _modelopt(q)


def _native(q: qmm.Quantized) -> Tensors:
    return native.flatten("weight", q)


@dataclass(frozen=True)
class Scheme:
    store: Callable[[qmm.Quantized], Tensors]
    config: dict[str, Any]
    format: str
    options: dict[str, Any] = field(default_factory=dict)  # of `qmm.quantize`
    calibrated: bool = False
    reordered: bool = False

    def quantize(self, w: torch.Tensor, one_global_scale: bool = False) -> qmm.Quantized:
        options: dict[str, Any] = {"method": "absmax"} | self.options
        if one_global_scale and self.format == "nvfp4":  # for weights of up to 8 / sqrt(K)
            options["global_scale"] = 8 / w.shape[1] ** 0.5 / (6 * 448)
        q = qmm.quantize(w, self.format, **options)
        if self.reordered:  # in an order that depends on K alone, so that layers with one input share it
            order = torch.randperm(w.shape[1], generator=torch.Generator().manual_seed(0)).to(w.device)
            q = q._replace(codes=q.codes[:, order], group_index=(order // self.options["group_size"]).int())
        if self.calibrated:  # for inputs of up to 16
            largest = FORMATS[str(q.act)].element.largest * (448 if q.act == "nvfp4" else 1)
            q = q._replace(act_scale=torch.tensor(16 / largest, dtype=torch.float32, device=w.device))
        return q


def _gptq_scheme(bits: int = 4, group: int = 128, sym: bool = True, desc_act: bool = False) -> Scheme:
    config = {"quant_method": "gptq", "bits": bits, "group_size": group, "sym": sym, "desc_act": desc_act}
    options = {"group_size": "channel" if group == -1 else group, "symmetric": sym, "scale_dtype": torch.bfloat16}
    return Scheme(_gptq, config, f"int{bits}", options, reordered=desc_act)


def _arguments(format: str, group: Any, **more: Any) -> dict[str, Any]:
    """compressed-tensors' description of weights or of activations."""
    kind = FORMATS[format]
    found = {"num_bits": kind.element.bits, "type": "int" if kind.element.is_integer else "float", "symmetric": True}
    if kind.scale != "float":
        found["scale_dtype"] = "torch.uint8" if kind.scale == "e8m0" else "torch.float8_e4m3fn"
    if isinstance(group, int):
        return found | {"strategy": "tensor_group" if format == "nvfp4" else "group", "group_size": group} | more
    return found | ({"strategy": "block", "block_structure": group} if group == BLOCK else {"strategy": group}) | more


def _compressed_scheme(
    layout: str, format: str, group: Any, act: str | None = None, act_group: Any = "token", **weights: Any
) -> Scheme:
    dynamic = "local" if act == "nvfp4" else act_group != "tensor"
    entry = {"targets": ["Linear"], "weights": _arguments(format, group, dynamic=False, **weights)}
    entry |= {"input_activations": _arguments(act, act_group, dynamic=dynamic)} if act else {}
    config = {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "ignore": ["lm_head"]}
    config |= {"quantization_status": "compressed", "config_groups": {"group_0": entry}}  # type: ignore[dict-item]
    options = {"group_size": group, "act": act, "symmetric": weights.get("symmetric", True)}
    return Scheme(_compressed, config, format, options, bool(act) and dynamic is not True, "actorder" in weights)


def _modelopt_scheme(algorithm: str, format: str, group: Any, act: str | None, calibrated: bool = False) -> Scheme:
    config = {"quant_method": "modelopt", "quant_algo": algorithm, "ignore": ["lm_head"]}
    return Scheme(_modelopt, config, format, {"group_size": group, "act": act}, calibrated)


def _fp8_scheme(group: Any, activations: str) -> Scheme:
    config = {"quant_method": "fp8", "activation_scheme": activations, "weight_block_size": group}
    return Scheme(_fp8, config, "fp8", {"group_size": group or "tensor", "act": "fp8"}, activations == "static")


def _native_scheme(format: str, calibrated: bool = False, reordered: bool = False, **options: Any) -> Scheme:
    return Scheme(_native, {"quant_method": "qmm"}, format, options, calibrated, reordered)


SCHEMES = {
    "gptq": _gptq_scheme(),
    "gptq-int8": _gptq_scheme(bits=8, group=-1),
    "gptq-zeros": _gptq_scheme(group=64, sym=False),
    "gptq-act-order": _gptq_scheme(desc_act=True),
    "awq": Scheme(
        _awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True}, "int4", {"symmetric": False}
    ),
    "ct-int4": _compressed_scheme("pack", "int4", 128),
    "ct-int4-zeros": _compressed_scheme("pack", "int4", 32, symmetric=False),
    "ct-int4-act-order": _compressed_scheme("pack", "int4", 128, actorder="group"),
    "ct-int4-fp8": _compressed_scheme("pack", "int4", 128, "fp8"),
    "ct-int8": _compressed_scheme("pack", "int8", "channel"),
    "ct-int8-int8": _compressed_scheme("int", "int8", "channel", "int8"),
    "ct-int8-static": _compressed_scheme("int", "int8", "tensor", "int8", "tensor"),
    "ct-fp8": _compressed_scheme("float", "fp8", "channel", "fp8"),
    "ct-fp8-weights": _compressed_scheme("float", "fp8", "channel"),
    "ct-fp8-static": _compressed_scheme("float", "fp8", "tensor", "fp8", "tensor"),
    "ct-fp8-blocks": _compressed_scheme("float", "fp8", BLOCK, "fp8", 128),
    "ct-nvfp4": _compressed_scheme("nvfp4-pack", "nvfp4", 16, "nvfp4", 16),
    "ct-nvfp4-weights": _compressed_scheme("nvfp4-pack", "nvfp4", 16),
    "ct-mxfp4": _compressed_scheme("mxfp4-pack", "mxfp4", 32),
    "ct-mxfp8": _compressed_scheme("mxfp8", "mxfp8", 32, "mxfp8", 32),
    "fp8-static": _fp8_scheme(None, "static"),
    "fp8-blocks": _fp8_scheme(BLOCK, "dynamic"),
    "modelopt-fp8": _modelopt_scheme("FP8", "fp8", "tensor", "fp8", calibrated=True),
    "modelopt-fp8-rows": _modelopt_scheme("FP8_PER_CHANNEL_PER_TOKEN", "fp8", "channel", "fp8"),
    "modelopt-fp8-blocks": _modelopt_scheme("FP8_PB_WO", "fp8", BLOCK, None),
    "modelopt-nvfp4": _modelopt_scheme("NVFP4", "nvfp4", 16, "nvfp4", calibrated=True),
    "modelopt-nvfp4-weights": _modelopt_scheme("W4A16_NVFP4", "nvfp4", 16, None),
    "modelopt-mxfp8": _modelopt_scheme("MXFP8", "mxfp8", 32, "mxfp8"),
    "qmm-int4": _native_scheme("int4"),
    "qmm-int4-zeros": _native_scheme("int4", group_size=96, symmetric=False),
    "qmm-int4-act-order": _native_scheme("int4", reordered=True, group_size=64, symmetric=False),
    "qmm-int4-fp8": _native_scheme("int4_fp8", act="fp8"),
    "qmm-int8-tensor": _native_scheme("int8", group_size="tensor", symmetric=False),
    "qmm-fp8-blocks": _native_scheme("fp8", group_size=BLOCK, act="fp8"),
    "qmm-fp8-static": _native_scheme("fp8", calibrated=True, act="fp8"),
    "qmm-nvfp4": _native_scheme("nvfp4"),
    "qmm-mxfp6": _native_scheme("mxfp6_e2m3"),
    "qmm-sparse": _native_scheme("int4", sparse=True, symmetric=False),
}


def write(
    folder: Path, config: dict[str, Any], scheme: Scheme, seed: int = 0, one_global_scale: bool = False
) -> dict[str, qmm.Quantized]:
    """Write a shard for each block, and return the first block's weights by their names within it.

    Stock vLLM misreads fused NVFP4 layers whose parts differ in global scale, so comparing needs `one_global_scale`.
    """
    device, hidden = "cuda" if torch.cuda.is_available() else "cpu", config["hidden_size"]
    generator, experts = torch.Generator(device).manual_seed(seed), config.get("num_experts", 0)
    q, kv = (config[f"num_{name}_heads"] * config["head_dim"] for name in ("attention", "key_value"))
    # The outputs that join the residual stream are small, and the parts that vLLM fuses differ in size.
    attention = {"self_attn.q_proj": (q, hidden, 1), "self_attn.k_proj": (kv, hidden, 0.7)}
    attention |= {"self_attn.v_proj": (kv, hidden, 1.3), "self_attn.o_proj": (hidden, q, 0.3)}

    def gaussian(*shape: int, size: float) -> torch.Tensor:
        return torch.randn(shape, generator=generator, device=device).mul_(size).bfloat16()

    def block(index: int) -> tuple[dict[str, qmm.Quantized], Tensors]:
        is_mixture = experts and index not in config.get("mlp_only_layers", ())
        layers, inner = dict(attention), config["moe_intermediate_size" if is_mixture else "intermediate_size"]
        for mlp in [f"mlp.experts.{e}" for e in range(experts)] if is_mixture else ["mlp"]:
            layers |= {f"{mlp}.gate_proj": (inner, hidden, 1), f"{mlp}.up_proj": (inner, hidden, 0.8)}
            layers |= {f"{mlp}.down_proj": (hidden, inner, 0.3)}
        weights = {
            name: scheme.quantize(gaussian(n, k, size=gain / k**0.5), one_global_scale)
            for name, (n, k, gain) in layers.items()
        }
        tensors = {f"{name}.{part}": x for name, w in weights.items() for part, x in scheme.store(w).items()}
        if config.get("attention_bias"):
            tensors |= {f"{name}.bias": gaussian(n, size=0.3) for name, (n, _, _) in layers.items() if "attn" in name}
        norms = {f"{name}_layernorm.weight": torch.ones(hidden).bfloat16() for name in ("input", "post_attention")}
        if is_mixture:
            tensors["mlp.gate.weight"] = gaussian(experts, hidden, size=hidden**-0.5)
        if config["model_type"].startswith("qwen3"):
            norms |= {f"self_attn.{name}_norm.weight": torch.ones(config["head_dim"]).bfloat16() for name in "qk"}
        return weights, {name: x.contiguous().cpu() for name, x in (tensors | norms).items()}

    count, vocabulary = config["num_hidden_layers"], config["vocab_size"]
    blocks = [block(index) for index in range(min(count, _DISTINCT_BLOCKS))]
    shards = [{f"model.layers.{i}.{name}": x for name, x in blocks[i % len(blocks)][1].items()} for i in range(count)]
    ends = {"model.embed_tokens.weight": gaussian(vocabulary, hidden, size=1).cpu()}
    ends |= {"lm_head.weight": gaussian(vocabulary, hidden, size=2 / hidden**0.5).cpu()}
    shards.append(ends | {"model.norm.weight": torch.ones(hidden).bfloat16()})
    folder.mkdir(parents=True, exist_ok=True)
    files: dict[str, str] = {}
    for number, tensors in enumerate(shards, 1):
        save_file(tensors, folder / (file := f"model-{number:05}-of-{len(shards):05}.safetensors"))
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    settings = scheme.config
    if experts:  # Routers stay in floats, which each tool says in its own way.
        routers = [f"model.layers.{i}.mlp.gate" for i in range(count)]
        ways = {"gptq": "dynamic", "awq": "modules_to_not_convert", "fp8": "ignored_layers"}
        way = ways.get(settings["quant_method"], "ignore")
        settings = settings | {way: {f"-:{x}$": {} for x in routers} if way == "dynamic" else [*routers, "lm_head"]}
    (folder / "config.json").write_text(json.dumps(config | {"quantization_config": settings}, indent=1))
    return blocks[0][0]
