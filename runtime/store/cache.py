"""The cache of models that were quantized when they were first loaded."""

import contextlib
import os
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from orbitquant.errors import InputError, one_line
from orbitquant.files import MANIFEST, locked_folder, make_private_folder, read_json, staged_folder
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.manifest import FORMAT_VERSION
from orbitquant.formats.quantized_format import TiledCheckpoint
from orbitquant.notes import digest_of
from orbitquant.runtime.store.cache_layout import copies_folder, copy_folders, delete_copy, find_copy_folder, label_of
from orbitquant.runtime.store.catalog import replace_copy
from orbitquant.runtime.store.conversion import convert, earlier_key, has_all_companions, is_worth_converting
from orbitquant.runtime.store.folder import ModelFolder, source_digests
from orbitquant.runtime.store.opening import open_repositories
from orbitquant.runtime.store.repository import Repository, check_utf8, find_repository

# Raising it has all older copies made again, which needs their sources and changes a seed's tokens. So a quantizer that
# is merely better leaves it.
QUANTIZER_VERSION = 2


class DamagedCopy(InputError):
    """A cached copy is not what it was when it was written."""

    def __init__(self, path: Path, cause: InputError) -> None:
        first_sentence, _, _ = str(cause).partition(". ")
        super().__init__(f"the cached copy {path.name} is damaged: {first_sentence}.")
        self.path = path


@dataclass(frozen=True)
class CopyKey:
    """What a cached copy is made of. The source counts by its content, so a changed model never gets a stale copy."""

    name: str  # It only labels a new folder.
    base: Repository  # Its digests must be among its facts.
    adapter: Repository | None
    recipe: str
    calibration: str

    @property
    def suffix(self) -> str:
        """How the name of the copy's folder ends."""
        content = [self._digests, self.recipe, self.calibration, QUANTIZER_VERSION, FORMAT_VERSION]
        return f"-{self.recipe}-{self.calibration}-{digest_of(content)[:16]}"

    @property
    def earlier_suffix(self) -> str:
        """How the folder's name ends if a release with format version 2 made the copy."""
        key = earlier_key(self._digests, self.recipe, self.calibration, QUANTIZER_VERSION)
        return f"-{self.recipe}-{self.calibration}-{key}"

    @property
    def new_folder(self) -> Path:
        return copies_folder() / f"{label_of(self.name)}{self.suffix}"

    @property
    def _digests(self) -> dict[str, str]:
        return source_digests(self.base, self.adapter)


def find_copy(key: CopyKey) -> ModelFolder | None:
    """Opens the cached copy, under whichever name it was first loaded. One of an earlier format is converted first.

    Raises DamagedCopy.
    """
    # The earlier copy is looked for first, so that one of the two is found while another process converts it.
    earlier_path = find_copy_folder(key.earlier_suffix)
    can_convert = earlier_path is not None and is_worth_converting(earlier_path, key.calibration)
    path = find_copy_folder(key.suffix)
    if path is not None:
        return _open_copy(path)
    if earlier_path is not None and can_convert:
        return _converted(earlier_path, key)
    return None


def quantized_copy(
    source: ModelFolder, recipe: str, calibration: str, write: Callable[[Path], None], check_room: Callable[[], None]
) -> ModelFolder:
    """Opens a model's cached copy. If there is no intact one, `write` first puts its files into an empty folder.

    `check_room` is called before that, and may refuse.
    """
    is_surely_new = not _has_copy_with_config(source)
    if is_surely_new:  # A refusal then need not wait for the digests, which take minutes for a large source.
        check_room()
    source.read_digests()
    key = CopyKey(source.name, source.base, source.adapter, recipe, calibration)
    try:
        copy = find_copy(key)
        if copy is not None:
            return copy
    except DamagedCopy as damage:
        warnings.warn(f"{damage} It is made again.", stacklevel=1)
        with _reporting_write_errors(damage.path):
            delete_copy(damage.path)
    if not is_surely_new:
        check_room()
    with _new_copy(key.new_folder) as stage:
        write(stage)
    return _open_copy(key.new_folder)


def extended_copy(copy: ModelFolder, keys: dict[str, Any], write: Callable[[CheckpointWriter], None]) -> ModelFolder:
    """Adds the files that `write` gives to a cached copy, and `keys` to its manifest. Its own files stay as they are.

    The manifest is replaced last, so the copy is whole at all times. Raises OSError if the copy cannot be written to,
    or another process is doing so.
    """

    def shards_then_manifest(stage: Path) -> list[str]:
        return sorted(os.listdir(stage), key=lambda name: name == MANIFEST)

    with locked_folder(copy.path):
        checkpoint = _open_copy(copy.path).checkpoint  # Another process may have extended it meanwhile.
        assert isinstance(checkpoint, TiledCheckpoint)
        if not keys.keys() <= checkpoint.manifest.keys():
            with staged_folder(copy.path, shards_then_manifest, mode=0o700) as stage:
                writer = CheckpointWriter(stage, file_mode=0o600, extends=checkpoint)
                write(writer)
                writer.finish(keys)
    return _open_copy(copy.path)


def _has_copy_with_config(source: ModelFolder) -> bool:
    """Whether the cache may hold a copy of the source. A config that cannot be read may be a damaged copy's."""
    for folder in copies_folder().glob("[!.]*"):
        try:
            if read_json(folder / "config.json") == source.settings:
                return True
        except InputError:
            return True
    return False


def _open_copy(path: Path) -> ModelFolder:
    try:
        return open_repositories(str(path), find_repository(path), is_cached=True)
    except InputError as error:
        if path.is_symlink():  # What lies behind a link is the user's, and is never replaced.
            raise InputError(
                f"the link {path} leads to no intact copy: {error} Or delete the link to have the copy made again."
            ) from None
        raise DamagedCopy(path, error) from None


def _converted(earlier_path: Path, key: CopyKey) -> ModelFolder:
    """Converts a copy of an earlier format, and deletes it once the new one has opened."""
    earlier = None
    try:
        earlier = _open_copy(earlier_path)
        with _new_copy(key.new_folder) as stage:
            convert(earlier, key.base, key.adapter, stage)
    except InputError:
        converted_meanwhile = find_copy_folder(key.suffix)  # By another process, which then deleted the earlier copy.
        if converted_meanwhile is not None:
            return _open_copy(converted_meanwhile)
        if earlier and has_all_companions(earlier, key.base, key.adapter):  # A full or read-only disk only costs time.
            return earlier
        raise
    copy = _open_copy(key.new_folder)
    if not earlier_path.is_symlink():
        with contextlib.suppress(OSError):
            replace_copy(earlier_path, key.new_folder)
    return copy


@contextlib.contextmanager
def _new_copy(target: Path) -> Iterator[Path]:
    """Yields a private folder, which becomes `target` if the block succeeds."""
    check_utf8(target)
    with _reporting_write_errors(target):
        make_private_folder(copies_folder())
        for folder in copy_folders():
            if folder.is_leftover:
                delete_copy(folder.path)

        def missing_files(stage: Path) -> list[str]:
            if find_copy_folder(target.name) is not None:  # Another process has made the same copy meanwhile.
                return []
            return os.listdir(stage)

        with staged_folder(target, missing_files, mode=0o700) as stage:
            yield stage


@contextlib.contextmanager
def _reporting_write_errors(target: Path) -> Iterator[None]:
    try:
        yield
    except (OSError, SafetensorError) as error:
        raise InputError(
            f"cannot write {target} ({one_line(error)}). Check the free space and rights, or set ORBITQUANT_CACHE."
        ) from None
