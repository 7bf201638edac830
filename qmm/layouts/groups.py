"""The scales, offsets and zero points that a mainloop reads, as one record for each strip and K tile.

Records are uint8 [N/64 blocks, K/128 tiles, 4 strips, record bytes]. A record has a section each for scales, offsets
and zeros, ordered [8 row pairs, groups in the tile, 2 rows], so a lane gets all of a section with one load. A
block-scaled MMA takes one row's scales in a word, so for that the last two axes are swapped. Values keep their dtype.
A group that is no divisor of 128 is repeated in groups that are, and values that hold for a whole row take one tile,
which every step reads.
"""

import functools
import math
from dataclasses import dataclass

import torch

from qmm.formats import FORMATS, Format, ceil_div, group_extent
from qmm.layouts import codecs
from qmm.layouts.codecs.codec import Codec
from qmm.layouts.fragments import BLOCK_ROWS, CHUNK_K
from qmm.tensors.packed import Spec

TILE_K = 2 * CHUNK_K


def is_block_scaled_pair(weight: Format, act: Format) -> bool:
    """FP4 activations are stored two to a byte, which only an FP4 weight's MMA reads."""
    same_blocks = weight.scale == act.scale != "float" and weight.group_size == act.group_size
    return same_blocks and (act.element.bits > 4 or weight.element.bits == 4)


@dataclass(frozen=True)
class Encoding:
    """What a kernel must know of a weight when it is compiled."""

    format: str
    group: int  # 16, 32, 64 or 128
    scale_dtype: str | None  # None if the mainloop has no scales to apply
    offset_dtype: str | None
    zeros: bool
    block_scaled: bool = False  # packed for an MMA that applies the scales itself
    sparse: bool = False

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(spec: Spec) -> "Encoding":
        """The encoding of a weight that has no `group_index`."""
        whole_rows = isinstance(spec.group_size, str)
        scale_dtype = None if whole_rows else spec.scale_dtype
        if spec.offset_dtype is not None:  # an offset comes after the scale, which then cannot wait for the epilogue
            scale_dtype = spec.scale_dtype or spec.offset_dtype
        grouped = not whole_rows and (scale_dtype is not None or spec.zeros)
        group = math.gcd(group_extent(spec.group_size, spec.n, spec.k)[1], TILE_K) if grouped else TILE_K
        block_scaled = spec.act in FORMATS and is_block_scaled_pair(spec.kind, FORMATS[spec.act])
        if spec.sparse:  # whose codes have one order, whatever `act` is
            block_scaled = spec.kind.scale != "float"
        return Encoding(spec.format, group, scale_dtype, spec.offset_dtype, spec.zeros, block_scaled, spec.sparse)

    @property
    def kind(self) -> Format:
        return FORMATS[self.format]

    @property
    def codec(self) -> Codec:
        return codecs.of(self.kind, self.block_scaled, self.sparse)

    @property
    def groups_per_tile(self) -> int:
        return TILE_K // self.group

    @property
    def sections(self) -> dict[str, tuple[int, torch.dtype]]:
        """Each section's first byte and dtype."""
        names = {"scales": self.scale_dtype, "offsets": self.offset_dtype, "zeros": "uint8" if self.zeros else None}
        sections, start = {}, 0
        for section, name in names.items():
            if name is not None:
                dtype: torch.dtype = getattr(torch, name)
                sections[section] = start, dtype
                start += 16 * self.groups_per_tile * dtype.itemsize
        return sections

    @functools.cached_property
    def record_bytes(self) -> int:
        return sum(16 * self.groups_per_tile * dtype.itemsize for _, dtype in self.sections.values())

    @property
    def chunks(self) -> int:
        """The chunks in a K tile."""
        return 1 if self.sparse else 2

    @property
    def metadata_start(self) -> int:
        return 128 * self.kind.element.bits

    @property
    def chunk_bytes(self) -> int:
        """The size of one strip of one chunk: its codes, then any metadata."""
        return self.metadata_start + (256 // self.kind.sparse_unit if self.sparse else 0)

    @property
    def tile_bytes(self) -> int:
        """The size of one block's chunks in one K tile."""
        return 4 * self.chunks * self.chunk_bytes


def record_tiles(spec: Spec) -> int:
    return 1 if isinstance(spec.group_size, str) else ceil_div(spec.k, TILE_K)


def spread(values: torch.Tensor, spec: Spec, rows: slice) -> torch.Tensor:
    """For `rows` of the weight, one of `values` (shaped like its scales) for each row and each packed group."""
    encoding, (group_rows, group_columns) = Encoding.of(spec), group_extent(spec.group_size, spec.n, spec.k)
    starts = torch.arange(0, record_tiles(spec) * TILE_K, encoding.group, device=values.device)
    row = torch.arange(rows.start, rows.stop, device=values.device) // group_rows
    return values[row][:, (starts // group_columns).clamp_max(values.shape[1] - 1)]


def pack_groups(sections: dict[str, torch.Tensor], encoding: Encoding) -> torch.Tensor:
    """The records of the results of `spread`, which are padded to whole blocks."""
    parts = []
    for name in encoding.sections:
        blocks, tiles = sections[name].shape[0] // BLOCK_ROWS, sections[name].shape[1] // encoding.groups_per_tile
        ordered = sections[name].reshape(blocks, 4, 8, 2, tiles, -1).permute(0, 4, 1, 2, 3, 5)
        ordered = ordered if encoding.block_scaled else ordered.transpose(4, 5)
        parts.append(ordered.reshape(blocks, tiles, 4, -1).contiguous().view(torch.uint8))
    return torch.cat(parts, dim=-1)


def unpack_groups(records: torch.Tensor, spec: Spec) -> dict[str, torch.Tensor]:
    """The inverse of `spread` and `pack_groups`, for a weight or a stack."""
    encoding, (group_rows, group_columns) = Encoding.of(spec), group_extent(spec.group_size, spec.n, spec.k)
    padded, records = (*spec.shape[:-2], records.shape[-4] * BLOCK_ROWS, -1), records.flatten(0, -4)
    firsts = torch.arange(0, spec.k, group_columns, device=records.device) // encoding.group
    sections = {}
    for name, (start, dtype) in encoding.sections.items():
        section = records[..., start : start + 16 * encoding.groups_per_tile * dtype.itemsize].contiguous().view(dtype)
        by_row = section.unflatten(3, (8, 2, -1)) if encoding.block_scaled else section.unflatten(3, (8, -1, 2)).mT
        matrix = by_row.permute(0, 2, 3, 4, 1, 5).reshape(padded)
        sections[name] = matrix[..., : spec.n : group_rows, firsts].contiguous()
    return sections
