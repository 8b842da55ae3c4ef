"""The cache of models that were quantized when they were first loaded."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.runtime.store.catalog import copies_folder
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.opening import open_repositories
from orbitquant.runtime.store.repository import check_utf8, find_repository

# Raise it whenever a recipe and a calibration come to give better weights, so that older copies are made again.
QUANTIZER_VERSION = 2


def find_copy(digests: dict[str, str], recipe: str, calibration: str) -> Path | None:
    """The cached copy of this content, under whichever name it was first loaded."""
    return min(copies_folder().glob(f"[!.]*-{_suffix(digests, recipe, calibration)}"), default=None)


def quantized_copy(source: ModelFolder, recipe: str, calibration: str, write: Callable[[Path], object]) -> ModelFolder:
    """Opens the cached copy of a model, after having `write` make it if there is none.

    The key is the source's content, so an edited or updated model is never served by a stale copy.
    """
    if (target := find_copy(source.digests, recipe, calibration)) is None:
        label = re.sub(r"[^\w.-]", "_", source.name.rpartition("/")[2], flags=re.ASCII).lstrip(".")[:64] or "model"
        check_utf8(target := copies_folder() / f"{label}-{_suffix(source.digests, recipe, calibration)}")
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {target.parent}: {error.strerror}. Set ORBITQUANT_CACHE.") from None
        write(target)
    return open_copy(target)


def open_copy(path: Path) -> ModelFolder:
    try:
        return open_repositories(str(path), find_repository(path))
    except InputError as error:
        raise InputError(f"{error} This is a cached copy: delete {path} to have it made again.") from None


def _suffix(digests: dict[str, str], recipe: str, calibration: str) -> str:
    content = json.dumps([digests, recipe, calibration, QUANTIZER_VERSION])
    return f"{recipe}-{calibration}-{hashlib.sha256(content.encode()).hexdigest()[:16]}"
