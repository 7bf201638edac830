"""Quantize a transformers model a layer at a time, and write it to a new folder."""

import argparse
import functools
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

import qmm
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.saving import ShardWriter
from qmm.cli import calibration, folders, options
from qmm.models import calibrating, replay
from qmm.models.quantizing import as_config
from qmm.nn import stand_ins
from qmm.nn.convert import Report
from qmm.nn.recipe import Recipe, Recipes
from qmm.tensors.quantized import Quantized

_NO_LAYER = "it is the weight of no torch.nn.Linear or fused experts in the model"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a folder or a Hub name")
    options.add_output_argument(parser)
    options.add_weight_arguments(parser, None, required=True)
    parser.add_argument("--method", choices=("search", "absmax", "rceil"), default="search", help="default: search")
    parser.add_argument("--sparse", action="store_true", help="prune to 2:4 by magnitude, which costs much accuracy")
    parser.add_argument("--skip", nargs="+", action="extend", default=[], metavar="PATTERN", help="modules to leave")
    parser.add_argument("--quantize-head", action="store_true", help="the output head too, unless it is tied")
    parser.add_argument(
        "--override",
        nargs="+",
        action="extend",
        default=[],
        type=options.override,
        metavar="PATTERN=FORMAT[:GROUP_SIZE]",
        help="another format for some layers; the first pattern that fits counts",
    )
    parser.add_argument("--calibration", type=Path, metavar="FILE", help="text, or JSON Lines with text or messages")
    parser.add_argument("--window", type=options.positive, help=f"tokens in a window (default: {calibration.WINDOW})")
    parser.add_argument("--windows", type=options.positive, help=f"the most to use (default: {calibration.WINDOWS})")


@dataclass(frozen=True)
class _Weight:
    """A matrix or a stack to quantize."""

    parameter: str  # its name in the model
    sources: list[str]  # the checkpoint's keys that it is made of
    read: Callable[[], torch.Tensor]


def _read_matrix(model: Any, checkpoint: Checkpoint, key: str, name: str | None) -> torch.Tensor:
    return stand_ins.as_matrix(model.get_submodule(name), checkpoint.plain[key].read())


def _read_stack(model: Any, checkpoint: Checkpoint, sources: dict[str, Any], name: str, part: str) -> torch.Tensor:
    from qmm.transformers import experts, names

    module, w = model.get_submodule(name), names.assemble(model, checkpoint, sources)
    if w.shape != (shape := getattr(module, experts.parameters(module)[part]).shape):
        raise ValueError(f"its experts must have shape {list(shape)}, got {list(w.shape)}")
    return experts.as_stack(module, w)


def _plan(checkpoint: Checkpoint, recipe: Recipe) -> tuple[Report, dict[str, _Weight], dict[str, str]]:
    """The report, the weights by the keys to write them under, and the new keys of the experts' biases.

    Only the model's code knows which matrices belong to linear layers, and which to experts.
    """
    from qmm.transformers import experts, names
    from qmm.transformers.architecture import architecture, skeleton

    model = skeleton(*architecture(checkpoint))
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
            read = functools.partial(_read_matrix, model, checkpoint, key, places[key].module)
            weights[key] = _Weight(places[key].parameter, [key], read)
    for name in dict.fromkeys(parameter.rpartition(".")[0] for parameter in sources):
        if reason := verdicts[name]:
            report.skipped[name] = reason
            continue
        report.quantized.append(name)
        for part, field in experts.parameters(fused[name]).items():
            if not (found := sources.get(f"{name}.{field}")):
                raise ValueError(f"MODEL must hold both weights of {name}, got no {field} in {checkpoint.path}")
            read = functools.partial(_read_stack, model, checkpoint, found, name, part)
            weights[f"{name}.{part}.weight"] = _Weight(f"{name}.{field}", list(found), read)
            renamed |= dict.fromkeys(sources.get(f"{name}.{field}_bias", ()), f"{name}.{part}.bias")
    if not weights:
        raise ValueError(f"MODEL must have a linear layer to quantize, got none in {checkpoint.path}")
    return report, weights, renamed


def _errors(q: Quantized, w: torch.Tensor, hessian: torch.Tensor | None) -> list[float]:
    """The relative error of the weight, and of its outputs if it was calibrated."""
    sums = torch.zeros(2, 2, dtype=torch.float64, device=w.device)
    for expert in range(len(w)) if w.ndim == 3 else [None]:  # A whole stack in fp32 may not fit.
        part, matrix = (q, w) if expert is None else (q[expert], w[expert])
        for column, x in enumerate((qmm.dequantize(part).sub_(matrix), matrix.float())):
            sums[0, column] += x.norm().double().square()
            if hessian is not None:
                sums[1, column] += (x @ (hessian if expert is None else hessian[expert])).mul_(x).sum()
    ratios = sums[:, 0].clamp_min(0) / sums[:, 1].clamp_min(torch.finfo(torch.float64).tiny)
    return ratios.sqrt().tolist()[: 1 if hessian is None else 2]


def _calibrate(
    model: Any,
    checkpoint: Checkpoint,
    windows: torch.Tensor,
    parameters: list[str],
    quantize: Callable[[str, torch.Tensor, torch.Tensor], Quantized],
) -> None:
    """Only one block is in memory at a time, beside what lies outside the blocks."""
    from qmm.models.streaming import Loader

    loader, blocks = Loader(model, checkpoint, windows.device), replay.find_blocks(model)
    inside = {module for block in blocks for module in block.modules()}
    layers = {model.get_submodule(name): name for name in (key.rpartition(".")[0] for key in parameters)}
    samples: list[replay.Sample] = [{"input_ids": window[None]} for window in windows]
    with calibrating.calibrating(model), loader.loaded(module for module in model.modules() if module not in inside):
        for _ in calibrating.calibrate(model, samples, layers, quantize, lambda block: loader.loaded(block.modules())):
            pass


def _read_windows(arguments: argparse.Namespace, model: Any, checkpoint: Checkpoint) -> torch.Tensor:
    if model.main_input_name != "input_ids" or model.config.is_encoder_decoder:
        kind = type(model).__name__
        raise ValueError(f"--calibration needs a model that runs on text alone, got {kind}; use qmm.nn.quantize_model")
    config = model.config.get_text_config()
    longest = getattr(config, "max_position_embeddings", None) or calibration.WINDOW
    # RoBERTa's positions start after the padding's.
    longest -= (getattr(getattr(model.base_model, "embeddings", None), "padding_idx", None) or -1) + 1
    if (length := arguments.window or min(longest, calibration.WINDOW)) > longest:
        raise ValueError(f"--window must be at most the model's {longest} positions, got {length}")
    most = arguments.windows or calibration.WINDOWS
    windows = calibration.read_windows(arguments.calibration.expanduser(), checkpoint.folder, length, most)
    if windows.max() >= (size := model.get_input_embeddings().weight.shape[0]):
        raise ValueError(f"{checkpoint.folder}: its tokenizer must give ids below {size}, got {windows.max()}")
    print(f"Calibrating on {len(windows)} window{'s' * (len(windows) != 1)} of {windows.shape[1]} tokens.")
    return windows


def _write_weights(
    model: Any,
    checkpoint: Checkpoint,
    recipes: Recipes,
    weights: dict[str, _Weight],
    renamed: dict[str, str],
    windows: torch.Tensor | None,
    folder: Path,
) -> int:
    device, width = torch.device("cuda" if torch.cuda.is_available() else "cpu"), max(map(len, weights))
    total = sum(stored.nbytes for stored in checkpoint.plain.values())
    used = {key for weight in weights.values() for key in weight.sources}
    waiting = {weight.parameter: key for key, weight in weights.items()}
    print(f"{'layer':{width}}  {'NxK':15}  relative error" + ", and that of its outputs" * (windows is not None))
    with ShardWriter(folder) as writer, tqdm(total=total, unit="B", unit_scale=True) as progress:

        def quantize(parameter: str, w: torch.Tensor, hessian: torch.Tensor | None = None) -> Quantized:
            key = waiting.pop(parameter)
            with blaming(key):
                q = recipes.quantize(parameter, w, hessian)
            errors = "  ".join(f"{error:.4f}" for error in _errors(q, w, hessian))
            progress.write(f"{key:{width}}  {'x'.join(map(str, w.shape)):15}  {errors}")
            writer.add(key, q)
            progress.update(sum(checkpoint.plain[source].nbytes for source in weights[key].sources))
            return q

        if windows is not None:
            _calibrate(model, checkpoint, windows.to(device), list(waiting), quantize)
        for key in sorted({*waiting.values(), *(checkpoint.keys() - used)}):
            if key in weights:
                with blaming(key):
                    w = weights[key].read().to(device)
                quantize(weights[key].parameter, w)
            else:
                w = checkpoint.plain[key].read()
                writer.add(renamed.get(key, key), w)
                progress.update(w.nbytes)
    return writer.nbytes


def run(arguments: argparse.Namespace) -> int:
    options.require_transformers()
    from qmm.models.streaming import outline

    rule = (arguments.format, arguments.group_size, not arguments.zeros, arguments.method, arguments.act)
    usual = Recipe(*rule, arguments.skip, arguments.quantize_head, arguments.sparse)
    if len(overrides := dict(arguments.override)) < len(arguments.override):
        raise ValueError("--override must name each pattern once, got one twice")
    if arguments.calibration is None and (arguments.window or arguments.windows):
        raise ValueError("--window and --windows need --calibration, got none")
    recipes, folder = Recipes(usual, overrides), arguments.output.expanduser()
    folders.check_free(folder)
    checkpoint = folders.open_source(arguments.model)
    if checkpoint.method is not None:
        raise ValueError(f"MODEL must have float weights, got {checkpoint.path}, quantized by {checkpoint.method}")
    report, weights, renamed = _plan(checkpoint, usual)
    recipes.check(weight.parameter for weight in weights.values())
    model = outline(checkpoint)
    windows = None if arguments.calibration is None else _read_windows(arguments, model, checkpoint)
    with folders.filling(folder) as draft:
        size = _write_weights(model, checkpoint, recipes, weights, renamed, windows, draft)
        folders.write_rest(checkpoint, draft, as_config(recipes).to_dict())
    before = sum(stored.nbytes for stored in checkpoint.plain.values())
    print(f"{report}\nWrote {size / 1e6:.1f} MB of weights ({size / before:.0%} of the source's) to {folder}.")
    return 0
