"""A whole checkpoint as compressed-tensors."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from tqdm import tqdm

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.saving import SHARD_BYTES
from qmm.checkpoints.shards import INDEX_FILE
from qmm.errors import some_of
from qmm.export import layers, schemes
from qmm.layouts.packing import with_act
from qmm.tensors.quantized import Quantized
from qmm.transformers import names
from qmm.transformers.architecture import architecture, skeleton


def write(checkpoint: Checkpoint, folder: Path, act: str | None) -> tuple[dict[str, Any], list[str]]:
    """Write the weights, and return the `quantization_config` and any warnings."""
    for key, layer in checkpoint.quantized.items():  # Headers show most refusals, before any work.
        with blaming(key):
            schemes.check_equivalent(layer.format, act or layer.act, {"act_scale"})
    model = skeleton(*architecture(checkpoint))
    warnings: dict[str, list[str]] = defaultdict(list)
    matrices: dict[str, str | None] = {}  # each one's scheme as JSON, or None if it is in floats

    def converted() -> Iterable[dict[str, torch.Tensor]]:
        for key, value in tqdm(layers.entries(checkpoint, model, warnings), unit=" tensors"):
            if not isinstance(value, Quantized):
                if value.ndim == 2 and key.endswith(".weight"):
                    matrices[key] = None
                yield {key: value}
                continue
            with blaming(key):
                scheme, tensors = schemes.convert(with_act(value, act))
            matrices[key] = json.dumps(scheme)
            if value.format == "fp8" and scheme["weights"]["strategy"] == "group":
                warnings["vLLM has no kernel for fp8 in groups along K"].append(key)
            yield {f"{key.removesuffix('.weight')}.{field}": tensor for field, tensor in tensors.items()}

    _write_shards(folder, converted())
    for keys in layers.fused_sets(list(matrices)):
        if len({matrices[key] for key in keys}) > 1:
            warnings["vLLM will not load these, since it needs one scheme for layers that it fuses"].extend(keys)
    return _config(model, matrices), [f"{some_of(keys)}: {warning}." for warning, keys in warnings.items()]


def _config(model: Any, matrices: dict[str, str | None]) -> dict[str, Any]:
    """A layer goes by its name in the checkpoint, which vLLM matches, and in the model, which transformers does."""
    places, by_scheme = names.places(model, matrices), defaultdict[str | None, set[str]](set)
    for key, scheme in matrices.items():
        stored = key.removesuffix(".weight")
        by_scheme[scheme] |= {stored, (places[key].module if key in places else None) or stored}
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    ignored = by_scheme.pop(None, set()) | linears.difference(*by_scheme.values())  # A tied head is in no file.
    groups = [
        json.loads(str(scheme)) | {"targets": sorted(set(map(_target, targets)))}
        for scheme, targets in sorted(by_scheme.items(), key=lambda item: -len(item[1]))
    ]
    groups[0]["targets"] = ["Linear"]  # A name or a pattern beats a class.
    return {
        "quant_method": "compressed-tensors",
        "format": groups[0]["format"] if len({group["format"] for group in groups}) == 1 else "mixed-precision",
        "quantization_status": "compressed",
        "config_groups": {f"group_{number}": group for number, group in enumerate(groups)},
        "ignore": sorted(ignored),
    }


def _target(name: str) -> str:
    """transformers finds the scheme of experts only under a pattern."""
    found = re.fullmatch(r"(.*\.experts\.)\d+(\.\w+)", name)
    return rf"re:{re.escape(found[1])}\d+{re.escape(found[2])}$" if found else name


def _write_shards(folder: Path, parts: Iterable[dict[str, torch.Tensor]]) -> None:
    """Not with `ShardWriter`, which marks its files as qmm's own."""
    shards: list[list[str]] = []
    waiting: dict[str, torch.Tensor] = {}
    size = total = 0

    def flush() -> None:
        try:
            save_file(waiting, folder / str(len(shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"the weights could not be written ({error})") from error
        shards.append(list(waiting))
        waiting.clear()

    for tensors in parts:
        added = sum(tensor.nbytes for tensor in tensors.values())
        if waiting and size + added > SHARD_BYTES:
            flush()
            size = 0
        waiting.update({name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in tensors.items()})
        size, total = size + added, total + added
    flush()
    files = [f"model-{number + 1:05}-of-{len(shards):05}.safetensors" for number in range(len(shards))]
    weight_map = {name: file for file, shard in zip(files, shards, strict=True) for name in shard}
    (folder / INDEX_FILE).write_text(
        json.dumps({"metadata": {"total_size": total}, "weight_map": weight_map}, indent=2)
    )
    for number, file in enumerate(files):
        (folder / str(number)).rename(folder / file).chmod((folder / INDEX_FILE).stat().st_mode)  # It was private.
