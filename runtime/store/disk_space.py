"""Whether the disks can take what is about to be written. Two folders may share a disk, or have one each."""

import os
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from orbitquant.runtime.support.progress import readable_size


class Shortage(NamedTuple):
    """The parts of a refusal for lack of room."""

    cause: str
    remedy: str  # How to get more room, in words that can follow "or".


@dataclass(frozen=True)
class Write:
    """Files that will be written into a folder, which may not exist yet."""

    what: str
    folder: Path
    size_bytes: int
    elsewhere: str  # How the user can have them written to another folder.
    freed_bytes: int = 0  # Of what an interrupted run has left there, and which is deleted first.


class Disk(NamedTuple):
    """A file system."""

    device: int
    free_bytes: int


def disk_of(folder: Path) -> Disk | None:
    """The file system that a folder is on or would be made on, or None if that does not tell its free space."""
    existing = next(path for path in (folder, *folder.absolute().parents) if os.path.exists(path))
    try:
        usage = shutil.disk_usage(existing)
    except OSError:
        return None
    return Disk(existing.stat().st_dev, usage.free) if usage.total else None


def disk_shortage(name: str, writes: Sequence[Write]) -> Shortage | None:
    """What the first disk lacks that cannot take its share of a model's files."""
    writes_by_device: dict[int, list[Write]] = {}
    free_by_device = {}
    for write in writes:
        disk = disk_of(write.folder) if write.size_bytes else None
        if disk:
            writes_by_device.setdefault(disk.device, []).append(write)
            free_by_device[disk.device] = disk.free_bytes

    for device, sharing in writes_by_device.items():
        free = free_by_device[device] + sum(write.freed_bytes for write in sharing)
        if sum(write.size_bytes for write in sharing) > free:
            needs = " and ".join(
                f"{readable_size(each.size_bytes)} for {each.what} in {each.folder}" for each in sharing
            )
            elsewhere = " or ".join(write.elsewhere for write in sharing)
            cause = f"{name} needs {needs}, but that disk has {readable_size(free)} free"
            return Shortage(cause, f"free some space, or {elsewhere}")
    return None
