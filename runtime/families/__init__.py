"""From a config.json to an Architecture, by way of one small file per family."""

from collections.abc import Callable
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.architecture import Architecture
from orbitquant.runtime.families import llama, qwen3

FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "llama": llama.describe,
    "qwen3": qwen3.describe,
}


def describe(settings: dict[str, Any]) -> Architecture:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"the model_type {model_type!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    return FAMILIES[model_type](settings)
