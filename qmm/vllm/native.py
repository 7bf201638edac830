"""The folders that `qmm quantize` writes. Each layer describes itself, so the files' headers stand in for a config."""

import os
from typing import Any

import torch

from qmm.checkpoints import hub, native
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.loading import load
from qmm.errors import UnsupportedError, some_of
from qmm.vllm import internals, linear
from qmm.vllm.storage import FUSED, Native
from qmm.vllm.switch import Switch


class NativeConfig(Switch):
    def __init__(self) -> None:
        super().__init__()
        self.weights: dict[str, Native] = {}  # by the weight's name

    def maybe_update_config(self, model_name: str, hf_config: Any = None, revision: str | None = None) -> None:
        path: str | os.PathLike[str] = model_name
        if not os.path.exists(model_name):
            path = hub.download(model_name, hub.SMALL_FILES, revision or getattr(hf_config, "_commit_hash", None))
        layers = load(path).quantized
        if stacks := [key for key, layer in layers.items() if len(layer.shape) == 3]:
            raise UnsupportedError(
                f"{model_name}: vLLM cannot load experts in qmm's format, got {some_of(stacks)}; "
                "serve what `qmm export` makes of it, or quantize with `--skip experts`"
            )
        for key, layer in layers.items():
            parts = {
                field: part for part in layer.parts for field in native.FIELDS if part.name.endswith(f"_qmm_{field}")
            }
            description = native.decode_description(parts[native.DESCRIPTION].read())
            self.weights[key] = Native.of(description, "global_scale" in parts and parts["global_scale"].shape != ())

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.weights = hf_to_vllm_mapper.apply_dict(self.weights)

    def get_quant_method(self, layer: torch.nn.Module, prefix: str) -> Any:
        if not (internals.is_linear(layer) or internals.is_head(layer)):
            return None
        parent, dot, name = prefix.rpartition(".")
        names = (FUSED | self.packed_modules_mapping).get(name, [name])
        parts = [prefix] if f"{prefix}.weight" in self.weights else [parent + dot + part for part in names]
        storage, *others = {self.weights.get(f"{part}.weight") for part in parts}
        if others:
            raise UnsupportedError(f"{some_of(parts)} must be quantized alike, since vLLM fuses them into {name}")
        if storage is None:
            return internals.unquantized_method() if internals.is_linear(layer) else None
        with blaming(f"qmm cannot serve {prefix}"):
            return linear.LinearMethod(storage, layer)
