"""The class and config that a checkpoint describes, made only of code that transformers ships."""

import copy
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from huggingface_hub.errors import StrictDataclassError

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.documents import brief
from qmm.checkpoints.settings import CONFIG_FILE
from qmm.errors import UnsupportedError

# The first would wake another tool's loader, and the others can name a kernel to download.
_DROPPED_KEYS = ("quantization_config", "compression_config", "attn_implementation", "experts_implementation")
# transformers checks few of a config's values, so a bad one fails in whichever way its first use does.
_FAULTS = (ArithmeticError, AssertionError, AttributeError, LookupError, RuntimeError, TypeError, ValueError)


class Unread:
    """Passes for a stored tensor in `from_pretrained`, but loads as a meta parameter."""

    def __init__(self, shape: tuple[int, ...], dtype: torch.dtype | None = None) -> None:
        self.shape, self.dtype = torch.Size(shape), dtype

    def __getitem__(self, everything: object) -> "Unread":
        return self

    def to(self, device: object, dtype: torch.dtype | None) -> torch.Tensor:
        blank = torch.empty(self.shape, dtype=dtype or self.dtype, device="meta")
        return torch.nn.Parameter(blank, requires_grad=blank.is_floating_point())


def architecture(checkpoint: Checkpoint) -> tuple[Any, Any]:
    """The model's class and config."""

    def keep(fields: dict[str, Any]) -> dict[str, Any]:
        return {key: value for key, value in fields.items() if not any(word in key.lower() for word in _DROPPED_KEYS)}

    fields = json.loads(json.dumps(checkpoint.config), object_hook=keep)
    if not fields:
        raise FileNotFoundError(f"{checkpoint.folder} must hold a config.json that describes the model, got none")
    model_type, named = fields.get("model_type"), fields.get("architectures")
    kind = _shipped_class(named[0]) if named and isinstance(named, list) else None
    if not isinstance(model_type, str) or model_type not in transformers.CONFIG_MAPPING:
        if kind is None or kind.config_class is None:
            raise UnsupportedError(
                f"{checkpoint.folder}: model_type or architectures must be one that transformers "
                f"{transformers.__version__} ships, since qmm runs no code from a checkpoint, got {brief(model_type)}"
            )
        fields["model_type"] = kind.config_class.model_type  # Kimi K2 has a type of its own, and DeepSeek's class.
    with tempfile.TemporaryDirectory() as folder, _blaming_config(checkpoint.folder, fields):
        Path(folder, CONFIG_FILE).write_text(json.dumps(fields))  # Only from a file do all of the rules apply.
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = str(checkpoint.folder)
    if not named and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        kind = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if kind is None:
        raise UnsupportedError(
            f"{checkpoint.folder}: architectures must name a model class of transformers, got {brief(named)}"
        )
    return kind, config


def _shipped_class(name: object) -> Any:
    """transformers may spell a class otherwise than its authors, as Kimi_K25 for KimiK25."""
    plain = str(name).replace("_", "").lower()
    shipped = dir(transformers)
    spellings = [name] if name in shipped else [x for x in shipped if x.replace("_", "").lower() == plain]
    kinds = (getattr(transformers, str(spelling)) for spelling in spellings)
    return next((x for x in kinds if isinstance(x, type) and issubclass(x, transformers.PreTrainedModel)), None)


def skeleton(kind: Any, config: Any) -> Any:
    """The model without its values."""
    with torch.device("meta"), _blaming_config(Path(config.name_or_path), config.to_dict()):
        return kind(copy.deepcopy(config))


@contextmanager
def _blaming_config(folder: Path, fields: dict[str, Any]) -> Iterator[None]:
    try:
        yield
    except (*_FAULTS, StrictDataclassError) as error:
        cause = " ".join(str(error).split())
        quoted = [f"{key} cannot be {brief(value)}" for key, value in _strings(fields) if repr(value) in cause]
        raise ValueError(
            f"{folder / CONFIG_FILE}: {quoted[0] if quoted else 'it describes no model'} in transformers "
            f"{transformers.__version__} ({type(error).__name__}: {cause})"
        ) from error


def _strings(fields: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, str]]:
    for key, value in fields.items():
        if isinstance(value, dict):
            yield from _strings(value, f"{prefix}{key}.")
        for entry in value if isinstance(value, list) else [value]:
            if isinstance(entry, str) and entry:
                yield f"{prefix}{key}", entry
