"""The manual's examples run, its links lead somewhere, and its tables are true."""

import re

import pytest
import torch

import qmm
from qmm.formats import FORMATS
from tests.support import BF16, PAIRS, ROOT, run_examples

ARCHES = ("sm_80", "sm_89", "sm_90", "sm_100", "sm_120", "sm_121", "gfx942")


def support_table():
    rows = [["Weights", "`act`", *ARCHES], ["---"] * (2 + len(ARCHES))]
    for format, act in [*((format, "none") for format in FORMATS), *PAIRS]:
        a = torch.ones(64, 512, dtype=BF16)
        packed = qmm.pack(qmm.quantize(a, format, method="absmax"), act=act)
        plans = [qmm.explain(a, *packed, arch=arch) for arch in ARCHES]
        rows.append([f"`{format}`", f"`{act}`", *("emulated" if plan.emulated else plan.backend for plan in plans)])
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)


def test_the_table_of_formats_by_architecture(with_compiler):
    written = re.search(r"<!-- support -->\n(.*)<!-- /support -->", (ROOT / "docs/formats.md").read_text(), re.DOTALL)
    assert written[1] == support_table()


@pytest.mark.parametrize("backend", ["reference", pytest.param("auto", marks=pytest.mark.cute)])
@pytest.mark.parametrize("page", ["README.md", "docs/api.md"])
def test_examples_run(page, backend, monkeypatch):
    monkeypatch.setenv("QMM_BACKEND", backend)
    names = run_examples(page)
    exact = names["a"].float() @ names["w"].float().T
    assert (names["y"] - exact).norm() < 0.15 * exact.norm()


def test_the_example_of_configs_runs(capsys, with_compiler):
    run_examples("docs/backends.md")
    assert "Config(kernel='blockscaled', tile_m=128, tile_n=128" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("format", "column"), [("nvfp4", 2), ("mxfp4", 2), ("mxfp6_e2m3", 3), ("mxfp8", 3), ("fp8", 3)]
)
def test_the_sparse_tiles_of_sm120(format, column, with_compiler):
    table = (ROOT / "docs/backends.md").read_text().split("sparse tiles -->")[1]
    rows = re.findall(r"\| (\d+)\D(\d+) \| (.*) \| (.*) \|", table)
    written = {(int(row[0]), int(row[1]), int(tile_k)) for row in rows for tile_k in row[column].split(", ")}
    tiles = qmm.supported_configs(format, act=format, sparse=True, arch="sm_120", backend="cute")
    assert written == {(tile.tile_m, tile.tile_n, tile.tile_k) for tile in tiles}


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda page: page.name)
def test_links_lead_to_a_file_and_a_heading(page):
    for link in re.findall(r"\]\((?!https?:)([^)]+)\)", page.read_text()):
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists() and (not anchor or anchor in anchors(target)), link
