"""A quantized model seen as the float model that it stands for."""

import copy
import functools
import math
from typing import Any

import torch
from transformers.modeling_utils import PreTrainedModel

from qmm.nn import stand_ins
from qmm.nn.adapters import AdaptableExperts
from qmm.nn.convert import set_guard
from qmm.nn.experts import Experts
from qmm.nn.linear import Linear
from qmm.nn.packed_module import PackedModule
from qmm.ops.weights import dequantize

_count_floats = PreTrainedModel.num_parameters


@functools.wraps(_count_floats)
def num_parameters(self: Any, only_trainable: bool = False, *args: Any, **kwargs: Any) -> int:
    packed = () if only_trainable else (x for x in self.modules() if isinstance(x, PackedModule))
    return _count_floats(self, only_trainable, *args, **kwargs) + sum(math.prod(x._shape) for x in packed)


# transformers has no hook for this, and a method on each model would keep its memory until the next collection.
PreTrainedModel.num_parameters = num_parameters  # type: ignore[method-assign]


def hand_over_hook(old: Any, new: torch.nn.Module) -> None:
    """accelerate's hook moves a layer's inputs between the devices of a device_map."""
    if hasattr(old, "_hf_hook"):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(new, old._hf_hook)


def dequantize_model(model: Any, dtype: torch.dtype | None) -> None:
    """In place, and one layer at a time. Under peft's adapters, the weights are frozen."""
    kinds, places = (Linear, Experts, stand_ins.BlockDiagonal), dict[int, list[str]]()
    for name, module in model.named_modules(remove_duplicate=False):
        if isinstance(module, kinds):
            if not isinstance(module, Linear) and not hasattr(module, "_shell"):
                raise TypeError(f"{name} cannot be dequantized, since it replaced no layer of transformers")
            places.setdefault(id(module), []).append(name)
    for names in places.values():
        layer = _in_floats(model.get_submodule(names[0]), dtype, not hasattr(model, "peft_config"))
        for name in names:
            model.set_submodule(name, layer)
            if name.endswith(".base_layer") and stand_ins.is_conv1d(layer):  # Its adapters were made for [N, K].
                for part in model.get_submodule(name.removesuffix(".base_layer")).modules():
                    if hasattr(part, "fan_in_fan_out"):
                        part.fan_in_fan_out = True
    if dtype is not None:
        model.config.dtype = dtype
        for parameter in (x for x in model.parameters() if x.is_floating_point()):
            parameter.data = parameter.data.to(dtype)
    for module in model.modules():
        if isinstance(module, PreTrainedModel):
            set_guard(module.config, False)
            vars(module.config).pop("_is_quantized", None)
    for name in ("hqq_quantized", "qmm_report"):
        vars(model).pop(name, None)


def _in_floats(layer: Any, dtype: torch.dtype | None, trainable: bool) -> torch.nn.Module:
    if hasattr(layer, "_shell"):
        module = copy.copy(layer._shell[0])
        module._parameters = dict(module._parameters)
    else:
        module = torch.nn.Linear(layer.in_features, layer.out_features, device="meta")

    def fill(name: str, bias_name: str, part: PackedModule, transposed: bool) -> None:
        w = dequantize(part.to_quantized(), dtype or part._dtype)
        w = w.mT if transposed else w if isinstance(layer, Experts) else w.flatten(0, -2)
        module._parameters[name] = torch.nn.Parameter(w.contiguous(), trainable)
        if part.bias is not None or bias_name in module._parameters:
            module._parameters[bias_name] = part.bias

    if isinstance(layer, AdaptableExperts):
        for name, part in layer._parts.items():
            fill(name, f"{name}_bias", getattr(layer, part), layer._stacks_are_transposed)
    else:
        fill("weight", "bias", layer, stand_ins.is_conv1d(module))
    hand_over_hook(layer, module)
    return module.train(layer.training)  # type: ignore[no-any-return]
