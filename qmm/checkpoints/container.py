"""One safetensors file: the header's length in 8 bytes, the header as JSON, and then each tensor's bytes.

The safetensors package is not used here. It maps the whole file just to read the header, which fails under a limit on
address space, and it writes only to a named file, which a killed process leaves behind.
"""

import json
import math
import os
import threading
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, BinaryIO, Self

import torch

from qmm.checkpoints import refusals
from qmm.checkpoints.documents import MOST_INDEX_BYTES, brief, check_file, parse_json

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
PICKLES = (".bin", ".pt", ".pth", ".ckpt", ".pkl")
_METADATA = "__metadata__"


@dataclass(frozen=True)
class Stored:
    """A tensor that has not been read, or one expert's part of it."""

    shard: "Shard"
    name: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    start: int
    transposed: bool = False  # whether the file holds the transpose of `shape`

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def expert(self, index: int, transposed: bool) -> Self:
        shape = self.shape[:0:-1] if transposed else self.shape[1:]
        start = self.start + index * (self.nbytes // self.shape[0])
        return replace(self, shape=shape, start=start, transposed=transposed and len(shape) == 2)

    def read(self) -> torch.Tensor:
        return self.shard.read(self)


class Shard:
    """One file. It stays open, so that what is read later is what its header promised even if it is replaced."""

    def __init__(self, path: Path) -> None:
        check_file(path)
        self.path, self._file, self._seeking = path, path.open("rb", buffering=0), threading.Lock()
        weakref.finalize(self, self._file.close)
        size, opening = os.fstat(self._file.fileno()).st_size, self._file.read(8)
        if opening.startswith(b"GGUF"):
            raise refusals.refusal(path, "gguf")
        start = 8 + int.from_bytes(opening, "little")
        if start > min(size, MOST_INDEX_BYTES):
            raise self._damaged("it lacks a whole header")
        try:
            header = parse_json(self._file.read(start - 8), "its header")
        except ValueError as error:
            raise self._damaged(str(error)) from error
        self.metadata: dict[str, str] = header.pop(_METADATA, None) or {}
        if not isinstance(self.metadata, dict) or not all(isinstance(text, str) for text in self.metadata.values()):
            raise self._damaged("its metadata must hold strings")
        self.tensors = {name: self._described(name, header[name], start) for name in sorted(header)}
        for stored in sorted(self.tensors.values(), key=lambda stored: (stored.start, stored.nbytes)):
            if stored.start != start:
                raise self._damaged(f"{stored.name} does not start where the tensor before it ends")
            start += stored.nbytes
        if start != size:
            raise self._damaged(f"its header describes {start} bytes, and it has {size}")

    def _damaged(self, cause: str) -> ValueError:
        if self.path.suffix in PICKLES:
            return ValueError(f"{self.path} is not a safetensors file, and qmm never unpickles")
        return ValueError(f"{self.path} is cut short or is not a safetensors file ({cause})")

    def _described(self, name: str, entry: Any, start: int) -> Stored:
        match entry:
            case {"dtype": str(dtype), "shape": list(shape), "data_offsets": [int(first), int(end)]} if all(
                type(size) is int and size >= 0 for size in shape
            ):
                if dtype not in DTYPES:
                    raise ValueError(f"{self.path}: {name} has dtype {dtype}, which qmm does not read")
                # An empty tensor's bytes bound none of its sizes.
                if len(shape) > 64 or math.prod(filter(None, shape)) >= 2**63:
                    raise ValueError(f"{self.path}: {name} has shape {brief(shape)}, which torch cannot hold")
                if (stored := Stored(self, name, DTYPES[dtype], tuple(shape), start + first)).nbytes == end - first:
                    return stored
        raise self._damaged(f"it describes {name} as {brief(entry)}")

    def read(self, stored: Stored) -> torch.Tensor:
        """A copy, since a memory map would keep every layer resident, and kill the process if the file were cut."""
        tensor = torch.empty(stored.shape[:: -1 if stored.transposed else 1], dtype=stored.dtype, device="cpu")
        memory, done = _memory(tensor), 0
        while done < len(memory):
            if not (count := self._read_into(memory[done:], stored.start + done)):
                raise OSError(f"{self.path} no longer holds all of {stored.name}")
            done += count
        return tensor.T.contiguous() if stored.transposed else tensor

    def _read_into(self, memory: memoryview, position: int) -> int:
        if hasattr(os, "preadv"):  # Forked processes share the file's position, which this leaves alone.
            return os.preadv(self._file.fileno(), [memory[: 1 << 30]], position)
        with self._seeking:
            self._file.seek(position)
            return self._file.readinto(memory)


def _memory(tensor: torch.Tensor) -> memoryview:
    """The bytes of a contiguous tensor on the CPU."""
    return tensor.as_strided((tensor.numel(),), (1,)).view(torch.uint8).numpy().data


def write(file: BinaryIO, tensors: Mapping[str, torch.Tensor], metadata: Mapping[str, str]) -> None:
    """The widest dtypes go first, so that each tensor is aligned for a reader that maps the file."""
    names, spellings = sorted(tensors, key=lambda name: -tensors[name].itemsize), {v: k for k, v in DTYPES.items()}
    header: dict[str, object] = {_METADATA: metadata}
    end = 0
    for name in names:
        tensor, start, end = tensors[name], end, end + tensors[name].nbytes
        header[name] = {"dtype": spellings[tensor.dtype], "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    file.write(len(text).to_bytes(8, "little") + text)
    for name in names:
        file.write(_memory(tensors[name]))
