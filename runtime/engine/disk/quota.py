"""Holds the files of all models and all processes to one limit."""

import contextlib
import fcntl
import os
import time
import zlib
from collections.abc import Iterator
from pathlib import Path

from orbitquant.files import make_private_folder
from orbitquant.runtime.engine.disk.layout import USAGE_FILE, Rank, delete_entry, model_folders, stored_files

_SHARE_AFTER_EVICTION = 0.9  # Of the limit. Eviction lists every file, so it makes room for many entries at once.
_LOCK_TIMEOUT_S = 5.0  # Another process may have been stopped while it held the lock.
_LOCK_POLL_S = 0.002
_COUNT_BYTES = 8


class Quota:
    """The right to add files, for as long as the usage file is locked.

    That file has a count which may be too high but is never too low: it is raised before a write, and only eviction
    lowers it. So it stays safe when a process is killed or a file is deleted. A damaged count is taken anew.
    """

    def __init__(self, root: Path, limit_bytes: int, descriptor: int) -> None:
        self._root = root
        self._limit_bytes = limit_bytes
        self._descriptor = descriptor

    @classmethod
    @contextlib.contextmanager
    def locked(cls, root: Path, limit_bytes: int) -> Iterator["Quota"]:
        """Keeps other processes from adding files during the block. Raises OSError."""
        make_private_folder(root)
        descriptor = os.open(root / USAGE_FILE, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
        try:
            _wait_for_lock(descriptor)
            yield cls(root, limit_bytes, descriptor)
        finally:
            os.close(descriptor)

    def reserve(self, needed_bytes: int, rank: Rank) -> bool:
        """Makes room for a new entry. False if that would take evicting one that should outlast it."""
        if needed_bytes > self._limit_bytes:
            return False
        used_bytes = self._read_count()
        if used_bytes is None or used_bytes + needed_bytes > self._limit_bytes:
            used_bytes = self._evict_for(needed_bytes, rank)
        fits = used_bytes + needed_bytes <= self._limit_bytes
        if fits:
            used_bytes += needed_bytes
        os.pwrite(self._descriptor, _encoded(used_bytes), 0)
        return fits

    def _evict_for(self, needed_bytes: int, rank: Rank) -> int:
        """If the limit is near, deletes entries below this rank, the lowest first. Returns the bytes that are left."""
        files = sorted(file for folder in model_folders(self._root) for file in stored_files(folder))
        used_bytes = sum(file.disk_bytes for file in files)
        for file in files:
            if used_bytes + needed_bytes <= _SHARE_AFTER_EVICTION * self._limit_bytes or file.rank >= rank:
                break
            delete_entry(file.path)
            used_bytes -= file.disk_bytes
        return used_bytes

    def _read_count(self) -> int | None:
        record = os.pread(self._descriptor, len(_encoded(0)), 0)
        count = int.from_bytes(record[:_COUNT_BYTES])
        if record != _encoded(count):
            return None
        return count


def _encoded(count: int) -> bytes:
    """A count with its checksum."""
    digits = count.to_bytes(_COUNT_BYTES)
    return digits + zlib.crc32(digits).to_bytes(4)


def _wait_for_lock(descriptor: int) -> None:
    """Locks a file until it is closed. Unlike flock's, such a lock is not inherited by a forked child."""
    deadline = time.monotonic() + _LOCK_TIMEOUT_S
    while time.monotonic() < deadline:
        with contextlib.suppress(BlockingIOError, PermissionError):  # POSIX allows either for a lock that is taken.
            fcntl.lockf(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            return
        time.sleep(_LOCK_POLL_S)
    raise TimeoutError("another process keeps it locked")
