"""A whole checkpoint as compressed-tensors."""

import json
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from tqdm import tqdm

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.saving import ShardWriter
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

    with ShardWriter(folder, metadata={"format": "pt"}) as writer:  # The default marks a file as qmm's own.
        for key, value in tqdm(layers.entries(checkpoint, model, warnings), unit=" tensors"):
            if not isinstance(value, Quantized):
                if value.ndim == 2 and key.endswith(".weight"):
                    matrices[key] = None
                writer.add(key, value)
                continue
            with blaming(key):
                scheme, tensors = schemes.convert(with_act(value, act))
            matrices[key] = json.dumps(scheme)
            if value.format == "fp8" and scheme["weights"]["strategy"] == "group":
                warnings["vLLM has no kernel for fp8 in groups along K"].append(key)
            for field, tensor in tensors.items():
                writer.add(f"{key.removesuffix('.weight')}.{field}", tensor)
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
