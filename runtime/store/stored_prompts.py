"""Shows and deletes what the disk cache holds of users' prompts. It needs no torch."""

import shutil
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import PARTIAL_FILE
from orbitquant.runtime.engine.disk.layout import StoredFile, model_folders, prompts_folder, stored_files
from orbitquant.runtime.store.cache_layout import label_of


@dataclass(frozen=True)
class StoredPrompts:
    """What is stored for one model, under all the settings that it has run with."""

    model: str  # The last part of its name.
    files: int
    bytes: int
    last_used_s: float  # Since the epoch.


def stored_prompts() -> list[StoredPrompts]:
    """All that the disk cache holds, by model."""
    files_of: dict[str, list[StoredFile]] = defaultdict(list)
    for folder, label in model_folders(prompts_folder()).items():
        files_of[label] += stored_files(folder)
    found = []
    for label, files in sorted(files_of.items()):
        if files:
            total = sum(file.disk_bytes for file in files)
            last_used_ns = max(file.rank.used_ns for file in files)
            found.append(StoredPrompts(label, len(files), total, last_used_ns / 1e9))
    return found


def remove_prompts(names: Iterable[str] | None = None) -> int:
    """Deletes the prompts of the models with these names, or of all. Returns the bytes freed."""
    root = prompts_folder()
    folders = model_folders(root)
    if names is not None:
        labels = {label_of(spelling) for name in names for spelling in (name, _as_folder(name))}
        folders = {folder: label for folder, label in folders.items() if label in labels}
    freed = sum(file.disk_bytes for folder in folders for file in stored_files(folder))
    try:
        for folder in folders:
            shutil.rmtree(folder)
        (root / PARTIAL_FILE).unlink(missing_ok=True)  # A killed process may have left part of any model's page.
    except OSError as error:
        raise InputError(
            f"cannot delete {error.filename}: {error.strerror}. Check its rights, and stop whatever runs the model."
        ) from None
    return freed


def _as_folder(name: str) -> str:
    return str(Path(name).expanduser().resolve())
