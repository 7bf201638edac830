"""Opening a quantized checkpoint as a model."""

import os
from typing import Any

import torch

from qmm.errors import FLOAT_DTYPES, check_choice
from qmm.formats import check_act
from qmm.tensors.bundle import Device


def load_model(
    path: str | os.PathLike[str], *, device: Device = "cpu", dtype: torch.dtype | None = None, act: str | None = None
) -> Any:
    """The transformers model in any checkpoint that `qmm.load` reads, with its quantized layers as qmm's modules.

    Layers are read and packed one at a time. `dtype` is that of everything else, by default the config's. `act`
    overrides the checkpoint's activation scheme, and "none" keeps activations 16-bit.
    """
    check_choice("dtype", dtype, (None, *FLOAT_DTYPES))
    check_act(act)
    from qmm.checkpoints.loading import as_device, open_checkpoint
    from qmm.transformers.building import build

    target = as_device(device)
    return build(open_checkpoint(path, torch.device("cpu"), act != "none"), target, dtype, act)
