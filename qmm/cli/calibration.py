"""A calibration file as windows of tokens."""

import json
import re
from pathlib import Path
from typing import Any

import torch

from qmm.checkpoints.layers import blaming
from qmm.formats import ceil_div

WINDOW, WINDOWS = 2048, 128
FEWEST_TOKENS = 512
_DOCUMENT_FORMS = 'an object with "text", or with "messages" that each have a "role" and a "content"'


def read_windows(file: Path, model: Path, length: int, most: int) -> torch.Tensor:
    """Up to `most` windows of up to `length` tokens, spread evenly over the file."""
    import transformers

    with blaming(f"{file} must be UTF-8 text"):
        text = file.read_text(encoding="utf-8-sig")
        if "\0" in text:
            raise ValueError("it holds NUL bytes, as UTF-16 and binary files do")
    lines = {number: line for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if not lines:
        raise ValueError(f"{file} must hold calibration text, got an empty file")
    with blaming(f"{model} must hold a tokenizer to calibrate with"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(model, trust_remote_code=False)
        if len(tokenizer) <= len(tokenizer.all_special_ids):
            raise ValueError("it has none")
    if file.suffix.lower() in (".jsonl", ".ndjson", ".json") or re.match(r'\s*\{\s*"', text):
        documents = [_document(f"{file}, line {number}", line, tokenizer) for number, line in lines.items()]
    else:
        documents = [_plain("\n".join(lines.values()))]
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
    """Blank lines and the style of line ends are left out, so that how a file was saved changes nothing."""
    return "".join(f"{line}\n" for line in text.replace("\r\n", "\n").split("\n") if line.strip())


def _document(place: str, line: str, tokenizer: Any) -> str:
    from jinja2 import TemplateError

    with blaming(f"{place} must be JSON, one object to a line"):
        match json.loads(line):
            case {"messages": [_, *_] as messages} if all(map(_is_message, messages)):
                pass
            case {"text": str(text)}:
                return _plain(text)
            case _:
                messages = None
    if messages is None:
        raise ValueError(f"{place} must be {_DOCUMENT_FORMS}")
    if tokenizer.chat_template is None:
        raise ValueError(f'{place} has "messages", but the tokenizer has no chat template; give "text" instead')
    try:
        return str(tokenizer.apply_chat_template(messages, tokenize=False))
    except (TemplateError, TypeError) as error:
        raise ValueError(f"{place} has messages that the model's chat template refuses ({error})") from error


def _is_message(message: object) -> bool:
    return isinstance(message, dict) and "role" in message and ("content" in message or "tool_calls" in message)
