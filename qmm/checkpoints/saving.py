"""Writing qmm's own files, so that a failure leaves what was there."""

import contextlib
import json
import os
import secrets
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import BinaryIO, Self

import torch

from qmm.checkpoints import container, native
from qmm.checkpoints.shards import INDEX_FILE
from qmm.errors import check_tensor, check_type
from qmm.tensors.quantized import Quantized

_SHARD_BYTES = 2 << 30
_DESCRIPTORS = "/proc/self/fd"
_METADATA = {"format": "pt", native.VERSION_KEY: str(native.VERSION)}


def save(path: str | os.PathLike[str], tensors: Mapping[str, Quantized | torch.Tensor]) -> None:
    """Write a mapping of names to `Quantized` or tensors as one safetensors file, atomically."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"path must be a string or a path, got {type(path).__name__}")
    check_type("tensors", tensors, Mapping, "a mapping of names to qmm.Quantized or tensors")
    path = Path(path).expanduser()
    if path.exists() and not path.is_file():
        raise OSError(f"{path} must be a file, got {'a folder' if path.is_dir() else 'a special file'}")
    if not path.parent.is_dir():
        raise FileNotFoundError(f"{path} cannot be written, since the folder {path.parent} is missing")
    names = _Names()
    stored: dict[str, torch.Tensor] = {}
    for key, value in tensors.items():
        stored |= names.flatten(key, value)
    names.check_spelled_out(stored)
    with _replacing(path) as file:
        container.write(file, stored, _METADATA)


class _Names:
    """Turns entries into stored tensors, and refuses any two that would be confused on the way back."""

    def __init__(self) -> None:
        self._owners: dict[str, str] = {}

    def flatten(self, key: str, value: Quantized | torch.Tensor) -> dict[str, torch.Tensor]:
        check_type("each name in tensors", key, str, "a string")
        if key == "__metadata__":
            raise ValueError("tensors cannot have the name '__metadata__', which safetensors keeps for itself")
        if not isinstance(value, Quantized | torch.Tensor):
            raise TypeError(f"tensors[{key!r}] must be a qmm.Quantized or a torch.Tensor, got {type(value).__name__}")
        if value.device.type == "meta":
            raise ValueError(f"tensors[{key!r}] must hold values, got a meta tensor")
        if isinstance(value, Quantized):
            stored = native.flatten(key, value)
        else:
            stored = {key: check_tensor(f"tensors[{key!r}]", value, container.DTYPES.values())}
        for name in {*stored, *native.described_keys(stored)}:
            if name in self._owners:
                raise ValueError(f"tensors[{self._owners[name]!r}] and tensors[{key!r}] both need the name {name!r}")
            self._owners[name] = key
        # Copies, since a caller may reuse its own tensors before their shard is written.
        return {name: torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x.detach()) for name, x in stored.items()}

    def check_spelled_out(self, stored: Mapping[str, torch.Tensor]) -> None:
        """A weight that came as its stored tensors, as in a state dict, will be read as one, so it must be one."""
        for key in native.described_keys(stored):
            if self._owners[key] != key:
                native.unflatten(key, stored)


def _nameless_file(folder: Path) -> int | None:
    """A file that vanishes with the process unless it is linked. Only Linux has them, and not on every file system."""
    if not hasattr(os, "O_TMPFILE") or not os.path.isdir(_DESCRIPTORS):
        return None
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError:  # Any other cause will stop the named file too, and is reported then.
        return None


@contextlib.contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """A file to fill, which takes the place and the permissions of `path` only once it is whole and on disk."""
    draft, nameless = path.with_name(f".qmm-{secrets.token_hex(8)}.tmp"), _nameless_file(path.parent)
    try:
        with open(draft if nameless is None else nameless, "xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
            if nameless is not None:  # Python follows the link only if it is also given a descriptor.
                os.link(f"{_DESCRIPTORS}/{nameless}", draft, src_dir_fd=nameless)
        if path.exists():
            draft.chmod(path.stat().st_mode & 0o777)
        draft.replace(path)
    except OSError as error:
        raise OSError(f"{path} could not be written ({error})") from error
    finally:
        draft.unlink(missing_ok=True)


class ShardWriter:
    """Fills the empty `folder` with shards and their index, holding one shard in memory; use it in a `with` block.

    The caller discards the folder after a failure.
    """

    def __init__(self, folder: Path, shard_bytes: int = _SHARD_BYTES, metadata: dict[str, str] = _METADATA) -> None:
        self._folder, self._shard_bytes, self._metadata = folder, shard_bytes, metadata
        self._names = _Names()
        self._waiting: dict[str, torch.Tensor] = {}
        self._written: list[list[str]] = []
        self._waiting_bytes = self.nbytes = 0

    def __enter__(self) -> Self:
        return self

    def add(self, key: str, value: Quantized | torch.Tensor) -> None:
        """One entry, whose tensors stay together in one shard."""
        stored = self._names.flatten(key, value)
        self._names.check_spelled_out(stored)
        size = sum(tensor.nbytes for tensor in stored.values())
        if self._waiting and self._waiting_bytes + size > self._shard_bytes:
            self._flush()
        self._waiting |= stored
        self._waiting_bytes += size
        self.nbytes += size

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        if kind is not None:
            return
        self._flush()
        weight_map: dict[str, str] = {}
        for number, names in enumerate(self._written):  # A shard's name holds the count, which is known only now.
            file = f"model-{number + 1:05}-of-{len(self._written):05}.safetensors"
            (self._folder / str(number)).replace(self._folder / file)
            weight_map |= dict.fromkeys(names, file)
        index = {"metadata": {"total_size": self.nbytes}, "weight_map": weight_map}
        with _replacing(self._folder / INDEX_FILE) as draft:
            draft.write(json.dumps(index, indent=2, sort_keys=True).encode() + b"\n")

    def _flush(self) -> None:
        with _replacing(self._folder / str(len(self._written))) as file:
            container.write(file, self._waiting, self._metadata)
        self._written.append(list(self._waiting))
        self._waiting, self._waiting_bytes = {}, 0
