"""Turns a config.json into an Architecture, with one small module for each model family."""

from collections.abc import Callable
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.matrix import MAX_WIDTH
from orbitquant.runtime.families import gemma4, gpt2, llama, olmo2, phi, phi3, qwen2, qwen3, smollm3, yue2
from orbitquant.runtime.families.architecture import Architecture

FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "gemma4": gemma4.describe_multimodal,
    "gemma4_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "llama": llama.describe,
    "olmo2": olmo2.describe,
    "phi": phi.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "smollm3": smollm3.describe,
    "yue2": yue2.describe,
}


def describe(settings: dict[str, Any]) -> Architecture:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise InputError(f"the model_type {model_type!r} is not supported. Use one of {', '.join(FAMILIES)}.")
    try:
        architecture = FAMILIES[model_type](settings)
        width = max(linear.inputs for linear in architecture.linears())
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:  # Transformers lets such values through.
        raise InputError(f"config.json has a missing or invalid value ({one_line(error)}). Replace it.") from None
    if width > MAX_WIDTH:
        raise InputError(f"config.json describes a matrix of {width} inputs, above {MAX_WIDTH}. Use a smaller model.")
    return architecture
