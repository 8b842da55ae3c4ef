"""Hashes the sources of an extension. setup.py runs this file too, so it imports nothing from the package."""

import hashlib
from pathlib import Path

# What each extension is built from, relative to the checkout.
_SHARED = ("csrc/*.h", "csrc/ops/*")
SOURCES = {"_cpu": (*_SHARED, "csrc/cpu/*"), "_cuda": (*_SHARED, "kernel-source/**/*")}


def source_files(root: Path, extension: str) -> list[Path]:
    """The C++ and CUDA files that the extension `_cpu` or `_cuda` is built from, sorted."""
    found = (path for pattern in SOURCES[extension] for path in root.glob(pattern))
    return sorted(path for path in found if path.suffix in (".h", ".cpp", ".cu", ".cuh"))


def source_hashes(root: Path, extension: str) -> str:
    """Returns `folder:hash` for each source folder, joined by `+` because nvcc splits a -D value at its commas."""
    folders: dict[str, bytes] = {}
    for path in source_files(root, extension):
        folder = path.parent.relative_to(root).as_posix()
        folders[folder] = folders.get(folder, b"") + path.name.encode() + b"\0" + path.read_bytes()
    return "+".join(f"{folder}:{hashlib.sha256(text).hexdigest()[:12]}" for folder, text in folders.items())
