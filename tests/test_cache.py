"""The disk cache of CuTe kernels, and the command that fills it."""

import dataclasses
import importlib.util
import shutil

import pytest
import torch

import qmm
from qmm.backends.cute import cache
from qmm.backends.cute.kernels.variants import Mma
from qmm.layouts.groups import Encoding
from tests.support import BF16, Kind, run_python

VARIANT = Mma(Encoding("int4", 128, None, None, False), "bfloat16", "bfloat16", 2, 16, 128, 1, 2)
ARCH = "sm_90a"
needs_dsl = pytest.mark.skipif(importlib.util.find_spec("cutlass") is None, reason="compiling needs the CuTe DSL")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("QMM_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_keys_cover_config_architecture_host_and_sources(monkeypatch):
    paths = [
        cache.path(VARIANT, ARCH),
        cache.path(dataclasses.replace(VARIANT, stages=3), ARCH),
        cache.path(VARIANT, "sm_120a"),
    ]
    monkeypatch.setattr(cache.platform, "machine", lambda: "other")
    paths.append(cache.path(VARIANT, ARCH))
    monkeypatch.setattr(cache, "_source_digest", lambda: "edited")
    assert len({*paths, cache.path(VARIANT, ARCH)}) == 5


@needs_dsl
def test_a_damaged_or_foreign_entry_is_rebuilt_and_a_whole_one_is_kept(folder, monkeypatch):
    entry = cache.ensure(VARIANT, ARCH)
    whole, inode = entry.read_bytes(), entry.stat().st_ino
    assert b'"dsl": "4.' in whole and cache.ensure(VARIANT, ARCH).stat().st_ino == inode
    for damaged in (b"", whole[:-1], whole[:999] + bytes([whole[999] ^ 1]) + whole[1000:]):
        entry.write_bytes(damaged)
        assert not cache.holds(VARIANT, ARCH)
    assert cache.ensure(VARIANT, ARCH) == entry and cache.holds(VARIANT, ARCH)
    assert list(folder.iterdir()) == [entry]
    other = dataclasses.replace(VARIANT, stages=3)
    shutil.copy(entry, cache.path(other, ARCH))
    assert not cache.holds(other, ARCH)
    monkeypatch.setattr(cache, "_ffi_version", lambda: "0.9.0")
    assert not cache.holds(VARIANT, ARCH)


@needs_dsl
def test_an_unwritable_folder_is_named(folder):
    folder.write_text("a file")
    with pytest.raises(OSError, match="set QMM_CACHE_DIR to a writable folder"):
        cache.ensure(VARIANT, ARCH)


@needs_dsl
def test_precompiled_kernels_serve_without_a_compiler(monkeypatch):
    process = run_python(
        "-m", "qmm", "precompile", "--arch", "sm_90a", "--format", "int4", "--shape", "576x1536", "--m", 1, 100
    )
    assert process.returncode == 0, process.stderr
    assert "2 cute kernels ready" in process.stdout and "100%" in process.stderr
    monkeypatch.setenv("CC", "no-such-compiler")
    packed = qmm.pack(Kind("int4").random(576, 1536, device="cpu"))
    plans = [qmm.explain(torch.empty(m, 1536, dtype=BF16), *packed, arch="sm_90") for m in (1, 100, 9000)]
    assert [plan.backend for plan in plans] == ["cute", "cute", "triton"]
    assert "see qmm precompile" in plans[2].passed_over["cute"] and "no C compiler" in plans[2].passed_over["cute"]


def test_planning_imports_no_compiler():
    code = "import sys, qmm.backends.cute, qmm.backends.triton; print({'cutlass', 'triton'} & set(sys.modules))"
    assert run_python("-c", code).stdout.strip() == "set()"
