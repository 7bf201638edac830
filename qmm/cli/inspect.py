"""Show what a checkpoint holds: each weight's format, shape and size. Only headers are read."""

import argparse
import math
import re
from collections import defaultdict

import qmm
from qmm.checkpoints.checkpoint import Checkpoint
from qmm.cli import options
from qmm.tensors.packed import dtype_name


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="PATH", help="a folder, a safetensors file or a Hub name")
    parser.add_argument("--all", action="store_true", help="list each entry, instead of folding numbered layers")
    parser.add_argument("--check", action="store_true", help="also read every entry, and check quantized values")


def _size(nbytes: int) -> str:
    for unit, size in (("GB", 1e9), ("MB", 1e6), ("kB", 1e3)):
        if nbytes >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes} B"


def _shown(name: str) -> str:
    """A name comes from the file, and must not steer the terminal."""
    return name if name.isprintable() else ascii(name)


def _cells(checkpoint: Checkpoint, key: str) -> tuple[str, ...]:
    shape = "x".join(map(str, checkpoint.shape(key))) or "scalar"
    if key in checkpoint.plain:
        return shape, dtype_name(checkpoint.plain[key].dtype), "", ""
    layer = checkpoint.quantized[key]
    group = "x".join(map(str, layer.group_size)) if isinstance(layer.group_size, tuple) else str(layer.group_size)
    return shape, layer.format + " 2:4" * layer.sparse, group, layer.act or "none"


def run(arguments: argparse.Namespace) -> int:
    checkpoint = qmm.load(arguments.path)
    alike: dict[tuple[str, ...], list[str]] = defaultdict(list)
    for key in checkpoint:
        if arguments.check:
            checkpoint[key]
        name = key if arguments.all else re.sub(r"(?<![^.])\d+(?![^.])", "*", key)
        alike[name, *_cells(checkpoint, key)].append(key)
    rows = [["name", "count", "shape", "format", "group", "act", "size"]]
    for (name, *cells), keys in alike.items():
        nbytes = sum((checkpoint.quantized.get(key) or checkpoint.plain[key]).nbytes for key in keys)
        rows.append([_shown(name if len(keys) > 1 else keys[0]), str(len(keys)), *cells, _size(nbytes)])
    print(f"{checkpoint.path}: {checkpoint.method or 'not quantized'}\n\n{options.table(rows)}\n")
    if layers := checkpoint.quantized.values():
        nbytes, weights = sum(layer.nbytes for layer in layers), sum(math.prod(layer.shape) for layer in layers)
        print(f"Quantized: {len(layers)}, in {_size(nbytes)}, at {8 * nbytes / weights:.2f} bits a weight")
    print(f"Plain: {len(checkpoint.plain)}, in {_size(sum(stored.nbytes for stored in checkpoint.plain.values()))}")
    return 0
