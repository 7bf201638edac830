"""`python -m tools compare` on two copies of the package."""

import argparse
import shutil

from tests.support import ROOT, needs_compiler
from tools import compare, trees


@needs_compiler
def test_a_changed_gate_shows_only_in_the_kernel_that_has_one(tmp_path, monkeypatch, capsys):
    def copy(folder, commit):
        shutil.copytree(ROOT / "qmm", folder / "qmm", ignore=shutil.ignore_patterns("__pycache__"))
        if commit is None:
            with (folder / "qmm/backends/cute/common/activation.py").open("a") as source:
                source.write(
                    "\n_of = of\nof = lambda e, run, _: [x * 3.0 for x in _of(e, run, _)] if e.gated else run\n"
                )
        return folder

    monkeypatch.setattr(trees, "copy", copy)
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path))
    kernels = "^cute-wgmma-large-(gated|residual) .*tile_m=144,tile_n=64"
    assert compare.run(argparse.Namespace(old="HEAD", new=None, kernels=kernels, diff=False)) == 1
    changed, summary = capsys.readouterr().out.splitlines()
    assert "cute-wgmma-large-gated" in changed and summary == "1 of 2 kernels have the same SASS."
