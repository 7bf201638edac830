"""The manual's table of sparse tiles is true."""

import re

import pytest

import qmm
from qmm.backends.cute import cache
from tests.support import ROOT


@pytest.mark.parametrize(
    ("format", "column"), [("nvfp4", 2), ("mxfp4", 2), ("mxfp6_e2m3", 3), ("mxfp8", 3), ("fp8", 3)]
)
def test_the_sparse_tiles_of_sm120(format, column, monkeypatch):
    monkeypatch.setattr(cache, "missing_compiler", lambda: None)
    table = (ROOT / "docs/backends.md").read_text().split("sparse tiles -->")[1]
    rows = re.findall(r"\| (\d+)\D(\d+) \| (.*) \| (.*) \|", table)
    written = {(int(row[0]), int(row[1]), int(tile_k)) for row in rows for tile_k in row[column].split(", ")}
    tiles = qmm.supported_configs(format, act=format, sparse=True, arch="sm_120", backend="cute")
    assert written == {(tile.tile_m, tile.tile_n, tile.tile_k) for tile in tiles}
