"""Finds the text model in a folder that also holds towers, and tells the vision tower's tensors from its own."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import check_task, refuse

# The model types that each may have as its text model. The first is the usual one.
MULTIMODAL = {
    "gemma3": ("gemma3_text",),
    "gemma4": ("gemma4_text",),
    "gemma4_unified": ("gemma4_unified_text",),
    "idefics3": ("llama",),
    "ministral3": ("ministral3",),  # Some tools give the whole this name of its text model.
    "mistral3": ("mistral", "ministral3"),
    "qwen3_vl": ("qwen3_vl_text",),
    "qwen3_vl_moe": ("qwen3_vl_moe_text",),
    "qwen3_5": ("qwen3_5_text",),
    "qwen3_5_moe": ("qwen3_5_moe_text",),
    "qwen4": ("qwen4_text",),
    "qwen4_exp": ("qwen4_exp_text",),
    "qwen4_moe": ("qwen4_moe_text",),
    "smolvlm": ("llama",),
}
_NAMING_THEIR_TEXT_MODEL = ("idefics3", "mistral3", "smolvlm")  # In the others, Transformers ignores its model_type.
# Training tools save such a text model's config alone, beside the tensors of the whole.
TEXT_MODEL_TYPES = {model_type for model_types in MULTIMODAL.values() for model_type in model_types}
# Matches the tensors of a vision tower, and of the projector that leads from it into the text model.
VISION_TENSORS = (
    r"(model\.)?(visual|vision_tower|vision_model|vision_embedder|embed_vision|multi_modal_projector|connector)\..*"
)
_AUDIO_TENSORS = r"(model\.)?(audio_tower|embed_audio)\..*"
_PREFIXES = {
    "model.text_model.": "model.",
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
# A tower's modules have other names in some folders than in some versions of Transformers, whose names PEFT saves.
_TOWER_RESPELLINGS = {
    "vision_tower.vision_model.": "vision_tower.",
    "vision_embedder.": "embed_vision.",
    "embed_vision.multimodal_embedder.": "embed_vision.",
}


def text_settings(settings: dict[str, Any]) -> dict[str, Any] | None:
    """The settings of a multimodal config's text model, or None if the config is that of a text model already."""
    text_types = MULTIMODAL.get(settings["model_type"])
    text = settings.get("text_config")
    if text_types is None or (text is None and settings["model_type"] in text_types):
        return None
    if not isinstance(text, dict):
        refuse("text_config", text, "but it must describe the text model")
    check_task(settings)
    model_type = text_types[0]
    if settings["model_type"] in _NAMING_THEIR_TEXT_MODEL:
        model_type = text.get("model_type", model_type)
    if model_type not in text_types:
        refuse("the model_type of text_config", model_type)
    if "tie_word_embeddings" in settings:
        text = text | {"tie_word_embeddings": settings["tie_word_embeddings"]}
    elif model_type == "qwen3_vl_moe_text":  # Its default is the opposite of the whole model's, which counts.
        text = {"tie_word_embeddings": False} | text
    return text | {"model_type": model_type}


def within_multimodal(text: Architecture) -> Architecture:
    """A text model that also takes its tensors under a multimodal folder's names, and passes over the towers'."""
    ignored = f"{text.ignored_tensors}|{VISION_TENSORS}|{_AUDIO_TENSORS}"
    return replace(text, prefixes=text.prefixes | _PREFIXES, ignored_tensors=ignored)


def least_tower_weights(settings: dict[str, Any]) -> int | None:
    """The number of weights in the layers of a multimodal config's vision tower, or None if it describes no tower."""
    vision = settings.get("vision_config")
    if not isinstance(vision, dict):
        return None

    def size(key: str) -> int:
        value = vision.get(key)
        return value if isinstance(value, int) else 0

    width = size("hidden_size")
    layers = size("num_hidden_layers") or size("depth")
    return layers * (4 * width * width + 2 * width * size("intermediate_size"))


def common_spelling(name: str) -> str:
    """The one name of a tower's tensor, whichever version of Transformers has named it."""
    name = name.removeprefix("model.")
    for spelling, common in _TOWER_RESPELLINGS.items():
        if name.startswith(spelling):
            return common + name.removeprefix(spelling)
    return name
