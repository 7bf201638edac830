"""Replacing a model's layers by quantized ones, and the report of that."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from qmm.checkpoints.settings import GUARD_KEY, guarded
from qmm.errors import some_of


@dataclass(frozen=True)
class Report:
    """The names of the layers that were quantized, and the reason for each weight that was not."""

    quantized: list[str] = field(default_factory=list)
    skipped: dict[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.skipped.items():
            by_reason[reason].append(name)
        lines = [f"Skipped {some_of(names)}: {reason}." for reason, names in by_reason.items()]
        return "\n".join([f"Quantized {len(self.quantized)} layer{'s' * (len(self.quantized) != 1)}.", *lines])


def replace_layers(
    model: torch.nn.Module, verdicts: dict[str, str | None], quantize: Callable[[Any], torch.nn.Module]
) -> Report:
    report, places = Report(), defaultdict(list)
    configs = [module.config for module in model.modules() if hasattr(vars(module).get("config"), "save_pretrained")]
    for name, reason in verdicts.items():
        if reason is None:
            places[id(model.get_submodule(name))].append(name)  # by id, so that each dense layer is freed in its turn
        else:
            report.skipped[name] = reason
    for names in places.values():
        try:
            layer = quantize(model.get_submodule(names[0]))
        except (ValueError, TypeError) as error:  # the options are sound, so it is about this weight
            report.skipped.update(dict.fromkeys(names, str(error)))
            continue
        for name in names:
            model.set_submodule(name, layer)
        report.quantized.extend(names)
    # A config must say that its model is quantized, or its library would load random weights from what it saves.
    if report.quantized and hasattr(model, "register_to_config"):  # diffusers, which then refuses the folder
        model.register_to_config(quantization_config={"quant_method": "qmm"})  # type: ignore[operator]
    elif report.quantized and configs:  # transformers, whose layers share it, so a part of a model will do
        vars(configs[0]).setdefault("quantization_config", {"quant_method": "qmm"})
        set_guard(configs[0], True)
    return report


def set_guard(config: Any, wanted: bool) -> None:
    """Whether transformers refuses this config's checkpoint while qmm is not registered with it."""
    for each in filter(None, (config, vars(config).get("text_config"))):  # which a text model may load by itself
        if fusions := guarded(vars(each).pop(GUARD_KEY, None), wanted):
            vars(each)[GUARD_KEY] = fusions
