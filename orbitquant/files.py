"""Reading users' files, hashing large ones, and writing a file or a folder whole or not at all."""

import contextlib
import errno
import fcntl
import glob
import hashlib
import io
import json
import os
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from orbitquant.errors import InputError

MAX_TEXT_BYTES = 16 << 20
PARTIAL_FILE = ".partial"
MANIFEST = "orbitquant-runtime.json"  # The file that makes a folder a quantized model of ours.


def read_text(path: Path) -> str:
    """Reads a UTF-8 file, with or without a BOM, and converts its line ends to LF. `-` is standard input."""
    is_stdin = str(path) == "-"
    name = "standard input" if is_stdin else path
    try:
        with open(0 if is_stdin else path, "rb", closefd=not is_stdin) as file:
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
    text = without_blank_ends(read_text(path))
    if not text:
        raise InputError(f"{path} holds no text. Name another file.")
    return text


def without_blank_ends(text: str) -> str:
    """Drops the blank lines at either end, on which editors differ."""
    lines = text.split("\n")
    filled = [index for index, line in enumerate(lines) if line.strip()]
    if not filled:
        return ""
    return "\n".join(lines[filled[0] : filled[-1] + 1])


def parse_json_object(text: str, origin: object) -> dict[str, Any]:
    """Parses text that must hold a JSON object. An error names `origin` as its place."""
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
    """The folder for quantized copies and notes. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "orbitquant"
    return Path(os.environ.get("ORBITQUANT_CACHE") or default).expanduser()


def make_private_folder(path: Path) -> None:
    """Makes a folder within the cache. It, and those above it that are new, are closed to other users."""
    if cache_folder() in path.parents:
        make_private_folder(path.parent)
    if not path.is_dir():
        path.mkdir(mode=0o700, parents=True, exist_ok=True)


class FileStamp(NamedTuple):
    """A file's version. Any write or replacement changes it, even if the old bytes and dates are put back."""

    inode: int
    size: int
    modified_ns: int
    changed_ns: int


def file_stamp(path: Path) -> FileStamp | None:
    """A file's stamp, or None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return FileStamp(status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[int]:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def _sync(path: Path) -> None:
    with _opened(path) as descriptor:
        _if_supported(os.fsync, descriptor)


def _if_supported(call: Callable[..., None], *arguments: int) -> bool:
    """Makes a system call. Returns False if the file system lacks it, as some network and container ones do."""
    try:
        call(*arguments)
    except OSError as error:
        if error.errno not in (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL, errno.EBADF):
            raise
        return False
    return True


@contextlib.contextmanager
def locked_folder(path: Path) -> Iterator[bool]:
    """Locks a folder until the block or the process ends. Yields False if the file system has no locks.

    Raises BlockingIOError if another writer holds the lock.
    """
    with _opened(path) as descriptor:
        yield _if_supported(fcntl.flock, descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)


def write_atomically(path: Path, content: bytes, *, locked: bool = True) -> None:
    """Writes a file whole or not at all. `locked` says that the caller holds the folder's lock.

    Then, if the process is killed, the next write in that folder replaces the temporary file that it left.
    """
    partial = path.with_name(PARTIAL_FILE if locked else f"{PARTIAL_FILE}-{secrets.token_hex(4)}")
    try:
        partial.write_bytes(content)
        _sync(partial)
        partial.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            partial.unlink()
        raise


def is_clutter(path: Path) -> bool:
    """Whether a folder that holds only such entries still counts as empty."""
    return path.name in ("lost+found", ".DS_Store") or (path.name.startswith(".") and PARTIAL_FILE in path.name)


@contextlib.contextmanager
def staged_folder(target: Path, make_room: Callable[[Path], Sequence[str]], *, mode: int = 0o777) -> Iterator[Path]:
    """Yields a hidden folder, whose files become those of `target` if the block succeeds.

    A new target appears by one rename. An existing one, which may be a mount point, stays and keeps its other files:
    `make_room` gets the finished folder, and returns the names to move in. If that fails, the result is kept.

    Each writer locks its own folder, so an unlocked one was left by a killed writer and is removed. No writer waits
    for another.
    """
    _remove_abandoned_stages(target)
    token = secrets.token_hex(4)
    home = target if target.is_dir() else target.parent
    stage = home / f".{target.name}{PARTIAL_FILE}-{token}"
    stage.mkdir(mode)
    keeps_stage = False
    try:
        with locked_folder(stage):
            yield stage
            for path in [*stage.rglob("*"), stage]:
                _sync(path)
            try:
                _move_in(stage, target, make_room)
            except OSError as error:
                keeps_stage = True
                with contextlib.suppress(OSError):
                    stage = stage.rename(home / f"{target.name}.finished-{token}")
                cause = error.strerror or error
                raise InputError(f"cannot move the result to {target}: {cause}. It is in {stage}.") from None
    finally:
        if not keeps_stage:
            shutil.rmtree(stage, ignore_errors=True)
    _sync(target.parent)


def stages_of(target: Path) -> list[Path]:
    """The hidden folders in which `target` is being written, or was by a writer that has been killed."""
    pattern = f".{glob.escape(target.name)}{PARTIAL_FILE}-*"
    return [*target.glob(pattern), *target.parent.glob(pattern)]


def _remove_abandoned_stages(target: Path) -> None:
    for stage in stages_of(target):
        with contextlib.suppress(OSError), locked_folder(stage) as has_lock:
            if has_lock:
                shutil.rmtree(stage)


def _move_in(stage: Path, target: Path, make_room: Callable[[Path], Sequence[str]]) -> None:
    with contextlib.suppress(OSError):  # Fails if the target holds anything, the stage included.
        stage.rename(target)
        return
    target.mkdir(exist_ok=True)
    for name in make_room(stage):
        (target / name).parent.mkdir(exist_ok=True)
        (stage / name).replace(target / name)
    _sync(target)
