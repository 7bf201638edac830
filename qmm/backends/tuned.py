"""The records of `qmm tune`: the fastest config of a weight for each range of M, on one model of GPU.

A weight's file is a line of JSON, then a digest of that and of the file's name. The name covers the card, the weight
and the kernels' source, so a stale record is never found.
"""

import dataclasses
import json
import logging
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch

from qmm.backends import disk
from qmm.backends.base import Config, Problem, Target, parse_config
from qmm.epilogue import PLAIN


class Record(NamedTuple):
    """Times are in microseconds."""

    config: str  # The winner, as `config_key` gives it.
    time: float
    untuned_time: float | None  # That of the planner's own pick, unless it could not run or was wrong.
    dense_time: float | None  # That of the unquantized product, except for a stack.


_known: dict[tuple[str, str], dict[int, Record]] = {}  # By backend and `Problem.for_any_m`.


def card(target: Target) -> str | None:
    """The model of the GPU that `target` describes, if this machine has it."""
    device = torch.device("cuda", target.index)
    return torch.cuda.get_device_name(device) if torch.cuda.is_available() and Target.of(device) == target else None


def key(problem: Problem) -> str:
    """Problems that differ only outside the mainloop share records. Any field that is not reset here parts them."""
    act = problem.spec.act if problem.encoding.block_scaled and not problem.spec.sparse else None
    spec = dataclasses.replace(problem.weight, global_scale=None, act=act, act_scale=None)
    plain = dataclasses.replace(problem, spec=spec, out_dtype=problem.dtype, epilogue=PLAIN, residual_dtype=None)
    routing = problem.routing if problem.by_slot else None  # Sorted slots make the tiles of a grouped product.
    target = dataclasses.replace(problem.target, index=0)
    return dataclasses.replace(plain, routing=routing, target=target, quantized_already=False).for_any_m


def folder() -> Path:
    return disk.directory() / "tuned"


def _path(backend: str, problem: Problem) -> Path:
    identity = disk.digest(f"{card(problem.target)} {disk.revision(backend)} {key(problem)}")
    return folder() / f"{backend}-{problem.spec.format}-{'x'.join(map(str, problem.weight.shape))}-{identity}.txt"


def read(backend: str, problem: Problem) -> dict[int, Record]:
    """By the end of the range of M."""
    path = None
    try:
        if not (problem.target.is_gpu and folder().is_dir() and card(problem.target)):
            return {}
        path = _path(backend, problem)
        body, _, digest = path.read_text(encoding="utf-8", errors="replace").partition("\n")
        if digest == disk.digest(path.name + body):
            return {int(m): Record(*fields) for m, fields in json.loads(body).items()}
        fault = "it is damaged"
    except FileNotFoundError:
        return {}
    except OSError as error:
        fault = str(error.strerror)
    logging.getLogger("qmm").warning("qmm: ignoring %s (%s); `qmm tune` writes it anew", path or folder(), fault)
    return {}


def write(backend: str, problem: Problem, records: dict[int, Record]) -> None:
    path, body = _path(backend, problem), json.dumps(records)
    with disk.writing():
        folder().mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder(), prefix=".writing-") as drafts:
            (draft := Path(drafts, path.name)).write_text(f"{body}\n{disk.digest(path.name + body)}", encoding="utf-8")
            draft.replace(path)
    _known.clear()


def winner(backend: str, problem: Problem) -> Config | None:
    """For a problem whose M ends its range. A file is read once, so another process's tuning changes no plan here."""
    if (records := _known.get((backend, problem.for_any_m))) is None:
        records = _known[backend, problem.for_any_m] = read(backend, problem)
    return parse_config(records[problem.m].config) if problem.m in records else None
