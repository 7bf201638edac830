"""Quantizing a model that is in memory."""

import sys
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from qmm.errors import check_type
from qmm.formats import FORMATS, GroupSize
from qmm.models import calibrating
from qmm.models.replay import Sample
from qmm.models.statistics import as_weight, fields
from qmm.nn import stand_ins
from qmm.nn.convert import Report, replace_layers
from qmm.nn.recipe import Overrides, Recipe, Recipes
from qmm.nn.selection import select
from qmm.tensors.nibbles import Nibbles, join_nibbles
from qmm.tensors.quantized import Quantized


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
    overrides: Overrides | None = None,
    calibration: Iterable[Sample] | None = None,
) -> Report:
    """Replace each `torch.nn.Linear` of `model` by a `qmm.nn.Linear`, in place and on its device.

    transformers' fused experts become `qmm.nn.Experts`, and their routers stay as they are.

    `skip` holds module names or glob patterns, such as "down_proj" or "layers.*.mlp". The output head of a
    transformers model stays as it is unless `quantize_head`. `overrides` maps such patterns to another format, or to
    a mapping of options. `calibration` is an iterable of the model's inputs, as tensors or mappings of keywords, for
    which each layer is then quantized. The other options are `qmm.quantize`'s.
    """
    check_type("model", model, torch.nn.Module, "a torch.nn.Module")
    if isinstance(model, torch.nn.Linear):
        raise TypeError("model must contain the layers to replace, got a lone Linear; use qmm.nn.Linear.from_float")
    recipes = Recipes(Recipe(format, group_size, symmetric, method, act, skip, quantize_head, sparse), overrides)
    modeling = sys.modules.get("transformers.modeling_utils")
    is_pretrained = modeling is not None and isinstance(model, modeling.PreTrainedModel)
    if not is_pretrained and "transformers.integrations.moe" not in sys.modules:  # then it has no fused experts
        return _convert(model, select(model, skip, quantize_head, {}), recipes, calibration)

    from qmm.transformers import experts
    from qmm.transformers.names import select_savable
    from qmm.transformers.quantizer import mark_quantized

    if "" in experts.find(model):
        raise TypeError("model must contain the layers to replace, got lone experts; use qmm.nn.Experts")
    if not is_pretrained:
        return _convert(model, select(model, skip, quantize_head, experts.objections(model)), recipes, calibration)
    report = _convert(model, select_savable(model, recipes.usual), recipes, calibration)
    if report.quantized:
        mark_quantized(model, as_config(recipes))
    return report


def as_config(recipes: Recipes) -> Any:
    """The `QmmConfig` that records them."""
    from qmm.transformers import QmmConfig

    return QmmConfig(**vars(recipes.usual), overrides=dict(recipes.record))


def _convert(
    model: torch.nn.Module, verdicts: dict[str, str | None], recipes: Recipes, calibration: Iterable[Sample] | None
) -> Report:
    chosen = [name for name, reason in verdicts.items() if reason is None]
    first_names = {id(model.get_submodule(name)): name for name in reversed(chosen)}
    owners = {name: first_names[id(model.get_submodule(name))] for name in chosen}  # A layer may have several names.
    keys = {name: [f"{name}.{field}" for field in fields(model.get_submodule(name))] for name in first_names.values()}
    recipes.check(key for each in keys.values() for key in each)
    ready: dict[str, Quantized] = {}

    def replacement(dense: Any) -> torch.nn.Module:
        parts = [
            ready.pop(key) if key in ready else recipes.quantize(key, as_weight(dense, getattr(dense, field)))
            for key, field in zip(keys[first_names[id(dense)]], fields(dense), strict=True)
        ]
        if len(parts) == 1:
            return stand_ins.replacement(dense, _for_packing(parts[0]))
        from qmm.transformers import experts

        return experts.replacement(dense, dict(zip(experts.PARTS, parts, strict=True)))

    def quantize(key: str, w: torch.Tensor, hessian: torch.Tensor) -> Quantized:
        return ready.setdefault(key, recipes.quantize(key, w, hessian))

    done: set[str] = set()
    if calibration is not None and chosen:
        layers = {model.get_submodule(name): name for name in dict.fromkeys(owners.values())}
        samples = calibrating.checked_samples(model, calibration, layers)
        with calibrating.calibrating(model):
            for _ in calibrating.calibrate(model, samples, layers, quantize):
                batch = [name for name in chosen if keys[owners[name]][0] in ready]
                done.update(replace_layers(model, dict.fromkeys(batch), replacement).quantized)
        layers.clear()
    report = replace_layers(model, {name: verdicts[name] for name in verdicts if name not in done}, replacement)
    if done:
        report.quantized[:] = [name for name in chosen if name not in report.skipped]
    return report


def _for_packing(q: Quantized) -> Quantized:
    """Two codes to a byte if they fit, since `pack` takes those in a seventh of the launches."""
    if FORMATS[q.format].element.bits != 4 or q.sparse or q.shape[-1] % 2:
        return q
    return Nibbles._build(**vars(q) | {"codes": join_nibbles(q.codes)})
