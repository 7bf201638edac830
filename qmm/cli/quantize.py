"""Quantize a transformers model a layer at a time, and write it to a new folder."""

import argparse
import json
import shutil
from pathlib import Path

import torch
from tqdm import tqdm

import qmm
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.saving import ShardWriter
from qmm.checkpoints.settings import CONFIG_FILE
from qmm.cli import options
from qmm.formats import ACTIVATION_FORMATS, FORMATS
from qmm.nn.convert import Report
from qmm.nn.recipe import Recipe

_COPIED = ("*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", "*.spm", "LICENSE*", "NOTICE*")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    parser.add_argument("-o", "--output", type=Path, required=True, metavar="DIR", help="a new or empty folder")
    parser.add_argument("--format", choices=FORMATS, required=True, help="of the weights")
    parser.add_argument(
        "--group-size",
        type=options.group_size,
        help="a multiple of 16, channel, tensor or 128x128 (default: the format's)",
    )
    parser.add_argument("--zeros", action="store_true", help="give the weights zero points")
    parser.add_argument("--method", choices=("search", "absmax", "rceil"), default="search", help="default: search")
    parser.add_argument("--act", choices=("none", *ACTIVATION_FORMATS), help="quantize activations to this format")
    parser.add_argument("--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="modules to leave")
    parser.add_argument("--quantize-head", action="store_true", help="the output head too, unless it is tied")


def _plan(checkpoint: Checkpoint, recipe: Recipe) -> Report:
    """By the checkpoint's keys. Only the model's code knows which matrices belong to linear layers."""
    from qmm.transformers import building, names

    kind, config = building.architecture(checkpoint)
    with torch.device("meta"):
        model = kind(config)
    verdicts, modules = names.select_savable(model, recipe), names.modules_of(model, checkpoint)
    report = Report()
    for key in (key for key in checkpoint if len(checkpoint.shape(key)) >= 2):
        name = modules.get(key) or key
        reason = verdicts.get(name, "it is part of a stack of experts, or of no torch.nn.Linear in the model")
        if reason is None:
            report.quantized.append(key)
        else:
            report.skipped[key] = reason
    if not report.quantized:
        raise ValueError(f"MODEL must have a linear layer to quantize, got none in {checkpoint.path}")
    return report


def _write_weights(checkpoint: Checkpoint, recipe: Recipe, keys: list[str], folder: Path) -> int:
    device, width = torch.device("cuda" if torch.cuda.is_available() else "cpu"), max(map(len, keys))
    total = sum(stored.nbytes for stored in checkpoint.plain.values())
    print(f"{'layer':{width}}  {'NxK':13}  relative error")
    with ShardWriter(folder) as writer, tqdm(total=total, unit="B", unit_scale=True) as progress:
        for key in checkpoint:
            w = checkpoint.plain[key].read()
            if key in keys:
                w = w.to(device)
                with blaming(key):
                    q = recipe.quantize(w)
                error = qmm.dequantize(q).sub_(w).norm() / w.float().norm().clamp_min(torch.finfo().tiny)
                progress.write(f"{key:{width}}  {'x'.join(map(str, w.shape)):13}  {error:.4f}")
                writer.add(key, q)
            else:
                writer.add(key, w)
            progress.update(w.nbytes)
    return writer.nbytes


def run(arguments: argparse.Namespace) -> int:
    try:
        from qmm.transformers import QmmConfig
    except ModuleNotFoundError as error:
        raise ValueError(error) from error

    rule = (arguments.format, arguments.group_size, not arguments.zeros, arguments.method, arguments.act)
    recipe, folder = Recipe(*rule, arguments.skip, arguments.quantize_head), arguments.output.expanduser()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise FileExistsError(f"--output must be a new or empty folder, got {folder}, which is in use")
    checkpoint = qmm.load(arguments.model)
    if checkpoint.method is not None:
        raise ValueError(f"MODEL must have float weights, got {checkpoint.path}, quantized by {checkpoint.method}")
    report = _plan(checkpoint, recipe)
    size = _write_weights(checkpoint, recipe, report.quantized, folder)
    for file in {file for pattern in _COPIED for file in checkpoint.folder.glob(pattern)}:
        if file.is_file() and file.name != CONFIG_FILE and not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    config = checkpoint.config | {"quantization_config": QmmConfig(**vars(recipe)).to_dict()}
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    before = sum(stored.nbytes for stored in checkpoint.plain.values())
    print(f"{report}\nWrote {size / 1e6:.1f} MB of weights ({size / before:.0%} of the source's) to {folder}.")
    return 0
