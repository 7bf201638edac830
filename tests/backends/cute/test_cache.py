"""The disk cache of CuTe kernels, and the command that fills it."""

import dataclasses
import errno
import hashlib
import multiprocessing
import os
import resource
import shutil
import tempfile

import pytest
import torch

import qmm
from qmm.backends.cute.runtime import cache, toolchain
from tests.backends.cute.support import ARCH, VARIANT
from tests.support import BF16, Kind, limited, meta_call, needs_compiler, run_python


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
    monkeypatch.setattr(cache, "_source_digest", lambda module: "edited")
    assert len({*paths, cache.path(VARIANT, ARCH)}) == 5


@needs_compiler
@pytest.mark.parametrize("name", ["wgmma", "blockscaled"])
def test_the_sources_of_a_kernel_are_all_that_python_imports_for_it(name):
    """Packages' `__init__` files are emptied first, since they import the rest of qmm and no kernel reads them."""
    module = f"qmm.backends.cute.kernels.{name}.kernel"
    script = f"""
import importlib, sys, types
for package in "qmm", "qmm.layouts", "qmm.backends", "qmm.backends.cute", "qmm.backends.cute.kernels":
    sys.modules[package] = types.ModuleType(package)
    sys.modules[package].__path__ = [package.replace(".", "/")]
importlib.import_module({module!r}), importlib.import_module("qmm.backends.cute.common.entry")
print(*(name for name, x in sys.modules.items() if name.startswith("qmm.") and not hasattr(x, "__path__")))
"""
    process = run_python("-c", script)
    imported, sources = set(process.stdout.split()), set(cache.sources(module))
    assert {module, "qmm.instructions.ptx"} < imported <= sources, process.stderr
    assert not any("planning" in source or source.endswith(".spec") for source in sources)


@needs_compiler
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


def test_eight_processes_fill_one_cache_and_none_sees_half_an_entry(folder, instant_compiler):
    context = multiprocessing.get_context("fork")
    variants, together = [dataclasses.replace(VARIANT, stages=stages) for stages in range(2, 17)], context.Barrier(8)

    def fill():
        for variant in variants:
            together.wait(10)
            cache.ensure(variant, ARCH)
            assert all(cache.holds(variant, ARCH) for _ in range(10))

    processes = [context.Process(target=fill) for _ in range(8)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert [process.exitcode for process in processes] == [0] * 8
    assert set(folder.iterdir()) == {cache.path(variant, ARCH) for variant in variants}


@pytest.mark.parametrize("body", [b"", b"\xff\n\xff", b"library\n{}"])
def test_another_programs_file_is_replaced_though_its_digest_is_right(body, instant_compiler):
    entry = cache.ensure(VARIANT, ARCH)
    entry.write_bytes(body + hashlib.sha256(body).digest())
    assert not cache.holds(VARIANT, ARCH)
    assert cache.ensure(VARIANT, ARCH) == entry and cache.holds(VARIANT, ARCH)


def test_an_entry_that_cannot_be_loaded_is_named(instant_compiler):
    with pytest.raises(OSError, match=f"cannot load {cache.path(VARIANT, ARCH)} .*; delete it") as caught:
        cache.load.__wrapped__(VARIANT, ARCH)
    assert "\n" not in str(caught.value)


def test_a_file_in_the_folders_place_is_named(folder, instant_compiler):
    folder.write_text("a file")
    with pytest.raises(OSError, match="set QMM_CACHE_DIR to a writable folder"):
        cache.ensure(VARIANT, ARCH)


def test_a_read_only_folder_serves_what_it_holds(instant_compiler, monkeypatch):
    def refuse(*arguments):  # permissions would not stop root
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    entry = cache.ensure(VARIANT, ARCH)
    monkeypatch.setattr(tempfile, "mkdtemp", refuse)
    assert cache.ensure(VARIANT, ARCH) == entry
    with pytest.raises(OSError, match=r"Read-only file system.*set QMM_CACHE_DIR"):
        cache.ensure(VARIANT, "sm_80")


def test_a_full_folder_is_named_and_keeps_no_scraps(folder, instant_compiler):
    # The library fits, and its record does not.
    with pytest.raises(OSError, match="a writable folder with room"), limited(resource.RLIMIT_FSIZE, 64_010):
        cache.ensure(VARIANT, ARCH)
    assert list(folder.iterdir()) == []


@needs_compiler
def test_a_linker_that_fails_is_quoted(folder, monkeypatch):
    monkeypatch.setattr(toolchain, "build", lambda variant, arch, library: toolchain.link(library))
    monkeypatch.setenv("CC", "cc -lno-such-library")
    with pytest.raises(OSError, match=r"could not link .*cannot find -lno-such-library.*set CC") as caught:
        cache.ensure(VARIANT, ARCH)
    assert "\n" not in str(caught.value) and list(folder.iterdir()) == []


@pytest.mark.parametrize(
    ("spoil", "reason"),
    [
        (lambda patch: patch.setattr(toolchain, "dsl_version", lambda: None), "DSL is not installed; install qmm's"),
        (lambda patch: patch.setattr(toolchain, "dsl_version", lambda: "4.4.2"), "must be release .*, got 4.4.2"),
        (lambda patch: patch.setenv("PATH", "/nowhere"), "no C compiler 'cc' to link with; install one"),
        (lambda patch: patch.setattr(torch.version, "cuda", "12.6"), "CUDA 12.8 or later, got one for CUDA 12.6"),
    ],
)
def test_where_cute_cannot_compile_auto_takes_triton_and_cute_says_why(spoil, reason, monkeypatch):
    monkeypatch.setattr(toolchain, "dsl_version", lambda: "4.9.0")
    monkeypatch.delenv("CC", raising=False)
    spoil(monkeypatch)
    call = meta_call("int4", 1, 4096, 4096)
    assert qmm.explain(*call, arch="sm_90").backend == "triton"
    with pytest.raises(qmm.UnsupportedError, match=reason):
        qmm.explain(*call, arch="sm_90", backend="cute")


@needs_compiler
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
