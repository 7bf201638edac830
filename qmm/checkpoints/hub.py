"""Fetching a checkpoint by its name on the Hugging Face Hub."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path

from qmm.checkpoints import refusals
from qmm.checkpoints.shards import INDEX_FILE, SINGLE_FILE, read_index

SMALL_FILES = ("*.json", "*.txt", "*.model", "*.jinja")  # configs and the tokenizer


def is_hub_name(text: str) -> bool:
    return re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", text, re.ASCII) is not None and not text.endswith(".safetensors")


def download(name: str, small_files: Sequence[str], revision: str | None = None) -> Path:
    """The model's folder in the Hub cache. Repositories often hold further copies of the weights, which are left."""
    import huggingface_hub
    from huggingface_hub.errors import HTTPError  # type: ignore[attr-defined]  # of whichever client the Hub uses

    def fetch(wanted: list[str], unwanted: list[str]) -> Path:
        try:
            return Path(
                huggingface_hub.snapshot_download(
                    name, revision=revision, allow_patterns=wanted, ignore_patterns=unwanted
                )
            )
        except (OSError, ValueError, HTTPError) as error:
            cause = " ".join(str(error).split())
            raise OSError(f"{name} is not a local path, and could not be fetched from the Hub ({cause})") from error

    folder = fetch([*small_files, SINGLE_FILE], ["*/*"])
    if (folder / SINGLE_FILE).exists():
        return folder
    if (folder / INDEX_FILE).exists():
        return fetch([glob.escape(file) for file in sorted(set(read_index(folder / INDEX_FILE).values()))], [])
    folder = fetch(["*.safetensors"], ["*/*"])
    if "gguf" in name.lower() and not any(folder.glob("*.safetensors")):
        raise refusals.refusal(name, "gguf")
    return folder
