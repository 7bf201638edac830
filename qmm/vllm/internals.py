"""Every use of a name that vLLM does not promise to keep. A new release of vLLM should need changes only here."""

import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.logger import init_logger
from vllm.model_executor import parameter
from vllm.model_executor.layers import linear, quantization
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

from qmm.checkpoints.settings import CONFIG_FILE, Settings
from qmm.checkpoints.tools import compressed_config, modelopt
from qmm.checkpoints.tools.common import Scheme, read_block, read_group_size
from qmm.errors import UnsupportedError
from qmm.formats import BLOCK, FORMATS
from qmm.vllm import storage
from qmm.vllm.storage import Field, Shard, Storage

LinearMethodBase = linear.LinearMethodBase
uses_parameter_loaders = linear.register_weight_loader_v2_supported_method

_METHODS = (
    *("gptq", "auto_gptq", "awq", "auto_awq", "compressed-tensors", "fp8"),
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
    if method in ("mxfp4", "gpt_oss_mxfp4"):
        return "this checkpoint quantizes only experts, and qmm takes only linear layers"
    if method not in _METHODS:
        return f"qmm does not read the quantization method {method!r}"
    if method == "modelopt_mixed" and "quantized_layers" not in settings.get("quantization", settings):
        return f"{CONFIG_FILE} lacks ModelOpt's quantized_layers"
    return None


def stock_config(method: str, settings: dict[str, Any]) -> Any:
    return quantization.get_quantization_config(method).from_config(settings)


def engine_refusal() -> str | None:
    """The engine's option, if any, that qmm's layers would not honour."""
    offload = get_current_vllm_config().offload_config
    if envs.VLLM_BATCH_INVARIANT:
        return "VLLM_BATCH_INVARIANT is set, and a row's last bits depend on the batch in qmm"
    if offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0:
        return "weights are offloaded to the CPU, and qmm's kernels read them from the GPU"
    return None


def loads_dummy_weights() -> bool:
    return bool(get_current_vllm_config().load_config.load_format == "dummy")


def is_linear(layer: torch.nn.Module) -> bool:
    return isinstance(layer, linear.LinearBase)


def is_head(layer: torch.nn.Module) -> bool:
    return isinstance(layer, ParallelLMHead)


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


def storage_of(
    config: Any, settings: dict[str, Any], layer: Any, prefix: str, stock: Callable[[], Any]
) -> Storage | None:
    """How a linear layer is stored: None if in floats, and `UnsupportedError` if not in a way that qmm reads.

    `stock` gives the method that vLLM has for the layer.
    """
    if type(config).__name__ == "CompressedTensorsConfig":
        found = _compressed_tensors(config, settings, layer, prefix)
    else:
        found = _by_method(stock(), settings) if multiplies_quantized(stock()) else None
    shard = shard_of(layer)
    if found and found.scheme.group_size == BLOCK and shard.n < layer.output_size and shard.n % BLOCK[0]:
        raise UnsupportedError(f"a rank's {shard.n} output features cut a block of scales in two")
    return found


def _settings(values: dict[str, Any]) -> Settings:
    return Settings(values, Path(CONFIG_FILE))


def _compressed_tensors(config: Any, settings: dict[str, Any], layer: Any, prefix: str) -> Storage | None:
    whole = _settings(settings)
    compressed_config.check_transforms(whole)
    whole.section("sparsity_config").choice("format", ("dense",), "dense")
    entry = config.get_scheme_dict(layer, prefix)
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
    if name in ("AutoGPTQLinearMethod", "AutoAWQLinearMethod", "AutoAWQMarlinLinearMethod"):
        given = _settings(settings | {"group_size": own.group_size})  # which `dynamic` may have changed
        scheme = Scheme(f"int{own.weight_bits}", read_group_size(given) or "channel")
        if name != "AutoGPTQLinearMethod":
            given.choice(("version", "checkpoint_format", "format"), ("gemm",), "gemm")
            return storage.Awq(scheme, zeros=True)
        version = given.choice(("checkpoint_format", "format"), ("gptq", "gptq_v2"), "gptq")
        loads_index = not hasattr(QuantizationConfig, "get_checkpoint_weight_mapper")  # which drops it
        return storage.Gptq(scheme, settings.get("sym") is False, own.desc_act, version, loads_index)
    if name == "Fp8LinearMethod" and not getattr(method, "is_scale_e8m0", False):
        given = _settings(settings)
        given.choice("fmt", ("e4m3",), "e4m3")
        block = read_block(given, "weight_block_size") if method.block_quant else "tensor"
        return storage.ModelOpt(Scheme("fp8", block, "fp8", method.act_q_static), block_scales="weight_scale_inv")
    found = _MODELOPT_BY_METHOD.get(name)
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
    """Parameters that vLLM's loaders can fuse and split. A scale that no file fills stays NaN, and is refused."""
    for field in fields:
        data = torch.zeros(field.shape, dtype=field.dtype)
        if field.dtype.is_floating_point and "scale" in field.name:
            data.fill_(torch.nan)
        layer.register_parameter(field.name, _parameter(field, data, loader))
    # vLLM reads these from any layer: its sizes, and for LoRA, its device through a weight of one of three names.
    layer.weight_block_size = list(BLOCK) if any(field.in_blocks for field in fields) else None
    if not hasattr(layer, "input_size_per_partition"):
        layer.input_size_per_partition = shard_of(layer).k
    if not any(hasattr(layer, name) for name in ("weight", "weight_packed", "qweight")):
        layer.weight = torch.empty(0, dtype=shard_of(layer).dtype)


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
