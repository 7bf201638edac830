"""Copies of the project's source, for tools that compile or spoil another version than the one that they run from."""

import shutil
import subprocess
from pathlib import Path

ROOT = Path(__file__).parents[1]


def git(*arguments: str) -> str:
    return subprocess.run(["git", *arguments], cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def copy(folder: Path, commit: str | None = None) -> Path:
    """Fill `folder` with a commit's files, or with those of the working tree."""
    if commit is not None:
        git("archive", "--output", str(archive := folder.with_suffix(".tar")), commit)
        shutil.unpack_archive(archive, folder)
        return folder
    for name in git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder
