"""The cache of models that were quantized when they were first loaded."""

import hashlib
import json
import re
from collections.abc import Callable
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import cache_folder, remembered_sha256
from orbitquant.quantized_format import FORMAT_VERSION
from orbitquant.runtime.store.folder import ModelFolder, open_folder


def quantized_copy(source: ModelFolder, recipe: str, calibration: str, write: Callable[[Path], object]) -> ModelFolder:
    """Opens the cached copy of a model, after having `write` make it if there is none.

    The key is the source's content, so an edited or updated model is never served by a stale copy.
    """
    digests = {path.name: remembered_sha256(path) for path in [*source.checkpoint.files.paths, *source.companions()]}
    key = hashlib.sha256(json.dumps([digests, recipe, calibration, FORMAT_VERSION]).encode()).hexdigest()[:16]
    label = re.sub(r"[^\w.-]", "_", source.name.rpartition("/")[2], flags=re.ASCII).lstrip(".")[:64]
    target = cache_folder() / "models" / f"{label}-{recipe}-{calibration}-{key}"
    if not target.exists():
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"cannot make {target.parent}: {error.strerror}. Set ORBITQUANT_CACHE.") from None
        try:
            write(target)
        except InputError:
            if not target.exists():  # Else another process was quicker.
                raise
    try:
        return open_folder(target)
    except InputError as error:
        raise InputError(f"{error} This is a cached copy: delete {target} to have it made again.") from None
