"""Small facts that are kept in the cache folder, because finding them out again would be slow or need the network."""

import contextlib
import hashlib
import json
import os
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

from orbitquant.files import cache_folder, sha256, write_atomically

# The code that decides how a config is read and how weights are laid out.
_DERIVING_CODE = ("*.py", "kernels/*.py", "runtime/families/*.py", "runtime/network/*.py", "runtime/text/vocabulary.py")


def digest_of(key: object) -> str:
    return hashlib.sha256(json.dumps(key, sort_keys=True).encode()).hexdigest()


def note_path(kind: str, key: object) -> Path:
    return cache_folder() / "notes" / kind / f"{digest_of(key)[:32]}.json"


def read_note(path: Path) -> Any:
    """The note's content, or None if it is absent or unreadable."""
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError):
        return None


def write_note(path: Path, content: object) -> None:
    with contextlib.suppress(OSError):  # A read-only cache only costs time.
        if read_note(path) != content:
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, json.dumps(content).encode(), locked=False)


def notes(kind: str) -> Iterator[tuple[Path, Any]]:
    for path in sorted((cache_folder() / "notes" / kind).glob("*.json")):
        if (content := read_note(path)) is not None:
            yield path, content


def remembered(kind: str, key: object, state: object, compute: Callable[[], Any]) -> Any:
    """What `compute` returns, which must be JSON. It is computed again only when `state` has changed."""
    path, stamp = note_path(kind, key), digest_of(state)
    if not isinstance(note := read_note(path), dict) or note.get("state") != stamp:
        write_note(path, note := {"state": stamp, "value": compute()})
    return note["value"]


def remembered_sha256(path: Path) -> str:
    """A file's SHA-256, remembered until the file changes, since hashing weights takes longer than loading them."""
    status = path.stat()
    state = status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return str(remembered("digests", os.fspath(path.resolve()), state, lambda: sha256(path)))


@cache
def code_digest() -> str:
    """Identifies the code that derives things from a model, so that no other code's results are taken for its own."""
    paths = sorted(path for pattern in _DERIVING_CODE for path in Path(__file__).parent.glob(pattern))
    return hashlib.sha256(b"".join(path.read_bytes() for path in paths)).hexdigest()
