"""What `from_pretrained` calls.

While it loads, a layer stays a `torch.nn.Linear` whose weight has given way to buffers with the stored names, since
transformers finds each tensor's place by name. Once all are there and on their devices, the layers are packed.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from qmm.checkpoints import native
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.shards import open_tensors
from qmm.errors import UnsupportedError
from qmm.formats import GroupSize
from qmm.layouts.packing import pack
from qmm.nn.convert import Report
from qmm.nn.linear import Linear, is_plain_linear
from qmm.nn.recipe import Recipe
from qmm.nn.sealed import SealedWeight
from qmm.transformers import names

_METHOD = "qmm"


@register_quantization_config(_METHOD)
class QmmConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`, with the options of `qmm.nn.quantize_model`.

    Each saved layer describes itself, so a quantized checkpoint's config is only a record, and may have no `format`.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        group_size: GroupSize | None = None,
        symmetric: bool = True,
        method: str = "search",
        act: str | None = None,
        skip: Sequence[str] = (),
        quantize_head: bool = False,
    ) -> None:
        self.quant_method: Any = _METHOD
        self.format, self.group_size, self.symmetric, self.method = format, group_size, symmetric, method
        self.act, self.skip, self.quantize_head = act, skip, quantize_head
        if format is not None:
            self.skip = list(self._recipe().skip)

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        known = {name: value for name, value in config_dict.items() if name in Recipe.__dataclass_fields__}
        return super().from_dict(known, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]

    def __eq__(self, other: object) -> bool:
        """The base class's compares only `quant_method`."""
        return isinstance(other, QmmConfig) and self.to_json_string() == other.to_json_string()

    def _recipe(self) -> Recipe:
        return Recipe(**{name: getattr(self, name) for name in Recipe.__dataclass_fields__})


def mark_quantized(model: Any, config: QmmConfig) -> None:
    """For a model that `from_pretrained` did not quantize, so that it opens what `save_pretrained` writes."""
    model.config.quantization_config = config
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True  # some models then call a layer instead of reading its weight


def _stage(layer: torch.nn.Module, stored: dict[str, torch.Tensor]) -> None:
    weight: Any = layer.weight
    del layer.weight
    vars(layer)["weight"] = SealedWeight(weight.shape, weight.dtype, weight.device)
    for name, tensor in stored.items():
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        layer.register_buffer(name, tensor)


class _Quantize(ConversionOps):
    def __init__(self, recipe: Recipe) -> None:
        self.recipe = recipe

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **context: Any) -> dict[str, Any]:
        ((key, (w,)),) = input_dict.items()
        with blaming(key):
            stored = native.flatten("weight", self.recipe.quantize(w))
        _stage(context["model"].get_submodule(key.removesuffix(".weight")), stored)
        context["missing_keys"].discard(key)
        return {}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: QmmConfig
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise UnsupportedError(f"device_map must not offload a qmm model to cpu or disk, got {sorted(places)}")

    def update_tp_plan(self, config: Any) -> Any:
        if getattr(config, "distributed_config", None) is not None:
            raise UnsupportedError(
                "distributed_config must be None, since it cannot split qmm's layers; see qmm.parallel"
            )
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        self._wanted: dict[str, float] = {}  # the bytes that each element of these weights will take
        if self.pre_quantized:
            self._expect(model, checkpoint_files)
            return
        self._recipe = self.quantization_config._recipe()
        verdicts = names.select_savable(model, self._recipe)
        report = Report(skipped={name: reason for name, reason in verdicts.items() if reason is not None})
        report.quantized.extend(name for name, reason in verdicts.items() if reason is None)
        with torch.device("cpu"):
            sample = torch.ones(64, 1024)
            size = sum(half.nbytes for half in pack(self._recipe.quantize(sample))) / sample.numel()
        self._wanted = {f"{name}.weight": size for name in report.quantized}
        model.qmm_report = report
        logging.get_logger("transformers.quantizers.qmm").warning(str(report))

    def _expect(self, model: Any, files: Sequence[str] | None) -> None:
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise UnsupportedError(f"a qmm checkpoint must be in safetensors files, got {files or 'a state_dict'}")
        tensors = {name: stored for file in files for name, stored in open_tensors(Path(file))[0].items()}
        layers = native.find_layers(tensors)
        # A key with no place, such as the head that a base model lacks, is left for transformers to report.
        for key, name in names.modules_of(model, layers).items():
            module = None if name is None else model.get_submodule(name)
            if module is None or not is_plain_linear(module):
                raise names.not_linear(Path(files[0]).parent, [key])
            if module.weight.shape != layers[key].shape:
                raise ValueError(f"{key} must have shape {list(module.weight.shape)}, got {list(layers[key].shape)}")
            parts = {f"weight{part.name.removeprefix(key)}": part for part in layers[key].parts}
            _stage(module, {name: torch.empty(p.shape, dtype=p.dtype, device="meta") for name, p in parts.items()})

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._wanted

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._wanted.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self._recipe)

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        for key in native.described_keys(dict(model.named_buffers())):
            name = key.removesuffix(".weight")
            staged = model.get_submodule(name)
            layer = Linear._replacing(staged, native.unflatten(key, dict(staged.named_buffers(name))))
            if hasattr(staged, "_hf_hook"):  # it moves inputs between the devices of a device_map
                from accelerate.hooks import add_hook_to_module

                add_hook_to_module(layer, staged._hf_hook)
            staged._buffers.clear()
            model.set_submodule(name, layer)
        return model
