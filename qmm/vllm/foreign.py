"""Other tools' checkpoints: vLLM's config says which layers are quantized and how, and qmm takes those that it can."""

import functools
from typing import Any

import torch

from qmm.errors import UnsupportedError
from qmm.vllm import internals
from qmm.vllm.experts import ExpertsMethod
from qmm.vllm.linear import LinearMethod
from qmm.vllm.switch import NAME


def method_to_use(settings: dict[str, Any], hf_config: Any) -> str:
    """The name "qmm", or that of vLLM's own method if qmm can take none of its layers."""
    method = internals.stock_method(settings, hf_config)
    if reason := internals.method_refusal(method, settings):
        internals.log(f"qmm leaves every layer to vLLM: {reason}.")
        return method
    return NAME


def adopted_config(settings: dict[str, Any]) -> Any:
    """vLLM's own config, since models ask which class it is, with qmm having first choice of each layer."""
    method = internals.stock_method(settings, None)
    # vLLM refuses GPTQ's zero points outright. qmm reads them, so it must then take every quantized layer.
    only_qmm = settings["quant_method"] == "gptq" and settings.get("sym") is False
    config = internals.stock_config(method, settings | {"sym": True} if only_qmm else settings)
    config.get_quant_method = functools.partial(_choose, config, settings, only_qmm)
    return config


def _choose(config: Any, settings: dict[str, Any], only_qmm: bool, layer: torch.nn.Module, prefix: str) -> Any:
    stock = functools.cache(lambda: type(config).get_quant_method(config, layer, prefix))
    reason = "qmm takes only the linear layers and experts inside the model, by their usual names"
    if internals.is_linear(layer) or internals.is_experts(layer):
        try:
            if storage := internals.storage_of(config, settings, layer, prefix, stock):
                return (LinearMethod if internals.is_linear(layer) else ExpertsMethod)(storage, layer)
        except UnsupportedError as refusal:
            reason = str(refusal)
    if internals.multiplies_quantized(stock()):
        if only_qmm:
            raise UnsupportedError(f"neither vLLM nor qmm can serve {prefix}, which has GPTQ's zero points: {reason}")
        internals.log(f"qmm leaves {type(layer).__name__} layers to vLLM: {reason}.")
    return stock()
