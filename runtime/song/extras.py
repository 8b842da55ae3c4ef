"""The libraries that only songs need."""

import importlib
from typing import Any

from orbitquant.errors import InputError, one_line


def song_library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except (ImportError, OSError) as error:  # soundfile raises the second if libsndfile is missing.
        raise InputError(f"songs need {name} ({one_line(error)}). Install orbitquant-runtime[song].") from None
