"""The transformers model that a checkpoint describes, made only of code that transformers ships."""

import copy
import json
import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
import transformers

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.documents import brief, read_json
from qmm.checkpoints.settings import CONFIG_FILE
from qmm.errors import FLOAT_DTYPES, UnsupportedError, some_of
from qmm.layouts.packing import with_act
from qmm.nn.linear import Linear, is_plain_linear
from qmm.transformers import experts
from qmm.transformers.names import not_replaceable
from qmm.transformers.quantizer import QmmConfig, mark_quantized
from qmm.transformers.stacks import StoredStack, find_stacks

# The first would wake another tool's loader, and the others can name a kernel to download.
_DROPPED_KEYS = ("quantization_config", "compression_config", "attn_implementation", "experts_implementation")
_CACHE_SCALES = (".k_scale", ".v_scale", ".kv_scale")


def architecture(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The model's class and config."""

    def keep(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not any(word in key.lower() for word in _DROPPED_KEYS)}

    fields = json.loads(json.dumps(checkpoint.config), object_hook=keep)
    if not fields:
        raise FileNotFoundError(f"{checkpoint.folder} must hold a config.json that describes the model, got none")
    model_type = fields.get("model_type")
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        raise UnsupportedError(
            f"{checkpoint.folder}: model_type must be one that transformers {transformers.__version__} ships, "
            f"since qmm runs no code from a checkpoint, got {brief(model_type)}"
        )
    with tempfile.TemporaryDirectory() as folder:  # only from a file does transformers apply all of its rules
        Path(folder, CONFIG_FILE).write_text(json.dumps(fields))
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if not config.architectures and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config
    kind = getattr(transformers, str(config.architectures[0]), None) if config.architectures else None
    if not (isinstance(kind, type) and issubclass(kind, transformers.PreTrainedModel)):
        raise UnsupportedError(
            f"{checkpoint.folder}: architectures must name a model class of transformers, "
            f"got {brief(config.architectures)}"
        )
    return kind, config


def skeleton(kind: Any, config: Any) -> Any:
    """The model without its values."""
    with torch.device("meta"):
        return kind(copy.deepcopy(config))


class _Unread:
    """Passes for a stored weight, but yields a meta parameter, which shows afterwards where transformers put it."""

    def __init__(self, shape: torch.Size) -> None:
        self.shape = shape
        self.parameter: torch.Tensor | None = None

    def __getitem__(self, everything: object) -> "_Unread":
        return self

    def to(self, device: object, dtype: torch.dtype) -> torch.Tensor:
        self.parameter = torch.nn.Parameter(torch.empty(self.shape, dtype=dtype, device="meta"))
        return self.parameter


def _stand_in_for_experts(
    outline: Any, fused: dict[str, dict[str, StoredStack]], plain: dict[str, torch.Tensor]
) -> dict[str, object]:
    """What transformers expects of the quantized experts, under its own names. Their biases leave `plain`."""
    entries: dict[str, object] = {}
    for name, parts in fused.items():
        for part, stored in parts.items():
            parameter = f"{name}.{experts.PARAMETERS[part]}"
            entries[parameter] = _Unread(outline.get_parameter(parameter).shape)
            if stored.bias is not None:
                entries[f"{parameter}_bias"] = plain.pop(stored.bias)
            for key in (key.removesuffix("weight") + "bias" for key in stored.keys):
                if key in plain and not plain[key].any():  # as for a linear layer of GPTQ's
                    del plain[key]
    return entries


def build(checkpoint: Checkpoint, device: torch.device, dtype: torch.dtype | None, act: str | None) -> Any:
    kind, config = architecture(checkpoint)
    outline = skeleton(kind, config)
    fused = find_stacks(outline, checkpoint)
    in_experts = {key for parts in fused.values() for stored in parts.values() for key in stored.keys}
    linears = [key for key in checkpoint.quantized if key not in in_experts]
    if stacks := [key for key in linears if len(checkpoint.shape(key)) == 3]:
        raise not_replaceable(checkpoint.path, stacks)
    if any(key.endswith("lm_head.weight") for key in checkpoint.quantized):
        config.tie_word_embeddings = False
    plain = {key: stored.read() for key, stored in checkpoint.plain.items() if not key.endswith(_CACHE_SCALES)}
    if len(plain) < len(checkpoint.plain):
        warnings.warn(f"{checkpoint.path} has scales for a quantized KV cache, which qmm does not use", stacklevel=3)
    dtype = dtype or config.dtype or next((t.dtype for t in plain.values() if t.dtype in FLOAT_DTYPES), torch.bfloat16)
    unread = {key: _Unread(checkpoint.shape(key)) for key in linears}
    stand_ins = _stand_in_for_experts(outline, fused, plain)
    model, found = kind.from_pretrained(
        None,
        config=config,
        state_dict=plain | unread | stand_ins,
        dtype=dtype,
        output_loading_info=True,
        ignore_mismatched_sizes=True,
        use_kernels=False,  # those are code from the Hub
    )

    owners = {id(module._parameters.get("weight")): name for name, module in model.named_modules()}
    places = {key: owners.get(id(entry.parameter)) for key, entry in unread.items() if entry.parameter is not None}
    # GPTQ's first writers gave every layer a bias, of zeros if the model has none.
    for key, name in places.items():
        if (bias := plain.get(key.removesuffix("weight") + "bias")) is not None and not bias.any():
            found["unexpected_keys"].discard(f"{name}.bias")
    _check_complete(checkpoint, kind.__name__, found)
    if unfit := [key for key, name in places.items() if name is None or not is_plain_linear(model.get_submodule(name))]:
        raise not_replaceable(checkpoint.path, unfit)
    for key, name in places.items():
        q = checkpoint._read_for_packing(key)
        model.set_submodule(name, Linear._replacing(model.get_submodule(name), with_act(q, act).to(device)))
    for name, parts in fused.items():
        weights = {part: with_act(stored.read(checkpoint), act).to(device) for part, stored in parts.items()}
        model.set_submodule(name, experts.replacement(model.get_submodule(name), weights))

    model.name_or_path = model.config.name_or_path = str(checkpoint.folder)
    if places or fused:
        record: Any = checkpoint.config.get("quantization_config")
        is_ours = isinstance(record, dict) and record.get("quant_method") == "qmm"
        mark_quantized(model, QmmConfig.from_dict(record) if is_ours and act is None else QmmConfig())
    if model.can_generate() and (file := checkpoint.folder / "generation_config.json").exists():
        model.generation_config = transformers.GenerationConfig.from_dict(read_json(file))
    return model.to(device)


def _check_complete(checkpoint: Checkpoint, model: str, found: dict[str, Any]) -> None:
    resized = [f"{name} as {list(given)} for {list(wanted)}" for name, given, wanted in found["mismatched_keys"]]
    faults = {"lacks": found["missing_keys"], "has the unexpected": found["unexpected_keys"], "holds": resized}
    if told := [f"{fault} {some_of(sorted(names))}" for fault, names in faults.items() if names]:
        raise ValueError(f"{checkpoint.path} does not fit {model}: it {', and '.join(told)}")
