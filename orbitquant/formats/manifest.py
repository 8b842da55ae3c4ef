"""The manifest of a quantized model's folder, and the check of the files that it lists. See docs/format.md."""

import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from orbitquant.errors import InputError
from orbitquant.files import MANIFEST, read_json, sha256, write_json
from orbitquant.formats.checksums import has_sha256
from orbitquant.formats.tensor_files import files_within
from orbitquant.notes import digest_of

FORMAT_VERSION = 3
STORED_RECIPES = ("w4a8", "w4a4", "w8")
# The keys that say what the tensors mean. The others describe the model's origin, and may be edited.
_CHECKSUMMED_KEYS = ("format_version", "makes", "recipe", "stacks")
_CHECKING_THREADS = 4
_TOWER_SHARD = re.compile(r"tower-\d{5}\.safetensors")
_NGRAM_FILE = re.compile(r"ngrams-\d{5}\.safetensors")


class DamagedCheckpoint(InputError):
    """A file is not what the manifest says it is."""


def way_out_of_damage(*, is_cached: bool) -> str:
    """What to do about a damaged file that a load does not check."""
    if is_cached:
        return "Delete that file, and the model's next load makes its cached copy again."
    return "Copy or quantize the model again."


def read_manifest(folder: Path) -> dict[str, Any]:
    """Reads a folder's manifest. An unknown version, missing keys and a wrong checksum are refused."""
    path = folder / MANIFEST
    manifest = read_json(path)
    version = manifest.get("format_version")
    if version not in range(1, FORMAT_VERSION + 1):
        raise InputError(
            f"{folder} has format version {version!r}, and this release reads versions up to {FORMAT_VERSION}. "
            "Upgrade orbitquant-runtime."
        )
    files = manifest.get("files")
    has_weights = isinstance(files, dict) and any(map(is_weight_file, files))
    if not has_weights or manifest.get("recipe") not in STORED_RECIPES or not isinstance(manifest.get("source"), dict):
        raise DamagedCheckpoint(f"{path} lacks its source, recipe or files. Quantize the model again.")
    has_stacks = manifest["format_version"] >= 3 or "stacks" in manifest
    if has_stacks and manifest.get("checksum") != _checksum(manifest):
        raise DamagedCheckpoint(f"{path} does not match its checksum. Copy or quantize the model again.")
    return manifest


def write_manifest(folder: Path, description: dict[str, Any]) -> None:
    """Writes a manifest with these keys, and adds every file that is in the folder by now to its list of files."""
    paths = sorted(path for path in folder.rglob("*") if path.is_file())
    manifest = description | {"format_version": FORMAT_VERSION}
    digests = {path.relative_to(folder).as_posix(): sha256(path) for path in paths}
    manifest["files"] = description.get("files", {}) | digests
    manifest["checksum"] = _checksum(manifest)
    write_json(folder / MANIFEST, manifest)


def check_files(folder: Path, listed: dict[str, str]) -> list[str]:
    """Raises DamagedCheckpoint if a listed file is missing or a weight file has changed. Returns other changed files.

    The vision tower's shards are left unread, since text does not need them. So are n-gram tables, each of whose rows
    is checked when it is read.
    """
    for path in files_within(folder, listed):
        if not path.is_file():
            raise DamagedCheckpoint(f"{path} is missing. Copy or quantize the model again.")
    listed = {name: digest for name, digest in listed.items() if not (is_tower_shard(name) or is_ngram_file(name))}
    paths = files_within(folder, listed)
    try:
        with ThreadPoolExecutor(_CHECKING_THREADS) as pool:
            verdicts = list(pool.map(has_sha256, paths, listed.values()))
    except OSError as error:
        raise InputError(f"cannot read {error.filename or folder}: {error.strerror}. Check its rights.") from None
    changed = [name for name, is_intact in zip(listed, verdicts, strict=True) if not is_intact]
    for name in changed:
        if is_weight_file(name):
            raise DamagedCheckpoint(f"{folder / name} does not match its SHA-256. Copy or quantize the model again.")
    return changed


def is_weight_file(name: str) -> bool:
    return name.endswith(".safetensors")


def is_tower_shard(name: str) -> bool:
    return _TOWER_SHARD.fullmatch(name) is not None


def is_ngram_file(name: str) -> bool:
    return _NGRAM_FILE.fullmatch(name) is not None


def _checksum(manifest: dict[str, Any]) -> str:
    return digest_of({key: manifest.get(key) for key in _CHECKSUMMED_KEYS})
