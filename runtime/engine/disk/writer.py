"""The one thread of a process that writes to the disk cache, so that no request waits for a disk."""

import atexit
import contextlib
import os
import queue
import threading
import time
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from pathlib import Path

import numpy as np

from orbitquant.errors import one_line
from orbitquant.files import PARTIAL_FILE, make_private_folder
from orbitquant.runtime.engine.disk.entries import Entry
from orbitquant.runtime.engine.disk.layout import SNAPSHOT, Rank, delete_entry, disk_bytes
from orbitquant.runtime.engine.disk.quota import Quota
from orbitquant.runtime.support.locks import fork_safe_lock

_MOST_QUEUED_BYTES = 512 << 20
_LOCK = fork_safe_lock()

ReadContents = Callable[[], np.ndarray | None]  # Gives an entry's bytes, or None if they must not be stored.


@dataclass(eq=False)
class Use:
    """One sequence's use of the disk cache. All its entries get one date, so that they are evicted from the end."""

    root: Path
    limit_bytes: int
    began_ns: int = field(default_factory=time.time_ns)
    is_refused: bool = False  # The disk or the limit has refused one of its entries, so no later ones are tried.
    is_withdrawn: bool = False  # It has ended in NaN.


@dataclass(frozen=True)
class Write:
    """Marks an entry as used, and stores it if it is missing."""

    use: Use
    entry: Entry
    needs: Sequence[Entry]  # It is of no use without these.
    read_contents: ReadContents | None = None  # Without it, a missing entry stays missing.
    content_bytes: int = 0


class Writer:
    """A queue of writes, which are carried out in order."""

    def __init__(self) -> None:
        self._tasks = queue.SimpleQueue[Callable[[], object]]()  # Even a finalizer may put into this kind of queue.
        self._queued_bytes = 0
        self._has_warned = False
        threading.Thread(target=self._work, name="disk cache", daemon=True).start()

    @property
    def has_room(self) -> bool:
        """Whether one more write may be submitted. That bounds the memory that a slow disk can take."""
        return self._queued_bytes < _MOST_QUEUED_BYTES

    def submit(self, write: Write) -> None:
        with _LOCK:
            self._queued_bytes += disk_bytes(write.content_bytes)
        self._tasks.put(partial(self._carry_out, write))

    def finish(self) -> None:
        """Waits for all that has been submitted so far."""
        done = threading.Event()
        self._tasks.put(done.set)
        done.wait()

    def _work(self) -> None:
        while True:
            task = self._tasks.get()
            with contextlib.suppress(Warning):  # The user may have turned warnings into errors.
                task()
            del task  # It would keep an entry's contents alive until the next one.

    def _carry_out(self, write: Write) -> None:
        try:
            if not (write.use.is_refused or write.use.is_withdrawn):
                _store(write)
        except Exception as error:  # noqa: BLE001 (the cache only saves time, and `finish` needs this thread)
            write.use.is_refused = True
            self._warn_once(write.use.root, error)
        finally:
            with _LOCK:
                self._queued_bytes -= disk_bytes(write.content_bytes)

    def _warn_once(self, root: Path, error: Exception) -> None:
        if self._has_warned:
            return
        self._has_warned = True
        warnings.warn(
            f"cannot write to {root} ({one_line(error)}), so some prompts are not kept on disk. "
            "Check the free space and rights, or set ORBITQUANT_CACHE.",
            stacklevel=1,
        )


def shared_writer() -> Writer:
    """The writer that all models of this process share. It starts on first use."""
    with _LOCK:
        return _make_writer()


@cache
def _make_writer() -> Writer:
    return Writer()


def finish_writes() -> None:
    """Waits until the disk has all that this process has submitted."""
    if _make_writer.cache_info().currsize:
        shared_writer().finish()


def _store(write: Write) -> None:
    use = write.use
    entry = write.entry
    if _mark_used(entry.path, use.began_ns) or write.read_contents is None:
        return
    contents = write.read_contents()
    if contents is None:
        return
    header = entry.header(contents)
    rank = Rank.of(use.began_ns, entry.page_number, entry.kind)
    with Quota.locked(use.root, use.limit_bytes) as quota:
        if not all(needed.path.exists() for needed in write.needs):
            return
        if not quota.reserve(disk_bytes(len(header) + len(contents)), rank):
            use.is_refused = True
            return
        _write_file(use, entry.path, header, contents)
        if entry.kind != SNAPSHOT:
            for superseded in entry.shorter_siblings():
                superseded.unlink(missing_ok=True)
    if use.is_withdrawn:  # That has happened during this write.
        delete_entry(entry.path)


def _mark_used(path: Path, used_ns: int) -> bool:
    """Moves a file's date forward, and never back, since another sequence may have used it later. False if absent."""
    try:
        if path.stat().st_mtime_ns < used_ns:
            os.utime(path, ns=(used_ns, used_ns))
    except FileNotFoundError:
        return False
    return True


def _write_file(use: Use, path: Path, header: bytes, contents: np.ndarray) -> None:
    """Writes a private file whole or not at all, under the lock. The next write replaces what a killed one has left.

    It is not synced, since the checksum shows what a power cut has done.
    """
    temporary = use.root / PARTIAL_FILE
    temporary.unlink(missing_ok=True)
    try:
        with open(temporary, "xb", opener=partial(os.open, mode=0o600)) as file:
            file.write(header)
            file.write(contents.data)
        os.utime(temporary, ns=(use.began_ns, use.began_ns))
        make_private_folder(path.parent.parent)
        make_private_folder(path.parent)
        temporary.replace(path)
    finally:
        temporary.unlink(missing_ok=True)


atexit.register(finish_writes)
os.register_at_fork(after_in_child=_make_writer.cache_clear)
