"""A transformers model whose weights stay in its checkpoint until they are wanted."""

import contextlib
import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
import transformers

from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.errors import UnsupportedError, some_of
from qmm.transformers import names
from qmm.transformers.architecture import Unread, architecture


def outline(checkpoint: Checkpoint) -> Any:
    """The model with meta tensors for all that is stored, or a `ValueError` if the checkpoint does not fit it."""
    kind, config = architecture(checkpoint)
    state = {key: Unread(x.shape, x.dtype) for key, x in checkpoint.plain.items()}
    dtype = config.dtype or next(x.dtype for x in state.values() if x.dtype and x.dtype.is_floating_point)
    options = {"output_loading_info": True, "ignore_mismatched_sizes": True, "use_kernels": False, "dtype": dtype}
    fault = f"{checkpoint.path} does not fit {kind.__name__}"
    try:
        with _quiet():
            model, found = kind.from_pretrained(None, config=copy.deepcopy(config), state_dict=state, **options)
    except RuntimeError as error:  # from torch, when the shapes of a stack's pieces disagree
        raise ValueError(f"{fault}: the pieces of one of its weights do not fit together") from error
    for name, given, wanted in sorted(found["mismatched_keys"]):
        raise ValueError(f"{fault}: {name} must have shape {list(wanted)}, got {list(given)}")
    if found["missing_keys"]:
        raise ValueError(f"{fault}: it lacks {some_of(sorted(found['missing_keys']))}")
    # A tensor that the model has no use for is copied as it is, unless it shows that the config counts too few layers.
    forms = {re.sub(r"\d+", "", name) for name in model.state_dict()}
    extra = sorted(key for key in found["unexpected_keys"] if re.sub(r"\d+", "", key) in forms)
    if extra and not getattr(config.get_text_config(), "num_nextn_predict_layers", 0):  # Those follow the last layer.
        raise ValueError(f"{fault}: it has {some_of(extra)}, beyond the layers that config.json counts")
    return model


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    """transformers would report on a load that reads nothing."""
    logging: Any = transformers.utils.logging
    verbosity, has_bar = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        if has_bar:
            logging.enable_progress_bar()


class Loader:
    """Fills parts of an `outline` from its checkpoint."""

    def __init__(self, model: Any, checkpoint: Checkpoint, device: torch.device) -> None:
        self._model, self._checkpoint, self._device = model, checkpoint, device
        by_name: dict[str, dict[str, names.Place]] = defaultdict(dict)
        tensors = model.state_dict(keep_vars=True)
        for key, place in names.places(model, checkpoint, tensors).items():
            by_name[place.parameter][key] = place
        # By the tensor, since only one name of tied weights is stored.
        self._sources = {tensors[name]: sources for name, sources in by_name.items()}
        if unread := [name for name, tensor in tensors.items() if tensor.is_meta and tensor not in self._sources]:
            raise UnsupportedError(
                f"--calibration cannot read {some_of(unread)}, which transformers cuts from other tensors; "
                "use qmm.nn.quantize_model"
            )

    @contextlib.contextmanager
    def loaded(self, modules: Iterable[torch.nn.Module]) -> Iterator[None]:
        """The modules' own tensors are on the device meanwhile."""
        stores: list[Any] = [store for module in modules for store in (module._parameters, module._buffers)]
        slots = [(store, name, tensor) for store in stores for name, tensor in store.items() if tensor is not None]
        values = {tensor: self._read(tensor) for tensor in dict.fromkeys(tensor for _, _, tensor in slots)}
        try:
            for store, name, tensor in slots:
                store[name] = values[tensor]
            yield
        finally:
            for store, name, tensor in slots:
                store[name] = tensor

    def _read(self, tensor: torch.Tensor) -> torch.Tensor:
        if not tensor.is_meta:
            return tensor.to(self._device)
        with blaming(next(iter(self._sources[tensor]))):
            value = names.assemble(self._model, self._checkpoint, self._sources[tensor]).to(self._device, tensor.dtype)
        return torch.nn.Parameter(value, requires_grad=False) if isinstance(tensor, torch.nn.Parameter) else value
