"""Quantize a transformers model a layer at a time, and write it to a new folder."""

import argparse
import functools
import json
import shutil
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import qmm
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.hub import SMALL_FILES
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.loading import locate
from qmm.checkpoints.saving import ShardWriter
from qmm.checkpoints.settings import CONFIG_FILE
from qmm.cli import options
from qmm.nn.convert import Report
from qmm.nn.recipe import Recipe
from qmm.tensors.quantized import Quantized

_COPIED = (*SMALL_FILES, "*.tiktoken", "*.spm", "LICENSE*", "NOTICE*")
_NO_LAYER = "it is the weight of no torch.nn.Linear or fused experts in the model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    options.add_weight_arguments(parser, None, required=True)
    parser.add_argument("--method", choices=("search", "absmax", "rceil"), default="search", help="default: search")
    parser.add_argument("--sparse", action="store_true", help="prune to 2:4 by magnitude, which costs much accuracy")
    parser.add_argument("--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="modules to leave")
    parser.add_argument("--quantize-head", action="store_true", help="the output head too, unless it is tied")


@dataclass(frozen=True)
class _Weight:
    """A matrix or a stack to quantize."""

    sources: list[str]  # the checkpoint's keys that it is made of
    read: Callable[[], torch.Tensor]


def _read_stack(model: Any, checkpoint: Checkpoint, sources: dict[str, Any], name: str, part: str) -> torch.Tensor:
    from qmm.transformers import experts, names

    module, w = model.get_submodule(name), names.assemble(model, checkpoint, sources)
    if w.shape != (shape := getattr(module, experts.PARAMETERS[part]).shape):
        raise ValueError(f"its experts must have shape {list(shape)}, got {list(w.shape)}")
    return experts.as_stack(module, w)


def _plan(checkpoint: Checkpoint, recipe: Recipe) -> tuple[Report, dict[str, _Weight], dict[str, str]]:
    """The report, the weights by the keys to write them under, and the new keys of the experts' biases.

    Only the model's code knows which matrices belong to linear layers, and which to experts.
    """
    from qmm.transformers import building, experts, names

    model = building.skeleton(*building.architecture(checkpoint))
    verdicts, places, fused = names.select_savable(model, recipe), names.places(model, checkpoint), experts.find(model)
    sources: dict[str, dict[str, Any]] = defaultdict(dict)
    renamed: dict[str, str] = {}
    report, weights = Report(), {}
    for key in (key for key in checkpoint if len(checkpoint.shape(key)) >= 2):
        place = places.get(key)
        if place and place.parameter.rpartition(".")[0] in fused:
            sources[place.parameter][key] = place
        elif reason := verdicts.get((place and place.module) or key, _NO_LAYER):
            report.skipped[key] = reason
        else:
            report.quantized.append(key)
            weights[key] = _Weight([key], checkpoint.plain[key].read)
    for name in dict.fromkeys(parameter.rpartition(".")[0] for parameter in sources):
        if reason := verdicts[name]:
            report.skipped[name] = reason
            continue
        report.quantized.append(name)
        for part, field in experts.PARAMETERS.items():
            if not (found := sources.get(f"{name}.{field}")):
                raise ValueError(f"MODEL must hold both weights of {name}, got no {field} in {checkpoint.path}")
            read = functools.partial(_read_stack, model, checkpoint, found, name, part)
            weights[f"{name}.{part}.weight"] = _Weight(list(found), read)
            renamed |= dict.fromkeys(sources.get(f"{name}.{field}_bias", ()), f"{name}.{part}.bias")
    if not weights:
        raise ValueError(f"MODEL must have a linear layer to quantize, got none in {checkpoint.path}")
    return report, weights, renamed


def _relative_error(q: Quantized, w: torch.Tensor) -> float:
    """An expert at a time, since a whole stack in fp32 may not fit."""
    pairs = [(q, w)] if w.ndim == 2 else [(q[expert], matrix) for expert, matrix in enumerate(w)]
    norms = torch.stack([torch.stack((qmm.dequantize(q).sub_(w).norm(), w.float().norm())) for q, w in pairs])
    error, size = norms.norm(dim=0)
    return float(error / size.clamp_min(torch.finfo().tiny))


def _write_weights(
    checkpoint: Checkpoint, recipe: Recipe, weights: dict[str, _Weight], renamed: dict[str, str], folder: Path
) -> int:
    device, width = torch.device("cuda" if torch.cuda.is_available() else "cpu"), max(map(len, weights))
    total = sum(stored.nbytes for stored in checkpoint.plain.values())
    used = {key for weight in weights.values() for key in weight.sources}
    print(f"{'layer':{width}}  {'NxK':15}  relative error")
    with ShardWriter(folder) as writer, tqdm(total=total, unit="B", unit_scale=True) as progress:
        for key in sorted(weights.keys() | (checkpoint.keys() - used)):
            if key in weights:
                with blaming(key):
                    w = weights[key].read().to(device)
                    q = recipe.quantize(w)
                progress.write(f"{key:{width}}  {'x'.join(map(str, w.shape)):15}  {_relative_error(q, w):.4f}")
                writer.add(key, q)
            else:
                w = checkpoint.plain[key].read()
                writer.add(renamed.get(key, key), w)
            progress.update(w.nbytes)
    return writer.nbytes


def run(arguments: argparse.Namespace) -> int:
    try:
        from qmm.transformers import QmmConfig
    except ModuleNotFoundError as error:
        raise ValueError(error) from error

    rule = (arguments.format, arguments.group_size, not arguments.zeros, arguments.method, arguments.act)
    recipe = Recipe(*rule, arguments.skip, arguments.quantize_head, arguments.sparse)
    folder = arguments.output.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"--output must be a new or empty folder, got {folder}, which is in use")
    checkpoint = qmm.load(locate(arguments.model, _COPIED))
    if checkpoint.method is not None:
        raise ValueError(f"MODEL must have float weights, got {checkpoint.path}, quantized by {checkpoint.method}")
    report, weights, renamed = _plan(checkpoint, recipe)
    size = _write_weights(checkpoint, recipe, weights, renamed, folder)
    for file in {file for pattern in _COPIED for file in checkpoint.folder.glob(pattern)}:
        if file.is_file() and file.name != CONFIG_FILE and not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    config = checkpoint.config | {"quantization_config": QmmConfig(**vars(recipe)).to_dict()}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    before = sum(stored.nbytes for stored in checkpoint.plain.values())
    print(f"{report}\nWrote {size / 1e6:.1f} MB of weights ({size / before:.0%} of the source's) to {folder}.")
    return 0
