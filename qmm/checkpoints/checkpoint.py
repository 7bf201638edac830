"""The mapping that `load` returns."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch

from qmm.checkpoints import calibration
from qmm.checkpoints.container import Stored
from qmm.checkpoints.documents import in_one_line, read_json
from qmm.checkpoints.layers import Layer, blaming
from qmm.checkpoints.settings import CONFIG_FILE, with_guard
from qmm.tensors.quantized import Quantized


class Checkpoint(Mapping[str, Quantized | torch.Tensor]):
    """Each lookup reads its entry anew and keeps nothing. Everything else here comes from the files' headers."""

    def __init__(
        self,
        path: Path,
        method: str | None,
        quantized: Mapping[str, Layer],
        plain: Mapping[str, Stored],
        device: torch.device,
    ) -> None:
        self.path, self.folder = path, path if path.is_dir() else path.parent
        self.method = method  # the quant_method, "qmm" for qmm's own files, or None if nothing is quantized
        self.quantized, self.plain, self.device = quantized, plain, device
        self._keys = sorted([*quantized, *plain])

    @property
    def config(self) -> dict[str, Any]:
        """The model's config.json, less qmm's guard. It is empty if there is none."""
        file = self.folder / CONFIG_FILE
        return with_guard(read_json(file), False) if file.exists() else {}

    def shape(self, key: str) -> torch.Size:
        return torch.Size(self.quantized[key].shape if key in self.quantized else self.plain[key].shape)

    def __getitem__(self, key: str) -> Quantized | torch.Tensor:
        if key in self.quantized:
            q = self._read_for_packing(key)
            if self.quantized[key].calibrated:
                q, has_gaps = calibration.filled(q)
                calibration.warn(self.path, [key] * has_gaps)
            return q.to(self.device)._widened()
        with in_one_line():
            return self.plain[key].read().to(self.device)

    def _read_for_packing(self, key: str) -> Quantized:
        """A quantized weight on the CPU, as `Nibbles` if the file has two codes to a byte.

        An expert's unusable activation scale is None, or 0 in a stack.
        """
        layer = self.quantized[key]
        with in_one_line(), blaming(f"{layer.parts[0].shard.path}: {key}"):
            return layer.read()

    def __contains__(self, key: object) -> bool:
        return key in self.quantized or key in self.plain

    def __iter__(self) -> Iterator[str]:
        return iter(self._keys)

    def __len__(self) -> int:
        return len(self._keys)

    def __repr__(self) -> str:
        return f"Checkpoint({str(self.path)!r}, quantized={len(self.quantized)}, plain={len(self.plain)})"
