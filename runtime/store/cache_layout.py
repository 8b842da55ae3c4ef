"""Tells the folders that this runtime made in the cache from a user's own, which are never changed or deleted."""

import contextlib
import os
import re
import secrets
import shutil
from dataclasses import dataclass
from pathlib import Path

from orbitquant.files import MANIFEST, PARTIAL_FILE, cache_folder, locked_folder

_COPY = r"(?P<label>[\w.-]+)-(?P<recipe>w4a8|w4a4|w8)-(?P<calibration>none|quick|full)-[0-9a-f]{16}"
_WHOLE = re.compile(_COPY)
_PARTIAL = re.compile(rf"\.{_COPY}\.partial-[0-9a-f]+")  # It was being written or deleted.
_UNMOVED = re.compile(rf"{_COPY}\.finished-[0-9a-f]{{8}}")  # It was finished, but could not be moved into place.


@dataclass(frozen=True)
class CopyFolder:
    """A folder that holds a quantized copy, or what is left of one."""

    path: Path
    label: str
    recipe: str
    calibration: str
    is_leftover: bool


def copies_folder() -> Path:
    return cache_folder() / "models"


def label_of(name: str) -> str:
    """The part of a model's name with which the folders of its copies begin."""
    last_part = name.split("/")[-1]
    return re.sub(r"[^\w.-]", "_", last_part, flags=re.ASCII).lstrip(".")[:64] or "model"


def copy_folders() -> list[CopyFolder]:
    """Our own folders among the cached models, by name. One that a process is still writing is left out."""
    found = []
    for path in sorted(copies_folder().glob("*")):
        if path.is_symlink() or not os.path.isdir(path):
            continue
        whole = _WHOLE.fullmatch(path.name)
        leftover = _PARTIAL.fullmatch(path.name) or _UNMOVED.fullmatch(path.name)
        if whole and _holds_a_copy(path):
            found.append(CopyFolder(path, **whole.groupdict(), is_leftover=False))
        elif leftover and _is_abandoned(path):
            found.append(CopyFolder(path, **leftover.groupdict(), is_leftover=True))
    return found


def find_copy_folder(suffix: str) -> Path | None:
    """The whole copy whose name ends so. It may be a link, if the user has moved the copy to another disk."""
    for path in sorted(copies_folder().glob(f"*{suffix}")):
        if _WHOLE.fullmatch(path.name) and (path.is_symlink() or _holds_a_copy(path)):
            return path
    return None


def is_own_copy(folder: Path) -> bool:
    """Whether a folder is a copy in the cache. One that the user has moved away, and left a link to, is the user's."""
    folder = folder.resolve()
    return folder.parent == copies_folder().resolve() and _WHOLE.fullmatch(folder.name) is not None


def delete_copy(path: Path) -> None:
    """Deletes one of `copy_folders`. A process that runs on its weights keeps them until it ends."""
    with contextlib.suppress(FileNotFoundError):  # Another process was quicker.
        if _WHOLE.fullmatch(path.name):
            # It is hidden first, so that an interrupted deletion leaves no half of a model.
            path = path.rename(path.with_name(f".{path.name}{PARTIAL_FILE}-{secrets.token_hex(4)}"))
        shutil.rmtree(path)


def _holds_a_copy(folder: Path) -> bool:
    return os.path.isfile(folder / MANIFEST) or any(folder.glob("weights-?????.safetensors"))


def _is_abandoned(folder: Path) -> bool:
    try:
        with locked_folder(folder) as has_lock:
            return has_lock
    except OSError:
        return False
