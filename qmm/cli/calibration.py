"""A calibration file as windows of tokens."""

import json
import re
import unicodedata
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from qmm.checkpoints.layers import blaming
from qmm.formats import ceil_div

WINDOW, WINDOWS = 2048, 128
FEWEST_TOKENS = 512
_SAID = ("content", "tool_calls")  # Some templates would print a null content as "None".
_DOCUMENT_FORMS = 'an object with "text", or with "messages" that each have a "role" and a "content"'


def read_windows(file: Path, model: Path, length: int, most: int) -> torch.Tensor:
    """Up to `most` windows of up to `length` tokens, spread evenly over the file."""
    import transformers

    with blaming(f"{file} must be UTF-8 text"):
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds NUL bytes, as UTF-16 and binary files do")
    if not text.strip():
        raise ValueError(f"{file} must hold calibration text, got an empty file")
    with blaming(f"{model} must hold a tokenizer to calibrate with"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has none")
    if file.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'[\s\[]*\{\s*"', text):
        documents = [_document(place, record, tokenizer) for place, record in _records(file, text)]
    else:
        documents = [_plain(text)]
    documents = [unicodedata.normalize("NFC", document) for document in documents]
    # Many short strings are tokenized in parallel, and in less memory than one long one.
    pieces = [document[start : start + 2**16] for document in documents for start in range(0, len(document), 2**16)]
    encoded = tokenizer(pieces, add_special_tokens=False, verbose=False).input_ids if pieces else []
    tokens = torch.tensor([token for ids in encoded for token in ids], dtype=torch.long)
    if len(tokens) < (fewest := min(FEWEST_TOKENS, length * most)):
        raise ValueError(
            f"{file} is too short to calibrate on: it must hold {fewest} tokens or more, got {len(tokens)}"
        )
    count = min(most, ceil_div(len(tokens), length))
    length = min(length, len(tokens) // count)  # All of a short file is used.
    windows = tokens[: len(tokens) // length * length].view(-1, length)
    windows = windows[torch.arange(count) * len(windows) // count]
    if tokenizer.bos_token_id is not None and tokenizer("a").input_ids[0] == tokenizer.bos_token_id:
        windows[:, 0] = tokenizer.bos_token_id  # Such a model has never seen a text that starts otherwise.
    return windows


def _plain(text: str) -> str:
    """Blank lines and the white space at a line's end are left out, so that how a file was saved changes nothing."""
    return "".join(f"{line.rstrip()}\n" for line in text.split("\n") if line.strip())


def _records(file: Path, text: str) -> Iterator[tuple[str, object]]:
    """The values of one JSON array, or of JSON Lines, each with its place."""
    if text.lstrip().startswith("["):
        with blaming(f"{file} must be one JSON array, or have one object to a line"):
            yield from ((f"{file}, entry {number}", record) for number, record in enumerate(json.loads(text), 1))
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line.strip():
            with blaming(f"{file}, line {number} must be JSON, one object to a line"):
                yield f"{file}, line {number}", json.loads(line)


def _document(place: str, record: object, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    match record:
        case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
            pass
        case {"text": str(text)}:
            return _plain(text)
        case _:
            raise ValueError(f"{place} must be {_DOCUMENT_FORMS}")
    if tokenizer.chat_template is None:
        raise ValueError(f'{place} has "messages", but the tokenizer has no chat template; give "text" instead')
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise ValueError(f"{place} has messages that the model's chat template refuses ({error})") from error


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and any(message.get(key) is not None for key in _SAID)
