"""Names the disk cache's folders and files, and lists them. Whatever has another name is never changed or deleted.

prompt-cache/
    usage                       The bytes that all entries take. Writers lock it.
    LABEL-IDENTITY/             A model, with all that decides its bits.
        NUMBER-DIGEST/          A page number, and all that precedes that page.
            KIND-COUNT-DIGEST   An entry: a pool's page or a snapshot, so many tokens into the page.
"""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from orbitquant.files import cache_folder

PROMPTS_FOLDER = "prompt-cache"
USAGE_FILE = "usage"
SNAPSHOT = "snapshot"  # The one kind of entry that is no pool's page.
DIGEST_DIGITS = 32

_DIGEST = rf"[0-9a-f]{{{DIGEST_DIGITS}}}"
_MODEL_FOLDER = re.compile(rf"(?P<label>[\w.-]+)-{_DIGEST}")
_PAGE_FOLDER = re.compile(rf"(?P<number>\d+)-{_DIGEST}")
_ENTRY = re.compile(rf"(?P<kind>pool\d+|{SNAPSHOT})-(?P<count>\d+)-{_DIGEST}")
_BLOCK_BYTES = 4096


class ListedEntry(NamedTuple):
    """An entry, with what its name says."""

    file: os.DirEntry[str]
    kind: str
    tokens: int  # Within its page.


class Rank(NamedTuple):
    """How long an entry is kept: the lowest goes first. So a prompt loses its end before its opening."""

    used_ns: int
    earliness: int  # Its negated page number.
    is_page: bool  # A snapshot is of no use without its pages.

    @classmethod
    def of(cls, used_ns: int, page_number: int, kind: str) -> "Rank":
        return cls(used_ns, -page_number, kind != SNAPSHOT)


class StoredFile(NamedTuple):
    """An entry as eviction sees it."""

    rank: Rank
    path: str
    disk_bytes: int


def prompts_folder() -> Path:
    """The disk cache's folder. It may not exist yet."""
    return cache_folder().absolute() / PROMPTS_FOLDER


def pool_kind(index: int) -> str:
    return f"pool{index}"


def numbered(number: int, digest: bytes) -> str:
    """The name of a page's folder, or the part of an entry's name that follows its kind."""
    return f"{number}-{digest.hex()[:DIGEST_DIGITS]}"


def disk_bytes(file_bytes: int) -> int:
    """What a file counts for against the limit: its whole blocks, and one more for its folder."""
    blocks = -(-file_bytes // _BLOCK_BYTES)
    return (blocks + 1) * _BLOCK_BYTES


def model_folders(root: Path) -> dict[Path, str]:
    """Each model's folder, with its label."""
    return {Path(folder.path): name["label"] for folder, name in _matching(root, _MODEL_FOLDER)}


def entries_in(page_folder: Path | str) -> list[ListedEntry]:
    """The entries in a page's folder. A folder that is absent or unreadable has none."""
    return [ListedEntry(file, name["kind"], int(name["count"])) for file, name in _matching(page_folder, _ENTRY)]


def stored_files(model_folder: Path) -> Iterator[StoredFile]:
    """All entries of a model."""
    for folder, name in _matching(model_folder, _PAGE_FOLDER):
        for entry in entries_in(folder.path):
            with contextlib.suppress(FileNotFoundError):  # Another process has just deleted it.
                status = entry.file.stat()
                rank = Rank.of(status.st_mtime_ns, int(name["number"]), entry.kind)
                yield StoredFile(rank, entry.file.path, disk_bytes(status.st_size))


def delete_entry(path: Path | str) -> None:
    """Deletes an entry, and the folders that this leaves empty."""
    path = Path(path)
    path.unlink(missing_ok=True)
    with contextlib.suppress(OSError):
        path.parent.rmdir()
        path.parent.parent.rmdir()


def _matching(folder: Path | str, pattern: re.Pattern[str]) -> list[tuple[os.DirEntry[str], re.Match[str]]]:
    """What a folder holds under our own names. A link is somebody else's."""
    found = []
    with contextlib.suppress(OSError), os.scandir(folder) as children:
        for child in children:
            name = pattern.fullmatch(child.name)
            if name and not child.is_symlink():
                found.append((child, name))
    return found
