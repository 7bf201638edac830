"""The safetensors files of a checkpoint: their headers at once, and their tensors on request."""

import re
from pathlib import Path, PureWindowsPath

from qmm.checkpoints import refusals
from qmm.checkpoints.container import PICKLES, Shard, Stored
from qmm.checkpoints.documents import MOST_INDEX_BYTES, brief, read_json

SINGLE_FILE = "model.safetensors"
INDEX_FILE = "model.safetensors.index.json"


def open_tensors(path: Path) -> tuple[dict[str, Stored], list[Shard]]:
    """Every tensor of a file or a folder, and the files that they are in."""
    file = _main_file(path) if path.is_dir() else path
    if file.name.endswith(".index.json"):
        return _open_indexed(file)
    shard = Shard(file)
    return shard.tensors, [shard]


def _main_file(folder: Path) -> Path:
    names = sorted(file.name for file in folder.iterdir() if not file.name.startswith("."))
    for usual in (SINGLE_FILE, INDEX_FILE):
        if usual in names:
            return folder / usual
    found = [name for name in names if name.endswith(".safetensors.index.json")]
    found = found or [name for name in names if name.endswith(".safetensors")]
    if not found:
        for name in (name for name in names if name.lower().endswith(".gguf")):
            raise refusals.refusal(folder / name, "gguf")
        pickles = [name for name in names if name.endswith(PICKLES)]
        only = f", only {pickles[0]}, and qmm never unpickles" if pickles else ""
        raise FileNotFoundError(f"{folder} holds no safetensors file{only}")
    if re.search(r"-of-(?!0*1\.)\d+\.safetensors$", found[0]):
        raise FileNotFoundError(f"{folder / INDEX_FILE} is missing, though {found[0]} is one of several shards")
    if len(found) > 1:
        raise ValueError(f"{folder} holds {brief(found)} and no {INDEX_FILE}: name the file to load")
    return folder / found[0]


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor, relative to the index's folder."""
    weight_map = read_json(index, MOST_INDEX_BYTES).get("weight_map")
    if not isinstance(weight_map, dict) or not all(isinstance(file, str) for file in weight_map.values()):
        raise ValueError(f"{index}: weight_map must map tensor names to file names, got {brief(weight_map)}")
    for file in set(weight_map.values()):
        # By its spelling, since the Hub cache's files are links that lead out. Windows paths know both separators.
        spelled = PureWindowsPath(file)
        if spelled.anchor or ".." in spelled.parts or not file.isprintable():
            raise ValueError(f"{index} names {brief(file)}, which is outside its folder")
    return weight_map


def _open_indexed(index: Path) -> tuple[dict[str, Stored], list[Shard]]:
    weight_map = read_index(index)
    shards = {file: Shard(index.parent / file) for file in sorted(set(weight_map.values()))}
    tensors: dict[str, Stored] = {}
    for file, shard in shards.items():
        for name, stored in shard.tensors.items():
            if weight_map.get(name, file) == file and tensors.setdefault(name, stored) is not stored:
                raise ValueError(f"{index} does not say whether {name} is in {file} or {tensors[name].shard.path.name}")
    for name, file in weight_map.items():
        if name not in tensors:
            raise ValueError(f"{shards[file].path} lacks {name}, which {index.name} says is in it")
    return tensors, list(shards.values())
