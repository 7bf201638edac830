"""`load`: finding a checkpoint's files, and the reader for them."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from qmm.checkpoints import hub, native, tools
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.documents import in_one_line
from qmm.checkpoints.layers import blaming, untaken
from qmm.checkpoints.shards import open_tensors
from qmm.tensors.bundle import Device


def load(path: str | os.PathLike[str], *, device: Device = "cpu") -> Checkpoint:
    """Open a folder, a safetensors file or a Hub name as a lazy mapping of names to `Quantized` or tensors.

    A quantized layer is under `<layer>.weight`, whichever tool wrote it. Each lookup reads one entry onto `device`.
    """
    return open_checkpoint(path, as_device(device))


@in_one_line()
def open_checkpoint(path: str | os.PathLike[str], device: torch.device, wants_activations: bool = True) -> Checkpoint:
    """Without `wants_activations`, nothing that the checkpoint says or holds about activations can stop it."""
    path = locate(path)
    if path.is_dir() and not any(path.glob("*.safetensors")):  # The format says more than that its files are pickles.
        tools.find_method(path)
    tensors, shards = open_tensors(path)
    own = [shard for shard in shards if native.VERSION_KEY in shard.metadata]
    for shard in own:
        with blaming(shard.path):
            version = shard.metadata[native.VERSION_KEY]
            native.check_version(int(version) if version.isdecimal() and len(version) < 10 else version)
    if own or native.described_keys(tensors):  # these describe themselves, whatever config lies beside them
        layers = native.find_layers(tensors)
        method, plain = "qmm" if layers else None, untaken(tensors, layers)
    else:
        method, layers, plain = tools.read(path, tensors, wants_activations)
    for key in layers.keys() & plain.keys():
        raise ValueError(f"{plain[key].shard.path} holds {key} both quantized and as a plain tensor")
    return Checkpoint(path, method, layers, plain, device)


def as_device(device: Device) -> torch.device:
    if not isinstance(device, Device):
        raise TypeError(f"device must be a torch.device, its name or its index, got {device!r}")
    try:
        target = torch.device(device)
    except RuntimeError as error:
        raise ValueError(f"device must name a torch device, such as 'cpu' or 'cuda:0', got {device!r}") from error
    if target.type == "cuda" and (target.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device must be one of this machine's {torch.cuda.device_count()} GPUs, got {device!r}")
    return target


def locate(path: str | os.PathLike[str], small_files: Sequence[str] = hub.SMALL_FILES) -> Path:
    """The local path. For a Hub name, the files that match `small_files` are fetched with the weights."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    if path == "":
        raise ValueError("path must name a folder, a safetensors file or a Hub model, got ''")
    if isinstance(path, str) and not os.path.lexists(path) and hub.is_hub_name(path):
        return hub.download(path, small_files)
    return Path(path).expanduser().absolute()
