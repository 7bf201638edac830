"""Quantizing a model that is in memory."""

import sys
from collections.abc import Sequence

import torch

from qmm.errors import check_type
from qmm.formats import GroupSize
from qmm.nn.convert import Report, replace_layers
from qmm.nn.recipe import Recipe
from qmm.nn.selection import select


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
        return replace_layers(model, select(model, skip, quantize_head, {}), recipe.quantize_layer)

    from qmm.transformers import experts
    from qmm.transformers.names import select_savable
    from qmm.transformers.quantizer import QmmConfig, mark_quantized

    if "" in experts.find(model):
        raise TypeError("model must contain the layers to replace, got lone experts; use qmm.nn.Experts")

    def quantize_layer(dense: torch.nn.Module) -> torch.nn.Module:
        return recipe.quantize_layer(dense) if isinstance(dense, torch.nn.Linear) else experts.quantized(dense, recipe)

    if not is_pretrained:
        return replace_layers(model, select(model, skip, quantize_head, experts.objections(model)), quantize_layer)
    report = replace_layers(model, select_savable(model, recipe), quantize_layer)
    if report.quantized:
        mark_quantized(model, QmmConfig(**vars(recipe)))
    return report
