"""A command's output folder: whole or absent, and with the source's tokenizer and other small files."""

import contextlib
import glob
import json
import shutil
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path, PureWindowsPath
from typing import Any

from qmm.checkpoints import hub
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.checkpoints.layers import blaming
from qmm.checkpoints.loading import load, locate
from qmm.checkpoints.settings import CONFIG_FILE, SIDE_FILES, with_guard

_COPIED = (*hub.SMALL_FILES, "*.tiktoken", "*.spm", "LICENSE*", "NOTICE*")
_DRAFT = ".qmm-draft"  # inside the output, which may be a mount point that nothing can be renamed onto


def open_source(model: str) -> Checkpoint:
    checkpoint = load(locate(model, _COPIED))
    if not Path(model).expanduser().exists() and (parts := _module_folders(checkpoint.folder)):
        from huggingface_hub import snapshot_download

        snapshot_download(model, revision=checkpoint.folder.name, allow_patterns=[f"{glob.escape(p)}/*" for p in parts])
    return checkpoint


def _module_folders(folder: Path) -> list[str]:
    """Those of a sentence-transformers model's pooling and other modules."""
    if not (file := folder / "modules.json").exists():
        return []
    with blaming(file):
        paths = [PureWindowsPath(dict(module).get("path", "")) for module in json.loads(file.read_bytes())]
    for path in paths:
        if path.anchor or ".." in path.parts:
            raise ValueError(f"{file} names {path.as_posix()!r}, which is outside its folder")
    return [path.as_posix() for path in paths if path.parts]


def write_rest(source: Checkpoint, folder: Path, quantization_config: dict[str, Any]) -> None:
    """All but the weights."""
    for file in {file for pattern in _COPIED for file in source.folder.glob(pattern)}:
        if file.is_file() and file.name not in (CONFIG_FILE, *SIDE_FILES) and not file.name.endswith(".index.json"):
            shutil.copyfile(file, folder / file.name)
    for part in _module_folders(source.folder):
        (folder / part).mkdir(parents=True, exist_ok=True)  # A module without settings has no folder on the Hub.
        for file in filter(Path.is_file, (source.folder / part).glob("*")):
            shutil.copyfile(file, folder / part / file.name)
    config = with_guard(source.config, quantization_config["quant_method"] == "qmm") | {
        "quantization_config": quantization_config
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")


def check_free(folder: Path) -> None:
    """What a killed run left does not count."""
    if folder.exists() and (not folder.is_dir() or {x.name for x in folder.iterdir()} - {_DRAFT, *_moved(folder)}):
        raise FileExistsError(f"--output must be a new or empty folder, got {folder}, which is in use")


def _moved(folder: Path) -> list[str]:
    """The files that an unfinished run set out to move from its draft."""
    return [file.name for file in (folder / _DRAFT / "moving").glob("*")]


def _discard(folder: Path) -> None:
    for path in (*(folder / name for name in _moved(folder)), folder / _DRAFT / "files", folder / _DRAFT / "moving"):
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)


@contextlib.contextmanager
def filling(folder: Path) -> Iterator[Path]:
    """A draft to write in, whose files move to `folder` if the block ends well."""
    import filelock

    files, moving = folder / _DRAFT / "files", folder / _DRAFT / "moving"
    (folder / _DRAFT).mkdir(parents=True, exist_ok=True)
    with contextlib.ExitStack() as stack:
        lock = filelock.FileLock(folder / _DRAFT / "lock", blocking=False)
        try:
            lock.acquire()
        except filelock.Timeout as error:
            raise FileExistsError(
                f"--output must be a free folder, got {folder}, which another run is filling"
            ) from error
        stack.callback(shutil.rmtree, folder / _DRAFT)
        stack.callback(lock.release)
        stack.callback(_discard, folder)
        if threading.current_thread() is threading.main_thread():  # No other thread may set a handler.
            previous = signal.signal(signal.SIGTERM, lambda number, frame: sys.exit(128 + number))
            stack.callback(signal.signal, signal.SIGTERM, previous)
        _discard(folder)
        check_free(folder)
        files.mkdir()
        moving.mkdir()
        yield files
        # The config comes last, since nothing opens a model without it.
        for file in sorted(files.iterdir(), key=lambda file: file.name == CONFIG_FILE):
            (moving / file.name).touch()
            file.rename(folder / file.name)
        moving.rename(files / "moved")
