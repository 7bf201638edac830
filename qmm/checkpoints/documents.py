"""Reading JSON that anyone may have written."""

import json
import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

MOST_CONFIG_BYTES = 16 << 20
MOST_INDEX_BYTES = 128 << 20
MOST_DEPTH = 64
MOST_MESSAGE_LENGTH = 1000
_LFS_POINTER = b"version https://git-lfs"


def brief(value: object) -> str:
    """A repr that keeps a message to one line, whatever the file held."""
    shortener = reprlib.Repr()
    shortener.maxstring, shortener.maxlevel = 120, 2
    return shortener.repr(value)


@contextmanager
def in_one_line() -> Iterator[None]:
    """A complaint quotes names and values from a file, which must neither flood nor steer the terminal."""
    try:
        yield
    except (ValueError, OSError) as error:
        if len(error.args) == 1 and isinstance(text := error.args[0], str):
            if len(text) > MOST_MESSAGE_LENGTH:
                text = f"{text[: MOST_MESSAGE_LENGTH // 2]}...{text[-MOST_MESSAGE_LENGTH // 2 :]}"
            error.args = ("".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text),)
        raise


def check_file(path: Path) -> None:
    if not path.is_file():
        raise FileNotFoundError(f"{path} is {'not a regular file' if path.exists() else 'missing'}")
    with path.open("rb") as file:
        if file.read(len(_LFS_POINTER)) == _LFS_POINTER:
            raise ValueError(f"{path} is a Git LFS pointer: fetch the file itself with `git lfs pull`")


def read_json(path: Path, most_bytes: int = MOST_CONFIG_BYTES) -> dict[str, Any]:
    check_file(path)
    if (size := path.stat().st_size) > most_bytes:
        raise ValueError(f"{path} is too large: it has {size} bytes, and the limit is {most_bytes >> 20} MiB")
    return parse_json(path.read_bytes(), str(path))


def parse_json(data: bytes, source: str) -> dict[str, Any]:
    too_deep = f"{source} is nested more than {MOST_DEPTH} levels deep"
    try:
        document = json.loads(data)  # given bytes, it finds the encoding and drops a byte-order mark
    except RecursionError:
        raise ValueError(too_deep) from None
    except ValueError as error:
        raise ValueError(f"{source} is not valid JSON ({error})") from error
    if not isinstance(document, dict):
        raise ValueError(f"{source} must hold a JSON object, got {type(document).__name__}")
    level: list[Any] = [document]
    for _ in range(MOST_DEPTH):
        children = (child for node in level for child in (node.values() if isinstance(node, dict) else node))
        level = [child for child in children if isinstance(child, dict | list)]
    if level:
        raise ValueError(too_deep)
    return document
