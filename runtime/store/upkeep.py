"""Keeps the cache folder private, and clears away what earlier releases kept in it."""

import contextlib
import json
import re
import shutil
import stat
from collections.abc import Collection
from pathlib import Path

from orbitquant.files import cache_folder, is_clutter
from orbitquant.notes import note_path, notes_folder, read_note, write_note
from orbitquant.runtime.engine.disk.layout import PROMPTS_FOLDER
from orbitquant.runtime.store.cache_layout import copies_folder, copy_folders
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.repository import read_earlier_pin

_NOTE_KINDS = ("architectures", "checksums", "digests", "entries", "pins", "tokenizers")
_EARLIER_NOTE = re.compile(r"[0-9a-f]{32}\.json")  # It has no checksum.
_EARLIER_ENTRY_KEYS = ("name", "adapter", "commit", "recipe", "calibration", "copy", "source")
_PACKED_FOLDER = re.compile(r"[0-9a-f]{16}|\.[0-9a-f]{16}\.partial-[0-9a-f]+")
_PACKED_FILES = {"matrices.safetensors", "contents.json"}


def tidy_cache() -> None:
    """Brings the cache folder up to date. It costs a few directory listings when there is nothing to do."""
    for step in (_delete_packed_weights, _make_private, _replace_earlier_notes):
        with contextlib.suppress(OSError):  # The cache may be absent or read-only.
            step()


def _make_private() -> None:
    """Closes our folders to other users. A folder that also holds the user's own files keeps its mode."""
    copies = [folder.path for folder in copy_folders()]
    for path in (*copies, *(notes_folder() / kind for kind in _NOTE_KINDS)):
        _close_to_others(path)
    if _holds_only(copies_folder(), [path.name for path in copies]):
        _close_to_others(copies_folder())
        if _holds_only(cache_folder(), ("models", "notes", "self-test", PROMPTS_FOLDER)):
            _close_to_others(cache_folder())


def _holds_only(folder: Path, names: Collection[str]) -> bool:
    return all(path.name in names or is_clutter(path) for path in folder.glob("*"))


def _close_to_others(folder: Path) -> None:
    with contextlib.suppress(OSError):  # It may be absent, or another user's.
        mode = folder.stat().st_mode
        if mode & 0o077 and not mode & stat.S_ISVTX:  # The sticky bit marks a folder that is meant for everyone.
            folder.chmod(mode & 0o700)


def _delete_packed_weights() -> None:
    """Deletes the second copy of each model's weights that was kept for the CPU."""
    packed = cache_folder() / "packed"
    ours = [
        path
        for path in packed.iterdir()
        if _PACKED_FOLDER.fullmatch(path.name) and path.is_dir() and not path.is_symlink()
        if _holds_only(path, _PACKED_FILES) or path.name.startswith(".")
    ]
    for path in ours:
        shutil.rmtree(path)
    packed.rmdir()  # It fails if the user has files there.


def _replace_earlier_notes() -> None:
    """Deletes the notes that have no checksum. Pins and entries cannot be found out again, so they are carried over."""
    for kind in _NOTE_KINDS:
        for path in (notes_folder() / kind).glob("*.json"):
            if not _EARLIER_NOTE.fullmatch(path.name):
                continue
            successor = _carry_over(kind, path)
            if successor is None or successor.exists():  # A full disk can delete a file, but cannot write one.
                path.unlink(missing_ok=True)


def _carry_over(kind: str, path: Path) -> Path | None:
    """Tries to write a pin or an entry anew, and returns its new path. Returns None for any other or a damaged note."""
    with contextlib.suppress(ValueError, KeyError, TypeError):
        if kind == "entries":
            content = json.loads(path.read_bytes())
            entry = Entry(**{key: content[key] for key in _EARLIER_ENTRY_KEYS})
            entry.write()
            return entry.note_path
        if kind == "pins":
            pin = read_earlier_pin(path)
            successor = note_path("pins", [pin["name"], pin["revision"]])
            if read_note(successor) is None:
                write_note(successor, pin)
            return successor
    return None
