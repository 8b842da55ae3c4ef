"""Reading users' files, hashing large ones, and writing a file or a folder whole or not at all."""

import contextlib
import fcntl
import glob
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError

MAX_TEXT_BYTES = 16 << 20
PARTIAL_FILE = ".partial"


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a BOM, and converts its line ends to LF. `-` is standard input."""
    name, source = ("standard input", 0) if str(path) == "-" else (path, path)
    try:
        with open(source, "rb", closefd=source is path) as file:
            content = file.read(MAX_TEXT_BYTES + 1)
        if len(content) > MAX_TEXT_BYTES:
            raise InputError(f"{name} is larger than {MAX_TEXT_BYTES >> 20} MiB. Use a shorter file.")
        text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    except UnicodeDecodeError:
        raise InputError(f"{name} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"cannot read {name}: {error.strerror}. Check the path.") from None
    if "\0" in text:
        raise InputError(f"{name} holds NUL bytes, so it is not UTF-8 text. Save it as UTF-8.")
    return text


def read_passage(path: Path) -> str:
    """Reads a prompt, lyrics or other prose."""
    if not (text := without_blank_ends(read_text(path))):
        raise InputError(f"{path} holds no text. Name another file.")
    return text


def without_blank_ends(text: str) -> str:
    """Drops the blank lines at either end, on which editors differ."""
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    return "\n".join(lines[filled[0] : filled[-1] + 1]) if filled else ""


def parse_json_object(text: str, origin: object) -> dict[str, Any]:
    try:
        content = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{origin} is not valid JSON ({error}). Correct or replace it.") from None
    if not isinstance(content, dict):
        raise InputError(f"{origin} must hold a JSON object, in braces.")
    return content


def read_json(path: Path) -> dict[str, Any]:
    return parse_json_object(read_text(path), path)


def write_json(path: Path, content: object) -> None:
    path.write_text(json.dumps(content, indent=2, ensure_ascii=False) + "\n", encoding="utf-8")


def cache_folder() -> Path:
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orbitquant"
    return Path(os.environ.get("ORBITQUANT_CACHE") or default).expanduser()


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def remembered_sha256(path: Path) -> str:
    """A file's SHA-256, cached on disk until the file changes, since hashing weights takes longer than loading them."""
    status = path.stat()
    state = f"{status.st_ino} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns} "
    note = cache_folder() / "digests" / hashlib.sha256(os.fsencode(path.resolve())).hexdigest()
    with contextlib.suppress(OSError):
        if (known := note.read_text()).startswith(state) and len(known) == len(state) + 64:
            return known.removeprefix(state)
    digest = sha256(path)
    with contextlib.suppress(OSError):  # A read-only cache only costs time.
        note.parent.mkdir(parents=True, exist_ok=True)
        note.write_text(state + digest)
    return digest


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        os.fsync(descriptor)


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[None]:
    """Locks a folder until the block or the process ends. Raises BlockingIOError if another writer holds the lock."""
    with _opened(path) as descriptor:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield


def write_atomically(path: Path, content: bytes) -> None:
    """Writes a file whole or not at all. The caller must hold the folder's lock.

    If the process is killed, the next write in that folder replaces the temporary file that it left.
    """
    partial = path.with_name(PARTIAL_FILE)
    partial.write_bytes(content)
    _sync(partial)
    partial.replace(path)


@contextlib.contextmanager
def staged_folder(target: Path, *, replace: bool = False) -> Iterator[Path]:
    """Yields a hidden folder beside `target`, and renames it to `target` if the block succeeds.

    Each writer locks its own folder, so an unlocked one was left by a killed writer and is removed. No writer waits
    for another.
    """
    prefix = f".{target.name}.partial-"
    for leftover in target.parent.glob(f"{glob.escape(prefix)}*"):
        with contextlib.suppress(OSError), locked_folder(leftover):
            shutil.rmtree(leftover)

    stage, replaced = (target.with_name(prefix + secrets.token_hex(4)) for _ in range(2))
    stage.mkdir()
    try:
        with locked_folder(stage):
            yield stage
            for path in [*stage.rglob("*"), stage]:
                _sync(path)
            if replace and target.exists():
                target.rename(replaced)
            stage.rename(target)
            _sync(target.parent)
    finally:
        if replaced.exists() and not target.exists():
            replaced.rename(target)
        for folder in (stage, replaced):
            shutil.rmtree(folder, ignore_errors=True)
