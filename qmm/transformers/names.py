"""How the names in a checkpoint relate to a model's modules: transformers renames some, and merges or splits others."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from qmm.errors import UnsupportedError
from qmm.nn.convert import some_of
from qmm.nn.recipe import Recipe
from qmm.nn.selection import select


def modules_of(model: Any, keys: Iterable[str]) -> dict[str, str | None]:
    """For each of `keys` that the model has a place for: the module whose `weight` it becomes unchanged, if any."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    parameters = dict(model.named_parameters(remove_duplicate=False))
    found: dict[str, str | None] = {}
    for key in keys:
        name, converted = rename_source_key(key, renamings, converters, model.base_model_prefix, parameters)
        if name not in parameters and key in parameters:
            name, converted = key, None
        if name in parameters:
            found[key] = name.removesuffix(".weight") if converted is None and name.endswith(".weight") else None
    return found


def select_savable(model: Any, recipe: Recipe) -> dict[str, str | None]:
    """As `select`, less the layers that transformers would spoil while saving or loading them."""
    verdicts = select(model, recipe.skip, recipe.quantize_head)
    transforms = get_model_conversion_mapping(model)
    reversals = [transform.reverse_transform() for transform in transforms if isinstance(transform, WeightConverter)]
    in_fp32 = model._get_dtype_plan(torch.float16)
    for name in [name for name, reason in verdicts.items() if reason is None]:
        if any(reversal.rename_source_key(f"{name}.weight")[1] is not None for reversal in reversals):
            verdicts[name] = "transformers rearranges its weight between the checkpoint and the model"
        elif any(f".{part}." in f".{name}." for part in in_fp32):
            verdicts[name] = "the model asks to keep it in fp32"
    return verdicts


def not_linear(path: Path, keys: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: only the weight of a torch.nn.Linear can be quantized in a model, not experts or other modules, "
        f"got {some_of(keys)}; qmm.load reads them"
    )
