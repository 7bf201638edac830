"""Replacing a model's layers by quantized ones, and the report of that."""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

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
    return report
