"""Every use of a name that vLLM does not promise to keep. A new release of vLLM should need changes only here."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor import parameter
from vllm.model_executor.layers import activation, fused_moe, linear, quantization
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qmm.checkpoints.settings import CONFIG_FILE, Settings
from qmm.checkpoints.tools import compressed_config, modelopt
from qmm.checkpoints.tools.common import Scheme, read_block, read_group_size
from qmm.epilogue import ACTIVATIONS, Epilogue
from qmm.errors import UnsupportedError
from qmm.formats import BLOCK, FORMATS
from qmm.vllm import storage
from qmm.vllm.mixture import GPT_OSS, Mixture
from qmm.vllm.storage import Field, Shard, Storage

LinearMethodBase = linear.LinearMethodBase
uses_parameter_loaders = linear.register_weight_loader_v2_supported_method

_METHODS = (
    *("gptq", "auto_gptq", "awq", "auto_awq", "compressed-tensors", "fp8", "gpt_oss_mxfp4"),
    *("modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_int8", "modelopt_mixed"),
)
_MXFP8 = Scheme("mxfp8", 32, "mxfp8")
# vLLM 0.26 has a class for each of ModelOpt's schemes.
_MODELOPT_BY_METHOD = {
    "ModelOptFp8LinearMethod": modelopt.SCHEMES["fp8"],
    "ModelOptFp8PcPtLinearMethod": modelopt.SCHEMES["fp8_per_channel_per_token"],
    "ModelOptFp8PbWoLinearMethod": modelopt.SCHEMES["fp8_pb_wo"],
    "ModelOptNvFp4LinearMethod": modelopt.SCHEMES["nvfp4"],
    "ModelOptNvFp4W4A16LinearMethod": modelopt.SCHEMES["w4a16_nvfp4"],
    "ModelOptMxFp8LinearMethod": _MXFP8,
    "ModelOptMxFp8FusedMoE": _MXFP8,
}
# vLLM 0.36 has one for each kind of weight. The flag says whether activations are quantized.
_MODELOPT_BY_WEIGHT = {
    ("KFp8StaticTensor", True): modelopt.SCHEMES["fp8"],
    ("KFp8StaticTensor", False): Scheme("fp8", "tensor"),
    ("KFp8StaticChannel", True): modelopt.SCHEMES["fp8_per_channel_per_token"],
    ("KFp8Block128", True): modelopt.SCHEMES["fp8_pb_wo"],
    ("KNvfp4Static", True): modelopt.SCHEMES["nvfp4"],
    ("KNvfp4Static", False): modelopt.SCHEMES["w4a16_nvfp4"],
    ("KMxfp8Static", True): _MXFP8,
}
_INTEGER_METHODS = (
    *("AutoGPTQLinearMethod", "AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod"),
    *("AutoGPTQMoEMethod", "AutoAWQMoEMethod", "MoeWNA16Method"),
)
_GPT_OSS_STORAGE = storage.ModelOpt(Scheme("mxfp4", 32))
# Each of these passes all of `gate_up_proj`'s result to `act_fn`, and to nothing else. Falcon-H1's, for one, does not.
_PLAIN_MLPS = (
    *("LlamaMLP", "MistralMLP", "Qwen2MLP", "Qwen3MLP", "Qwen2MoeMLP", "Qwen3MoeMLP"),
    *("DeepseekV2MLP", "Glm4MoeMLP", "GraniteMLP", "CohereMLP"),
)


class ExpertsMethodBase(fused_moe.FusedMoEMethodBase):  # type: ignore[misc]
    """A method with none of vLLM's modular kernels, for which vLLM itself routes, gathers tokens and reduces."""

    def __init__(self, layer: Any, mixture: Mixture) -> None:
        super().__init__(layer.moe_config)
        self.weight_dtype = "gpt_oss_mxfp4" if mixture.is_gpt_oss else ""  # which gpt-oss's loader goes by

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None


def log(message: str) -> None:
    """Once, from one rank, in vLLM's log."""
    init_logger("vllm.qmm").info_once("%s", message)


def stock_method(settings: dict[str, Any], hf_config: Any) -> str:
    """The method that vLLM would choose by itself. A model's own method beats the general ones."""
    names = quantization.QUANTIZATION_METHODS if hf_config is not None else _METHODS
    classes = [
        quantization.get_quantization_config(name) for name in names if name in quantization.QUANTIZATION_METHODS
    ]
    claims = [claim for x in classes if (claim := x.override_quantization_method(settings, None, hf_config=hf_config))]
    return str(min(claims, key=_METHODS.__contains__, default=settings["quant_method"]))


def method_refusal(method: str, settings: dict[str, Any]) -> str | None:
    if method not in _METHODS:
        return f"qmm does not read the quantization method {method!r}"
    if method == "modelopt_mixed" and "quantized_layers" not in settings.get("quantization", settings):
        return f"{CONFIG_FILE} lacks ModelOpt's quantized_layers"
    return None


def stock_config(method: str, settings: dict[str, Any]) -> Any:
    return quantization.get_quantization_config(method).from_config(settings)


def check_engine() -> None:
    """Follow the engine's options, or raise `UnsupportedError` for one that qmm's layers would not honour."""
    offload = get_current_vllm_config().offload_config
    if envs.VLLM_BATCH_INVARIANT:
        os.environ["QMM_BATCH_INVARIANT"] = "1"
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        raise UnsupportedError("weights are offloaded to the CPU, and qmm's kernels read them from the GPU")


def serves_adapters() -> bool:
    return get_current_vllm_config().lora_config is not None


def loads_dummy_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format == "dummy")


def is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, linear.LinearBase)


def is_head(layer: torch.nn.Module) -> bool:
    return isinstance(layer, ParallelLMHead)


def is_experts(layer: torch.nn.Module) -> bool:
    return isinstance(layer, fused_moe.RoutedExperts)


def layer_before_swiglu(mlp: torch.nn.Module, name: str, child: torch.nn.Module) -> Any:
    """The linear layer whose result goes only to `child`, if that is the SwiGLU of an MLP; else None."""
    is_plain = type(mlp).__name__ in _PLAIN_MLPS and type(mlp).__module__.startswith("vllm.model_executor.models.")
    found = child.act if _is_wrapped(child) else child if is_plain and name == "act_fn" else None
    return mlp.gate_up_proj if type(found) is activation.SiluAndMul else None


def without_activation(child: torch.nn.Module) -> torch.nn.Module:
    """What stands in for an MLP's SwiGLU once its product applies it."""
    return type(child)(torch.nn.Identity()) if _is_wrapped(child) else torch.nn.Identity()


def _is_wrapped(child: torch.nn.Module) -> bool:
    """vLLM 0.36 runs Llama and others from transformers' code, and wraps the activation of each MLP that it fuses."""
    return type(child).__name__ == "ActAndMulQuant"


def unquantized_method() -> Any:
    return linear.UnquantizedLinearMethod()


def multiplies_quantized(method: Any) -> bool:
    return method is not None and not any(word in type(method).__name__ for word in ("Unquantized", "KVCache"))


def shard_of(layer: Any) -> Shard:
    if is_head(layer):
        k, dtype = layer.embedding_dim, getattr(layer, "params_dtype", torch.get_default_dtype())
        return Shard((layer.num_embeddings_per_partition,), range(k), k, dtype)
    k = getattr(layer, "input_size_per_partition", layer.input_size)
    start = layer.tp_rank * k if k < layer.input_size else 0
    return Shard(tuple(layer.output_partition_sizes), range(start, start + k), layer.input_size, layer.params_dtype)


def mixture_of(layer: Any, stored: Storage) -> Mixture:
    """Raises `UnsupportedError` if the layer does anything that qmm's does not."""
    moe, parallel, is_gpt_oss = layer.moe_config, layer.moe_config.moe_parallel_config, stored is _GPT_OSS_STORAGE
    is_padded = moe.intermediate_size_per_partition != moe.intermediate_size_per_partition_unpadded
    refusals = {
        f"--moe-backend asks for {moe.moe_backend}": moe.moe_backend != "auto",
        "only its own kernels apply LoRA adapters to experts": moe.is_lora_enabled,
        "its load balancer moves experts between ranks": parallel.enable_eplb,
        f"only its own kernels take tokens from {parallel.all2all_backend}": (
            parallel.use_all2all_kernels and parallel.all2all_backend != "allgather_reducescatter"
        ),
        "a rank's experts are not consecutive": parallel.use_ep and layer.expert_placement_strategy != "linear",
        "shared experts are stacked with the routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "the router's weights apply to the experts' inputs": layer.apply_router_weight_on_input,
        "qmm reads experts' biases only from gpt-oss's MXFP4": moe.has_bias and not is_gpt_oss,
        "the model loads or runs them in a way of its own": (
            type(layer).__name__ not in ("RoutedExperts", "GptOssRoutedExperts", "TransformersRoutedExperts")
            or is_padded
            or getattr(moe, "qat_activation_key", None)
        ),
    }
    if reason := next((reason for reason, holds in refusals.items() if holds), None):
        raise UnsupportedError(reason)
    start = next(e for e in range(moe.num_experts) if layer._map_global_expert_id_to_local_expert_id(e) == 0)
    sizes = (moe.hidden_dim, moe.intermediate_size, moe.tp_rank, moe.tp_size, moe.experts_per_token)
    epilogue = GPT_OSS if is_gpt_oss else _epilogue(layer)
    mixture = Mixture(range(start, start + moe.num_local_experts), *sizes, epilogue, layer.params_dtype)
    if not mixture.columns(mixture.ranks - 1):
        raise UnsupportedError(f"the last of {mixture.ranks} ranks gets none of an expert's {mixture.inner} features")
    return mixture


def _epilogue(layer: Any) -> Epilogue:
    name, limit = layer.activation.value, layer.swiglu_limit
    if name.removesuffix("_no_mul") not in ACTIVATIONS:
        raise UnsupportedError(f"qmm does not have their activation, {name}")
    if (
        layer.swiglu_alpha not in (None, 1)
        or layer.swiglu_beta
        or not (limit is None or (name == "silu" and limit > 0))
    ):
        raise UnsupportedError(f"qmm does not have this model's variant of {name}")
    return Epilogue(name.removesuffix("_no_mul"), gated=layer.activation.is_gated, limit=limit)


def storage_of(
    config: Any, settings: dict[str, Any], layer: Any, prefix: str, stock: Callable[[], Any]
) -> Storage | None:
    """How a layer is stored: None if in floats, and `UnsupportedError` if not in a way that qmm reads.

    `stock` gives the method that vLLM has for the layer.
    """
    if type(config).__name__ == "CompressedTensorsConfig":
        found = _compressed_tensors(config, settings, layer, prefix)
    elif type(config).__name__ == "GptOssMxfp4Config":
        found = _GPT_OSS_STORAGE if is_experts(layer) else None
    else:
        found = _by_method(stock(), settings) if multiplies_quantized(stock()) else None
    if found and found.scheme.group_size == BLOCK and is_linear(layer):
        n = shard_of(layer).n
        if n < layer.output_size and n % BLOCK[0]:
            raise UnsupportedError(f"a rank's {n} output features cut a block of scales in two")
    return found


def _settings(values: dict[str, Any]) -> Settings:
    return Settings(values, Path(CONFIG_FILE))


def _compressed_tensors(config: Any, settings: dict[str, Any], layer: Any, prefix: str) -> Storage | None:
    whole = _settings(settings)
    compressed_config.check_transforms(whole)
    whole.section("sparsity_config").choice("format", ("dense",), "dense")
    names = [prefix]
    if is_experts(layer):
        config._add_fused_moe_to_target_scheme_map()
        roles = (layer.ckpt_gate_proj_name, layer.ckpt_up_proj_name, layer.ckpt_down_proj_name)
        names = [f"{prefix}.0.{role}" for role in roles if role]
    entry, *others = (config.get_scheme_dict(layer, name) for name in names)
    if any(other != entry for other in others):
        raise UnsupportedError("an expert's projections are in different schemes")
    if not entry or entry.get("weights") is None:
        return None
    plain = {key: x.model_dump(mode="json") if hasattr(x, "model_dump") else x for key, x in entry.items()}
    group = compressed_config.read_group(_settings(plain), whole)
    kind = FORMATS[group.scheme.format]
    if group.scheme.bits not in (4, 8):
        raise UnsupportedError(f"num_bits must be 4 or 8 for qmm to read it, got {group.scheme.bits}")
    packed = group.packed
    if packed is None:
        packed = kind.element.bits == 4 or (kind.element.is_integer and group.scheme.act is None)
    if group.symmetric is False and (not kind.has_zeros or (packed and group.scheme.group_size == "tensor")):
        raise UnsupportedError(f"qmm does not read this {kind.name} weight's zero points")
    return storage.CompressedTensors(group.scheme, group.symmetric is False, group.reordered, packed)


def _by_method(method: Any, settings: dict[str, Any]) -> Storage:
    name = type(method).__name__
    own: Any = getattr(method, "quant_config", None)
    if name in _INTEGER_METHODS:
        given = _settings(settings | {"group_size": own.group_size})  # which `dynamic` may have changed
        scheme = Scheme(f"int{own.weight_bits}", read_group_size(given) or "channel")
        if "AWQ" in name or getattr(own, "linear_quant_method", "gptq") != "gptq":
            given.choice(("version", "checkpoint_format", "format"), ("gemm",), "gemm")
            return storage.Awq(scheme, zeros=True)
        version = given.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        loads_index = not hasattr(QuantizationConfig, "get_checkpoint_weight_mapper")  # which drops it
        reordered = getattr(own, "desc_act", settings.get("desc_act", False))
        return storage.Gptq(scheme, settings.get("sym") is False, reordered, version, loads_index)
    if name in ("Fp8LinearMethod", "Fp8MoEMethod") and not getattr(method, "is_scale_e8m0", False):
        given = _settings(settings)
        given.choice("fmt", ("e4m3",), "e4m3")
        block = read_block(given, "weight_block_size") if method.block_quant else "tensor"
        scheme = Scheme("fp8", block, "fp8", own.activation_scheme == "static")
        return storage.ModelOpt(scheme, block_scales="weight_scale_inv")
    found = _MODELOPT_BY_METHOD.get(name)
    if name in ("ModelOptFp8MoEMethod", "ModelOptNvFp4FusedMoE"):
        found = modelopt.SCHEMES.get(own.quant_method.lower())
    if name == "ModelOptLinearMethod" and method.ctx.scale_block_size is None:
        weight, group = type(method.wkey).__name__, method.ctx.group_size
        found = _MODELOPT_BY_WEIGHT.get((weight, method.spec.activation is not None))
        if weight == "KInt8Static":
            found = Scheme("int8", read_group_size(_settings({"group_size": group})) or "channel")
    else:
        group = getattr(own, "group_size", None)
    if found is None or (found.format == "nvfp4" and group != found.group_size):
        raise UnsupportedError(f"qmm does not read this scheme of vLLM's {name}")
    return storage.ModelOpt(found, has_unused_input_scale=found.act is None and found.group_size in ("tensor", 16))


def add_parameters(layer: Any, fields: list[Field], loader: Callable[..., None]) -> None:
    """Parameters that vLLM's loaders can fuse and split."""
    for field in fields:
        layer.register_parameter(field.name, _parameter(field, field.blank(), loader))
    # vLLM reads these from any layer: its sizes, and for LoRA, its device through a weight of one of three names.
    layer.weight_block_size = list(BLOCK) if any(field.in_blocks for field in fields) else None
    if not hasattr(layer, "input_size_per_partition"):
        layer.input_size_per_partition = shard_of(layer).k
    if not any(hasattr(layer, name) for name in ("weight", "weight_packed", "qweight")):
        layer.weight = torch.empty(0, dtype=shard_of(layer).dtype)


def add_stack_parameter(layer: Any, prefix: str, field: Field, loader: Callable[..., object]) -> None:
    """vLLM transposes the block scales of some stacks along with their weights, and knows them by `quant_method`."""
    stack = torch.nn.Parameter(field.blank(), requires_grad=False)
    vars(stack).update(weight_loader=loader, quant_method="block" if field.in_blocks else None)
    layer.register_parameter(prefix + field.name, stack)


def _parameter(field: Field, data: torch.Tensor, loader: Callable[..., None]) -> Any:
    if field.output_dim is None:
        return parameter.PerTensorScaleParameter(data=data, weight_loader=_loading_a_row(loader))
    options: dict[str, Any] = {"data": data, "weight_loader": loader, "output_dim": field.output_dim}
    if field.packed > 1:
        options |= {"packed_dim": field.output_dim, "packed_factor": field.packed}
    if field.input_dim is None:
        return (parameter.PackedColumnParameter if field.packed > 1 else parameter.ChannelQuantScaleParameter)(
            **options
        )
    kind = parameter.BlockQuantScaleParameter if field.in_blocks else parameter.ModelWeightParameter
    return (parameter.PackedvLLMParameter if field.packed > 1 else kind)(input_dim=field.input_dim, **options)


def _loading_a_row(loader: Callable[..., None]) -> Callable[..., None]:
    """vLLM keeps one entry for each fused part only of tensors whose first dimension is 1."""

    @functools.wraps(loader)
    def load(param: Any, loaded_weight: torch.Tensor, *arguments: Any, **keywords: Any) -> None:
        loader(param, loaded_weight.reshape(1, -1), *arguments, **keywords)

    return load
