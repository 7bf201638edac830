"""How the names in a checkpoint relate to a model's modules: transformers renames some, and merges or splits others."""

import copy
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, dot_natural_key, rename_source_key

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.errors import UnsupportedError, some_of
from qmm.nn.recipe import Recipe
from qmm.nn.selection import expert_weights, select
from qmm.transformers import experts


@dataclass(frozen=True)
class Place:
    """The parameter that a key ends up in, and the `WeightConverter` on the way with its pattern that matched."""

    parameter: str
    converter: Any = None
    pattern: str | None = None

    @property
    def module(self) -> str | None:
        """The module whose `weight` the key becomes unchanged, if any."""
        is_weight = self.converter is None and self.parameter.endswith(".weight")
        return self.parameter.removesuffix(".weight") if is_weight else None


def places(model: Any, keys: Iterable[str], also: Iterable[str] = ()) -> dict[str, Place]:
    """For each of `keys` that the model has a place for, or would if it `also` had parameters of these names."""
    transforms = get_model_conversion_mapping(model)
    renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
    converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    known = dict.fromkeys([*also, *(name for name, _ in model.named_parameters(remove_duplicate=False))], True)
    found = {}
    for key in keys:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, known)
        if name in known:
            found[key] = Place(name) if pattern is None else Place(name, by_pattern[pattern], pattern)
        elif key in known:
            found[key] = Place(key)
    return found


def assemble(model: Any, checkpoint: Checkpoint, sources: dict[str, Place]) -> torch.Tensor:
    """The float parameter that transformers would make of these keys."""
    (key, place), *_ = sources.items()
    if place.converter is None:
        return checkpoint.plain[key].read()
    converter = copy.deepcopy(place.converter)
    for key in sorted(sources, key=dot_natural_key):
        converter.add_tensor(place.parameter, key, sources[key].pattern, checkpoint.plain[key].read)
    try:
        (tensor,) = converter.convert(place.parameter, model=model, config=model.config).values()
    except RuntimeError as error:  # from torch, when the pieces' shapes disagree
        raise ValueError(f"its pieces in {checkpoint.path} do not fit together ({error})") from error
    return tensor  # type: ignore[no-any-return]


def select_savable(model: Any, recipe: Recipe) -> dict[str, str | None]:
    """As `select`, less the layers that transformers would spoil while saving or loading them."""
    verdicts = select(model, recipe.skip, recipe.quantize_head, fused := experts.objections(model))
    transforms = get_model_conversion_mapping(model)
    reversals = [transform.reverse_transform() for transform in transforms if isinstance(transform, WeightConverter)]
    # Experts are saved under names of qmm's own, and may be rearranged unless several layers are cut from one source.
    shared = [reversal for reversal in reversals if len(reversal.source_patterns) > 1]
    in_fp32 = model._get_dtype_plan(torch.float16)
    for name in [name for name, reason in verdicts.items() if reason is None]:
        module = model.get_submodule(name)
        rules, fields = (shared, expert_weights(module)) if module in fused else (reversals, ("weight",))
        if any(rule.rename_source_key(f"{name}.{field}")[1] is not None for rule in rules for field in fields):
            verdicts[name] = "transformers rearranges its weight between the checkpoint and the model"
        elif any(f".{part}." in f".{name}." for part in in_fp32):
            verdicts[name] = "the model asks to keep it in fp32"
    return verdicts


def not_replaceable(path: Path, keys: list[str]) -> UnsupportedError:
    return UnsupportedError(
        f"{path}: only the weights of linear layers and of transformers' fused experts can stay quantized, "
        f"got {some_of(keys)}; qmm.load reads them"
    )
