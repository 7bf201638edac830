"""Quantizing a model that is in memory."""

import sys
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch

from qmm.errors import check_type, some_of
from qmm.formats import GroupSize
from qmm.nn.linear import Linear
from qmm.nn.recipe import Recipe
from qmm.nn.selection import select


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


def quantize_model(
    model: torch.nn.Module,
    format: str,
    *,
    group_size: GroupSize | None = None,
    symmetric: bool = True,
    method: str = "search",
    sparse: bool = False,
    act: str | None = None,
    skip: Sequence[str] = (),
    quantize_head: bool = False,
) -> Report:
    """Replace each `torch.nn.Linear` of `model` by a `qmm.nn.Linear`, in place and on its device.

    transformers' fused experts become `qmm.nn.Experts`, and their routers stay as they are.

    `skip` holds module names or glob patterns, such as "down_proj" or "layers.*.mlp". The output head of a
    transformers model stays as it is unless `quantize_head`. The other options are `qmm.quantize`'s.
    """
    check_type("model", model, torch.nn.Module, "a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model must contain the layers to replace, got a lone Linear; use qmm.nn.Linear.from_float")
    recipe = Recipe(format, group_size, symmetric, method, act, skip, quantize_head, sparse)
    modeling = sys.modules.get("transformers.modeling_utils")
    is_pretrained = modeling is not None and isinstance(model, modeling.PreTrainedModel)
    if not is_pretrained and "transformers.integrations.moe" not in sys.modules:  # then it has no fused experts
        return _replace(model, recipe, select(model, skip, quantize_head, {}))

    from qmm.transformers import experts
    from qmm.transformers.names import select_savable
    from qmm.transformers.quantizer import QmmConfig, mark_quantized

    if "" in experts.find(model):
        raise TypeError("model must contain the layers to replace, got lone experts; use qmm.nn.Experts")
    if not is_pretrained:
        return _replace(model, recipe, select(model, skip, quantize_head, experts.objections(model)))
    report = _replace(model, recipe, select_savable(model, recipe))
    if report.quantized:
        mark_quantized(model, QmmConfig(**vars(recipe)))
    return report


def _quantized(dense: torch.nn.Module, recipe: Recipe) -> torch.nn.Module:
    if isinstance(dense, torch.nn.Linear):
        return Linear._replacing(dense, recipe.quantize(dense.weight))
    from qmm.transformers import experts

    return experts.quantized(dense, recipe)


def _replace(model: torch.nn.Module, recipe: Recipe, verdicts: dict[str, str | None]) -> Report:
    report, places = Report(), defaultdict(list)
    for name, reason in verdicts.items():
        if reason is None:
            places[id(model.get_submodule(name))].append(name)  # by id, so that each dense layer is freed in its turn
        else:
            report.skipped[name] = reason
    for names in places.values():
        try:
            layer = _quantized(model.get_submodule(names[0]), recipe)
        except (ValueError, TypeError) as error:  # the options are sound, so it is about this weight
            report.skipped.update(dict.fromkeys(names, str(error)))
            continue
        for name in names:
            model.set_submodule(name, layer)
        report.quantized.extend(names)
    return report
