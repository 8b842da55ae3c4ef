"""The folder that `quantize` writes to. Nothing of the user's in it is ever deleted."""

import os
import re
import warnings
from itertools import count
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import is_clutter, sha256
from orbitquant.notes import read_note
from orbitquant.quantized_format import MANIFEST
from orbitquant.runtime.store.folder import COMPANION_FILES, PACKED_VAE
from orbitquant.runtime.store.repository import check_utf8

_SHARD = re.compile(r"weights-\d{5}\.safetensors")


def check_output(target: Path, *, overwrite: bool) -> None:
    """Raises InputError unless `target` is new, an empty folder or, with `overwrite`, an earlier output."""
    check_utf8(target)
    if not target.parent.is_dir():
        raise InputError(f"the folder {target.parent} does not exist. Create it, or choose another --output.")
    if not target.exists() or (target.is_dir() and all(map(is_clutter, target.iterdir()))):
        return
    if not _holds_a_model(target):
        raise InputError(f"{target} exists and is not a quantized model, so it is kept. Choose another --output.")
    if not overwrite:
        raise InputError(f"{target} already holds a quantized model. Add --overwrite, or choose another --output.")


def make_room(target: Path, stage: Path, *, overwrite: bool) -> list[str]:
    """Clears an earlier model's files away, and returns the new files' names in the order in which to move them in.

    The manifest goes first, so that a folder caught halfway is refused when loaded, and can be overwritten.
    """
    if _holds_a_model(target) and not overwrite:
        raise FileExistsError("another quantized model has appeared there")
    manifest = read_note(target / MANIFEST)
    listed = manifest["files"] if isinstance(manifest, dict) and isinstance(manifest.get("files"), dict) else {}
    for path in sorted(target.iterdir()):
        if _SHARD.fullmatch(path.name):
            path.unlink()
        elif path.name in (*COMPANION_FILES, PACKED_VAE):
            known = [listed.get(path.name), (stage / path.name).is_file() and sha256(stage / path.name)]
            if path.is_file() and sha256(path) in known:
                path.unlink()
            else:
                names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
                kept = path.rename(next(name for name in names if not os.path.lexists(name)))
                warnings.warn(f"{path} may hold changes of yours, so it is kept as {kept.name}.", stacklevel=1)
    return sorted(os.listdir(stage), key=lambda name: name != MANIFEST)


def _holds_a_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / "weights-00001.safetensors").is_file()
