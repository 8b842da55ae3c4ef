"""The folder that `quantize` writes to. Nothing of the user's in it is ever deleted."""

import os
import re
import warnings
from itertools import count
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import MANIFEST, is_clutter, read_json, sha256
from orbitquant.runtime.store.companions import find_companions
from orbitquant.runtime.store.folder import PACKED_VAE
from orbitquant.runtime.store.repository import check_utf8

_SHARD = re.compile(r"(weights|tower|ngrams)-\d{5}\.safetensors")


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
    listed = _listed_files(target)
    for path in sorted(target.iterdir()):
        if _SHARD.fullmatch(path.name):
            path.unlink()

    new_names = [path.relative_to(stage).as_posix() for path in stage.rglob("*") if path.is_file()]
    for name in sorted({*find_companions(target), PACKED_VAE, *new_names} - {MANIFEST}):
        path = target / name
        if not os.path.lexists(path):
            continue
        known_digests = [listed.get(name)]
        if name in new_names:
            known_digests.append(sha256(stage / name))
        if path.is_file() and sha256(path) in known_digests:
            path.unlink()
        else:
            _set_aside(path)
    return sorted(new_names, key=lambda name: name != MANIFEST)


def _listed_files(folder: Path) -> dict[str, str]:
    """The digests that an earlier model's manifest lists, if it can be read."""
    try:
        listed = read_json(folder / MANIFEST).get("files")
    except InputError:
        return {}
    return listed if isinstance(listed, dict) else {}


def _set_aside(path: Path) -> None:
    names = (path.with_name(f"{path.name}.kept-{number}") for number in count(1))
    kept = path.rename(next(name for name in names if not os.path.lexists(name)))
    warnings.warn(f"{path} may hold changes of yours, so it is kept as {kept.name}.", stacklevel=1)


def _holds_a_model(folder: Path) -> bool:
    return (folder / MANIFEST).is_file() or (folder / "weights-00001.safetensors").is_file()
