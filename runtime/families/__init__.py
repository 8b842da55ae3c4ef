"""Turns a config.json into an Architecture, with one small module for each model family."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.matrix import MAX_WIDTH
from orbitquant.runtime.families import (
    gemma3,
    gemma4,
    gemma4_assistant,
    gpt2,
    gpt_oss,
    granite,
    lfm3,
    llama,
    mistral,
    olmo2,
    phi,
    phi3,
    qwen2,
    qwen3,
    qwen3_5,
    qwen4,
    smollm3,
    yue2,
)
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.multimodal import (
    MULTIMODAL,
    TEXT_MODEL_TYPES,
    least_tower_weights,
    text_settings,
    within_multimodal,
)

FAMILIES: dict[str, Callable[[dict[str, Any]], Architecture]] = {
    "gemma3_text": gemma3.describe,
    "gemma4_assistant": gemma4_assistant.describe,
    "gemma4_text": gemma4.describe,
    "gemma4_unified_assistant": gemma4_assistant.describe,
    "gemma4_unified_text": gemma4.describe,
    "gpt2": gpt2.describe,
    "gpt_oss": gpt_oss.describe,
    "granite": granite.describe,
    "granitemoe": granite.describe,
    "granitemoehybrid": granite.describe,
    "lfm3": lfm3.describe,
    "llama": llama.describe,
    "ministral3": mistral.describe,
    "mistral": mistral.describe,
    "olmo2": olmo2.describe,
    "phi": phi.describe,
    "phi3": phi3.describe,
    "qwen2": qwen2.describe,
    "qwen3": qwen3.describe,
    "qwen3_moe": qwen3.describe,
    "qwen3_vl_text": qwen3.describe,
    "qwen3_vl_moe_text": qwen3.describe,
    "qwen3_5_text": qwen3_5.describe,
    "qwen3_5_moe_text": qwen3_5.describe,
    "qwen4_text": qwen4.describe,
    "qwen4_exp_text": qwen4.describe,
    "qwen4_moe_text": qwen4.describe,
    "smollm3": smollm3.describe,
    "yue2": yue2.describe,
}


def describe(settings: dict[str, Any]) -> Architecture:
    """Describes the model whose config.json has these settings, or refuses it with the reason."""
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES | MULTIMODAL:
        known = ", ".join(sorted(name for name in FAMILIES | MULTIMODAL if not name.endswith("_text")))
        raise InputError(
            f"the model_type {model_type!r} is not supported. "
            f"Use one of {known}, or an embedding model that sentence-transformers has saved."
        )
    try:
        text = text_settings(settings) or settings
        architecture = FAMILIES[text["model_type"]](text)
        if text["model_type"] in TEXT_MODEL_TYPES:
            architecture = within_multimodal(architecture)
        if text is not settings:
            architecture = replace(architecture, tower_weights=least_tower_weights(settings))
        width = max(linear.inputs for linear in architecture.linears())
    except (ArithmeticError, AttributeError, LookupError, TypeError) as error:  # Transformers lets such values through.
        raise InputError(f"config.json has a missing or invalid value ({one_line(error)}). Replace it.") from None
    if width > MAX_WIDTH:
        raise InputError(f"config.json describes a matrix of {width} inputs, above {MAX_WIDTH}. Use a smaller model.")
    return architecture
