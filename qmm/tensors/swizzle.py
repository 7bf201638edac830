"""The 128x4 scale tiling that CUTLASS, cuBLAS and FlashInfer use for block-scaled MMA."""

import torch

from qmm.errors import check_type
from qmm.formats import ceil_div


def swizzle_scales(s: torch.Tensor) -> torch.Tensor:
    """[rows, cols] to flat, zero-padded tiles; [groups, rows, cols] to one such row for each group."""
    check_type("s", s, torch.Tensor, "a torch.Tensor")
    if s.ndim not in (2, 3):
        raise ValueError(f"s must have shape [rows, cols] or [groups, rows, cols], got {list(s.shape)}")
    *groups, rows, cols = s.shape
    row_tiles, col_tiles = ceil_div(rows, 128), ceil_div(cols, 4)
    bits = _copyable(s)
    padded = bits.new_zeros((*groups, row_tiles * 128, col_tiles * 4))
    padded[..., :rows, :cols] = bits
    tiles = padded.view(*groups, row_tiles, 4, 32, col_tiles, 4).transpose(-4, -2)
    return tiles.reshape(*groups, row_tiles * col_tiles * 512).view(s.dtype)


def unswizzle_scales(tiles: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """The inverse of `swizzle_scales`."""
    groups, row_tiles, col_tiles = _check_tiles(tiles, rows, cols)
    padded = _copyable(tiles).reshape(*groups, row_tiles, col_tiles, 32, 4, 4).transpose(-4, -2)
    return padded.reshape(*groups, row_tiles * 128, col_tiles * 4)[..., :rows, :cols].contiguous().view(tiles.dtype)


def to_mma_view(tiles: torch.Tensor, rows: int, cols: int) -> torch.Tensor:
    """View swizzled `tiles` with shape (32, 4, row_tiles, 4, col_tiles, groups)."""
    groups, row_tiles, col_tiles = _check_tiles(tiles, rows, cols)
    storage = tiles.contiguous().view(*(groups or [1]), row_tiles, col_tiles, 32, 4, 4)
    return storage.permute(3, 4, 1, 5, 2, 0)


def from_mma_view(view: torch.Tensor) -> torch.Tensor:
    """The inverse of `to_mma_view`: flat tiles for one group, or one row of them for each of several."""
    check_type("view", view, torch.Tensor, "a torch.Tensor")
    if view.ndim != 6 or (view.shape[0], view.shape[1], view.shape[3]) != (32, 4, 4):
        raise ValueError(f"view must have shape [32, 4, row_tiles, 4, col_tiles, groups], got {list(view.shape)}")
    return _copyable(view).permute(5, 2, 4, 0, 1, 3).flatten(1).squeeze(0).view(view.dtype)


def _copyable(tensor: torch.Tensor) -> torch.Tensor:
    """Bytes in place of float8, for which torch lacks some kernels and, in E8M0, a zero."""
    return tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor


def _check_tiles(tiles: torch.Tensor, rows: int, cols: int) -> tuple[list[int], int, int]:
    check_type("tiles", tiles, torch.Tensor, "a torch.Tensor")
    if not (isinstance(rows, int) and isinstance(cols, int) and rows >= 0 and cols >= 0):
        raise ValueError(f"rows and cols must be integers of at least 0, got {rows!r} and {cols!r}")
    row_tiles, col_tiles = ceil_div(rows, 128), ceil_div(cols, 4)
    size = row_tiles * col_tiles * 512
    if tiles.ndim not in (1, 2) or tiles.shape[-1] != size:
        raise ValueError(
            f"tiles for {rows}x{cols} scales must have shape [{size}] or [groups, {size}], got {list(tiles.shape)}"
        )
    return list(tiles.shape[:-1]), row_tiles, col_tiles
