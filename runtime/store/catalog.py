"""Which models the cache folder holds something for, and how to give that space back."""

import os
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import cache_folder
from orbitquant.notes import note_path, notes, read_note, write_note


def copies_folder() -> Path:
    return cache_folder() / "models"


def packed_folder() -> Path:
    return cache_folder() / "packed"


@dataclass(frozen=True)
class Entry:
    """A model as it has been loaded. Entries with the same content share their folders."""

    name: str
    adapter: str | None
    commit: str | None
    recipe: str
    calibration: str | None
    copy: str | None  # The name of its folder among the quantized copies.
    packed: str | None  # The same among the packed weights.
    source: str | None = None  # Its files in Hugging Face's cache, which other programs use too.

    def folders(self) -> list[Path]:
        named = ((copies_folder(), self.copy), (packed_folder(), self.packed))
        return [parent / name for parent, name in named if name and (parent / name).is_dir()]

    def record(self) -> None:
        """Lists it. If a local folder has changed, the weights that were packed from its former content are deleted."""
        key = [self.name, self.adapter, self.commit, self.recipe, self.calibration, self.copy]
        former = read_note(path := note_path("entries", key)) or {}
        write_note(path, asdict(self) | {"source": self.source or former.get("source")})
        if former.get("packed") not in (None, self.packed):
            _delete_unused([Entry(**former)])


def entries() -> list[Entry]:
    """All that is cached, by name. That includes copies that an earlier release made without listing them."""
    listed = [Entry(**content) for _, content in notes("entries")]
    known = {entry.copy for entry in listed}
    for path in copies_folder().glob("[!.]*-*-*-*"):
        if path.name not in known:
            label, recipe, calibration, _ = path.name.rsplit("-", 3)
            source = (read_note(path / "orbitquant-runtime.json") or {}).get("source", {})
            listed.append(
                Entry(source.get("name", label), None, source.get("revision"), recipe, calibration, path.name, None)
            )
    present = [entry for entry in listed if entry.folders() or (entry.source and os.path.isdir(entry.source))]
    return sorted(present, key=lambda entry: entry.name)


def remove(name: str) -> tuple[list[Entry], int]:
    """Forgets a model or an adapter, and deletes what no other entry shares. Returns its entries and the bytes freed."""
    names = {name, os.path.realpath(os.path.expanduser(name))}
    if not (removed := [entry for entry in entries() if names & {entry.name, entry.adapter}]):
        raise InputError(f"the cache holds nothing for {name}. `orbitquant list` shows the names.")
    for kind in ("entries", "pins"):
        for path, content in notes(kind):
            if names & {content["name"], content.get("adapter")}:
                path.unlink(missing_ok=True)
    return removed, _delete_unused(removed)


def size_bytes(*folders: Path) -> int:
    return sum(path.stat().st_size for folder in folders for path in folder.rglob("*") if path.is_file())


def _delete_unused(former: list[Entry]) -> int:
    used = {folder for _, content in notes("entries") for folder in Entry(**content).folders()}
    unused = {folder for entry in former for folder in entry.folders()} - used
    freed = size_bytes(*unused)
    for folder in unused:
        # It is hidden first, so that an interrupted deletion leaves no half of a model.
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.partial-{os.getpid()}")))
    return freed
