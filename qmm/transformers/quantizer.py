"""What `from_pretrained` calls.

While it loads, a layer stays the float module whose weights have given way to buffers with the stored names, since
transformers finds each tensor's place by name. Once all are there and on their devices, the layers are packed.
"""

import copy
import inspect
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from transformers.core_model_loading import ConversionOps, WeightConverter
from transformers.modeling_utils import PreTrainedModel
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils import logging
from transformers.utils.quantization_config import QuantizationConfigMixin

from qmm.checkpoints import native
from qmm.checkpoints.layers import Layer, blaming
from qmm.checkpoints.shards import open_tensors
from qmm.errors import UnsupportedError
from qmm.formats import GroupSize
from qmm.layouts.packing import pack
from qmm.nn import stand_ins
from qmm.nn.adapters import note_adapter
from qmm.nn.convert import Report, set_guard
from qmm.nn.packed_module import PackedModule
from qmm.nn.recipe import Overrides, Recipe, Recipes
from qmm.nn.sealed import SealedWeight
from qmm.transformers import experts, floats, names

_METHOD = "qmm"

torch.nn.modules.module.register_module_module_registration_hook(note_adapter)


@register_quantization_config(_METHOD)
class QmmConfig(QuantizationConfigMixin):
    """For `from_pretrained(..., quantization_config=...)`, with `qmm.nn.quantize_model`'s options but calibration.

    Each saved layer describes itself, so a quantized checkpoint's config is only a record, and may have no `format`.
    """

    def __init__(
        self,
        format: str | None = None,
        *,
        group_size: GroupSize | None = None,
        symmetric: bool = True,
        method: str = "search",
        sparse: bool = False,
        act: str | None = None,
        skip: Sequence[str] = (),
        quantize_head: bool = False,
        overrides: Overrides | None = None,
    ) -> None:
        self.quant_method: Any = _METHOD
        self.format, self.group_size, self.symmetric, self.method = format, group_size, symmetric, method
        self.act, self.skip, self.quantize_head, self.sparse = act, skip, quantize_head, sparse
        if format is not None:
            self.skip = list(self._recipe().skip)
        if overrides is not None and (record := Recipes(self._recipe(), overrides).record):
            self.overrides = record  # Absent otherwise, as in the configs and pickles of earlier releases.

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], return_unused_kwargs: bool = False, **kwargs: Any) -> Any:
        known = {name: value for name, value in config_dict.items() if name in Recipe.__dataclass_fields__}
        known["overrides"] = dict(config_dict.get("overrides") or ()) or None
        return super().from_dict(known, return_unused_kwargs, **kwargs)  # type: ignore[no-untyped-call]

    def __eq__(self, other: object) -> bool:
        """The base class's compares only `quant_method`."""
        return isinstance(other, QmmConfig) and self.to_json_string() == other.to_json_string()

    def _recipe(self) -> Recipe:
        return Recipe(**{name: getattr(self, name) for name in Recipe.__dataclass_fields__})

    def _recipes(self) -> Recipes:
        return Recipes(self._recipe(), dict(getattr(self, "overrides", ())))


def mark_quantized(model: Any, config: QmmConfig) -> None:
    """For a model that `from_pretrained` did not quantize, so that it opens what `save_pretrained` writes."""
    model.config.quantization_config, model.hf_quantizer = config, _Quantizer(config)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            module.config._is_quantized = True  # some models then call a layer instead of reading its weight
    _prepare_for_use(model)


def _prepare_for_use(model: Any) -> None:
    """`save_pretrained` undoes the conversions that loaded the model, which must not cut up a quantized layer."""
    # peft reads only this: it then checkpoints a model for QLoRA without widening it to fp32, which would be slow.
    model.hqq_quantized = True
    set_guard(model.config, True)
    keys = [f"{name}.weight" for name, module in model.named_modules() if isinstance(module, PackedModule)]

    def spoils(conversion: Any) -> bool:
        if not isinstance(conversion, WeightConverter):
            return False
        plain = copy.copy(conversion)
        plain.quantization_operation = None  # which transformers refuses to reverse
        reverse = plain.reverse_transform()
        return any(reverse.rename_source_key(native.stored_name(key, "codes"))[1] is not None for key in keys)

    if conversions := getattr(model, "_weight_conversions", None):
        model._weight_conversions = [conversion for conversion in conversions if not spoils(conversion)]


def narrow_norms(model: Any, dtype: torch.dtype) -> None:
    """DeepSeek V4's norms are kept in fp32, and in transformers 5.17 they then hand fp32 to 16-bit layers."""
    for module in model.modules():
        if type(module).__name__.endswith("RMSNorm") and [*inspect.signature(module.forward).parameters][1:] == []:
            w = module._parameters.get("weight")
            if w is not None and w.dtype != dtype and module(w.new_ones(1, 1, *w.shape, dtype=dtype)).dtype != dtype:
                module.to(dtype)


def untie(model: Any, config: Any, layers: Iterable[str]) -> None:
    """A quantized head has a weight of its own, whatever `config` or one nested in it says."""
    keys, tied = {f"{name}.weight" for name in layers}, model.all_tied_weights_keys
    if keys.isdisjoint({*tied, *tied.values()}):
        return
    model.all_tied_weights_keys = {
        target: source for target, source in tied.items() if keys.isdisjoint((target, source))
    }
    configs = [config]
    for each in configs:
        if getattr(each, "tie_word_embeddings", False):
            each.tie_word_embeddings = False
        configs.extend(filter(None, (getattr(each, name, None) for name in each.sub_configs)))


def _seal(module: torch.nn.Module, field: str) -> None:
    weight = getattr(module, field)
    delattr(module, field)
    vars(module)[field] = SealedWeight(weight.shape, weight.dtype, weight.device)


def _stage(module: torch.nn.Module, part: str | None, stored: dict[str, torch.Tensor]) -> None:
    """For a linear layer's weight, or for a `part` of fused experts, which gets a child module of that name."""
    _seal(module, "weight" if part is None else experts.parameters(module)[part])
    if part is not None:
        module.add_module(part, torch.nn.Module())
        module = module.get_submodule(part)
    for name, tensor in stored.items():
        tensor._is_hf_initialized = True  # type: ignore[attr-defined]
        module.register_buffer(name, tensor)


def _stage_unread(module: Any, part: str | None, key: str, layer: Layer) -> None:
    shapes = stand_ins.stored_shapes(module) if part is None else [experts.stack_shape(module, part)]
    if layer.shape not in shapes:
        _check_shape(key, shapes[0], layer.shape)
    stored = {f"weight{each.name.removeprefix(key)}": each for each in layer.parts}
    _stage(module, part, {name: torch.empty(s.shape, dtype=s.dtype, device="meta") for name, s in stored.items()})
    if part is not None and experts.has_bias(module):
        field = f"{experts.parameters(module)[part]}_bias"
        module.get_submodule(part).bias = getattr(module, field)
        _seal(module, field)


def _check_shape(key: str, wanted: Sequence[int], given: Sequence[int]) -> None:
    if tuple(given) != tuple(wanted):
        raise ValueError(f"{key} must have shape {list(wanted)}, got {list(given)}")


def _packed(name: str, staged: Any, is_fused: bool) -> torch.nn.Module:
    """The layer that a staged module stands for."""
    buffers = dict(staged.named_buffers(name))
    if not is_fused:
        return stand_ins.replacement(staged, native.unflatten(f"{name}.weight", buffers))
    for part, field in experts.parameters(staged).items():
        if part not in staged._modules:
            raise ValueError(f"the checkpoint must hold both weights of {name}, got no {field}")
        if hasattr(staged._modules[part], "bias"):
            vars(staged)[f"{field}_bias"] = staged._modules[part].bias
    stacks = {part: native.unflatten(f"{name}.{part}.weight", buffers) for part in experts.PARTS}
    return experts.replacement(staged, stacks)


class _Quantize(ConversionOps):
    def __init__(self, recipes: Recipes) -> None:
        self.recipes = recipes

    def convert(self, input_dict: dict[str, Any], *patterns: Any, **context: Any) -> dict[str, Any]:
        (w,), key = input_dict.values(), context["full_layer_name"]
        (w,) = w if isinstance(w, list) else [w]
        name, _, field = key.rpartition(".")
        module = context["model"].get_submodule(name)
        part = next((part for part, parameter in experts.parameters(module).items() if parameter == field), None)
        if part is not None:
            _check_shape(key, getattr(module, field).shape, w.shape)
        w = stand_ins.as_matrix(module, w) if part is None else experts.as_stack(module, w)
        with blaming(key):
            stored = native.flatten("weight", self.recipes.quantize(key, w))
        _stage(module, part, stored)
        context["missing_keys"].discard(key)
        return {}


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):
    quantization_config: QmmConfig
    is_trainable = True
    is_compileable = True

    def is_serializable(self) -> bool:
        return True

    def dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        floats.dequantize_model(model, dtype)
        self.remove_quantization_config(model)  # type: ignore[no-untyped-call]
        return model

    def validate_environment(self, *args: Any, device_map: Any = None, **kwargs: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise UnsupportedError(
                f"device_map must not offload a qmm model to cpu or disk, got {sorted(places)}: "
                "spread it over more GPUs, choose a smaller format, or keep all of it on the CPU"
            )

    def update_tp_plan(self, config: Any) -> Any:
        if getattr(config, "distributed_config", None) is not None:
            raise UnsupportedError(
                "distributed_config must be None, since it cannot split qmm's layers; see qmm.parallel"
            )
        return self.update_attn_implementation(config)

    def update_attn_implementation(self, config: Any) -> Any:
        """One of these two hooks, depending on transformers' version, sees the config before the guard would raise."""
        set_guard(config, False)
        return config

    def _process_model_before_weight_loading(self, model: Any, checkpoint_files: Any = None, **kwargs: Any) -> None:
        self._dtypes = {name: parameter.dtype for name, parameter in model.named_parameters()}
        self._wanted: dict[str, float] = {}  # the bytes that each element of these weights will take
        if self.pre_quantized:
            self._expect(model, checkpoint_files)
            return
        self._recipe = self.quantization_config._recipe()
        verdicts = names.select_savable(model, self._recipe)
        report = Report(skipped={name: reason for name, reason in verdicts.items() if reason is not None})
        report.quantized.extend(name for name, reason in verdicts.items() if reason is None)
        fused = experts.find(model)
        for name in report.quantized:
            fields = experts.parameters(fused[name]).values() if name in fused else ("weight",)
            self._wanted |= {f"{name}.{field}": 0 for field in fields}
        recipes, sizes = self.quantization_config._recipes(), dict[int, float]()
        recipes.check(self._wanted)
        for key in self._wanted:
            if id(recipe := recipes.of(key)) not in sizes:
                with torch.device("cpu"):
                    sample = torch.ones(64, 1024)
                    sizes[id(recipe)] = sum(half.nbytes for half in pack(recipe.quantize(sample))) / sample.numel()
            self._wanted[key] = sizes[id(recipe)]
        model.qmm_report = report
        logging.get_logger("transformers.quantizers.qmm").warning(str(report))

    def _expect(self, model: Any, files: Sequence[str] | None) -> None:
        if not files or not all(file.endswith(".safetensors") for file in files):
            raise UnsupportedError(f"a qmm checkpoint must be in safetensors files, got {files or 'a state_dict'}")
        tensors = {name: stored for file in files for name, stored in open_tensors(Path(file))[0].items()}
        layers, folder, fused = native.find_layers(tensors), Path(files[0]).parent, experts.find(model)
        parts = {f"{name}.{part}": (name, part) for name in fused for part in experts.PARTS}
        staged, linears = defaultdict(set), []
        # A key with no place, such as the head that a base model lacks, is left for transformers to report.
        for key, place in names.places(model, layers, [f"{name}.weight" for name in parts]).items():
            if place.module in parts:
                name, part = parts[place.module]
                if name not in staged:
                    experts.check_replaceable(folder, name, fused[name])
                _stage_unread(fused[name], part, key, layers[key])
                staged[name].add(part)
            elif place.parameter.rpartition(".")[0] in fused:
                raise UnsupportedError(
                    f"{folder}: from_pretrained reads quantized experts only as qmm saves them, got {key}; "
                    "use qmm.nn.load_model"
                )
            elif place.module is not None and stand_ins.blocks(model.get_submodule(place.module)):
                _stage_unread(model.get_submodule(place.module), None, key, layers[key])
                linears.append(place.module)
            else:
                raise names.not_replaceable(folder, [key])
        for name, found in staged.items():
            for part in set(experts.PARTS) - found:
                raise experts.partly_quantized(folder, name, experts.parameters(fused[name])[part])
        untie(model, model.config, linears)

    def param_needs_quantization(self, model: Any, param_name: str, **kwargs: Any) -> bool:
        return param_name in self._wanted

    def param_element_size(self, model: Any, param_name: str, param: torch.Tensor) -> float:
        return self._wanted.get(param_name, param.element_size())

    def get_quantize_ops(self) -> ConversionOps:
        return _Quantize(self.quantization_config._recipes())

    def _process_model_after_weight_loading(self, model: Any, **kwargs: Any) -> Any:
        plan, fused = [*model._get_dtype_plan(model.config.dtype)], experts.find(model)
        # transformers leaves the parameters that it renamed in the file's dtype.
        for name, parameter in model.named_parameters():
            if name in self._dtypes and not any(re.search(kept.replace("*", ".*"), name) for kept in plan):
                parameter.data = parameter.data.to(self._dtypes[name])
        owners = [key.removesuffix(".weight") for key in native.described_keys(dict(model.named_buffers()))]
        for name in dict.fromkeys(parent if (parent := name.rpartition(".")[0]) in fused else name for name in owners):
            staged = model.get_submodule(name)
            layer = _packed(name, staged, name in fused)
            floats.hand_over_hook(staged, layer)
            for module in staged.modules():
                module._buffers.clear()
            model.set_submodule(name, layer)
        narrow_norms(model, model.config.dtype)
        _prepare_for_use(model)
        return model
