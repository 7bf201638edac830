"""The safetensors files of a checkpoint: their headers at once, and their tensors on request."""

import math
import re
from dataclasses import dataclass
from pathlib import Path, PureWindowsPath

import torch
from safetensors import SafetensorError, safe_open

from qmm.checkpoints.documents import MOST_INDEX_BYTES, brief, check_file, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"
DTYPES = {
    "BOOL": torch.bool,
    "U8": torch.uint8,
    "I8": torch.int8,
    "U16": torch.uint16,
    "I16": torch.int16,
    "U32": torch.uint32,
    "I32": torch.int32,
    "U64": torch.uint64,
    "I64": torch.int64,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E4M3FNUZ": torch.float8_e4m3fnuz,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E5M2FNUZ": torch.float8_e5m2fnuz,
    "F8_E8M0": torch.float8_e8m0fnu,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F32": torch.float32,
    "F64": torch.float64,
    "C64": torch.complex64,
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")


class Shard:
    """One file. It stays open, so that what is read later is what its header promised even if it is replaced."""

    def __init__(self, path: Path) -> None:
        check_file(path)
        self.path = path
        try:
            # A memory map would keep every layer resident, and kill the process if the file were cut.
            self._file = safe_open(path, "pt", backend="pread")
        except SafetensorError as error:
            if path.suffix in _PICKLES:
                raise ValueError(f"{path} is not a safetensors file, and qmm never unpickles") from error
            raise ValueError(f"{path} is cut short or is not a safetensors file ({error})") from error
        self.metadata: dict[str, str] = self._file.metadata() or {}

    def tensors(self) -> dict[str, "Stored"]:
        found = {}
        for name in sorted(self._file.keys()):
            header = self._file.get_slice(name)
            if header.get_dtype() not in DTYPES:
                raise ValueError(f"{self.path}: {name} has dtype {header.get_dtype()}, which qmm does not read")
            if math.prod(filter(None, header.get_shape())) >= 2**63:  # an empty tensor's bytes bound none of its sizes
                raise ValueError(f"{self.path}: {name} has shape {brief(header.get_shape())}, which torch cannot hold")
            found[name] = Stored(self, name, DTYPES[header.get_dtype()], tuple(header.get_shape()))
        return found

    def read(self, name: str) -> torch.Tensor:
        try:
            tensor: torch.Tensor = self._file.get_tensor(name)
        except SafetensorError as error:
            raise OSError(f"{self.path} no longer holds all of {name} ({error})") from error
        return tensor


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read."""

    shard: Shard
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return torch.Size(self.shape).numel() * self.dtype.itemsize

    def read(self) -> torch.Tensor:
        return self.shard.read(self.name)


def open_tensors(path: Path) -> tuple[dict[str, Stored], list[Shard]]:
    """Every tensor of a file or a folder, and the files that they are in."""
    file = _main_file(path) if path.is_dir() else path
    if file.name.endswith(".index.json"):
        return _open_indexed(file)
    shard = Shard(file)
    return shard.tensors(), [shard]


def _main_file(folder: Path) -> Path:
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    for usual in (SINGLE_FILE, INDEX_FILE):
        if usual in names:
            return folder / usual
    found = [name for name in names if name.endswith(".safetensors.index.json")]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if not found:
        pickles = [name for name in names if name.endswith(_PICKLES)]
        only = f", only {pickles[0]}, and qmm never unpickles" if pickles else ""
        raise FileNotFoundError(f"{folder} holds no safetensors file{only}")
    if re.search(r"-of-(?!0*1\.)\d+\.safetensors$", found[0]):
        raise FileNotFoundError(f"{folder / INDEX_FILE} is missing, though {found[0]} is one of several shards")
    if len(found) > 1:
        raise ValueError(f"{folder} holds {brief(found)} and no {INDEX_FILE}: name the file to load")
    return folder / found[0]


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor, relative to the index's folder."""
    weight_map = read_json(index, MOST_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise ValueError(f"{index}: weight_map must map tensor names to file names, got {brief(weight_map)}")
    for file in set(weight_map.values()):
        # By its spelling, since the Hub cache's files are links that lead out. Windows paths know both separators.
        spelled = PureWindowsPath(file)
        if spelled.anchor or ".." in spelled.parts or not file.isprintable():
            raise ValueError(f"{index} names {brief(file)}, which is outside its folder")
    return weight_map


def _open_indexed(index: Path) -> tuple[dict[str, Stored], list[Shard]]:
    weight_map = read_index(index)
    shards = {file: Shard(index.parent / file) for file in sorted(set(weight_map.values()))}
    tensors: dict[str, Stored] = {}
    for file, shard in shards.items():
        for name, stored in shard.tensors().items():
            if weight_map.get(name, file) == file and tensors.setdefault(name, stored) is not stored:
                raise ValueError(f"{index} does not say whether {name} is in {file} or {tensors[name].shard.path.name}")
    for name, file in weight_map.items():
        if name not in tensors:
            raise ValueError(f"{shards[file].path} lacks {name}, which {index.name} says is in it")
    return tensors, list(shards.values())
