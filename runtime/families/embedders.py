"""Describes the network of an embedding model: a decoder of one of our families, or an encoder such as BERT."""

from dataclasses import replace
from typing import Any

from orbitquant.errors import InputError
from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families import FAMILIES, describe
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import parse, refuse
from orbitquant.runtime.families.layer_specs import ProjectionSpec

ENCODERS = ("bert", "camembert", "distilbert", "modernbert", "mpnet", "roberta", "xlm-roberta")
# These count positions from the one after their padding id, so the first rows of their table are never used.
_COUNTING_FROM_PADDING = ("camembert", "mpnet", "roberta", "xlm-roberta")


def describe_embedder(settings: dict[str, Any]) -> Architecture:
    """Describes the embedding model whose config.json has these settings, or refuses it with the reason."""
    model_type = settings.get("model_type")
    known = sorted([*ENCODERS, *FAMILIES])
    if model_type not in known:
        raise InputError(f"the model_type {model_type!r} is not supported. Use an embedder of {', '.join(known)}.")
    own_classes = settings.get("auto_map")
    if isinstance(own_classes, dict) and "AutoModel" in own_classes:
        refuse("auto_map", own_classes["AutoModel"], "but a folder's own code is never run")
    if _is_encoder(settings):
        return _describe_encoder(settings)
    return _describe_decoder(settings)


def _is_encoder(settings: dict[str, Any]) -> bool:
    is_embedding_gemma = settings["model_type"] == "gemma3_text" and bool(settings.get("use_bidirectional_attention"))
    return is_embedding_gemma or settings["model_type"] in ENCODERS


def _describe_encoder(settings: dict[str, Any]) -> Architecture:
    config = parse(settings | {"architectures": None})
    context = config.max_position_embeddings
    if config.model_type in _COUNTING_FROM_PADDING:
        context -= (config.pad_token_id or 0) + 1
    embedding = Linear("embeddings", config.vocab_size, config.hidden_size)
    return Architecture(embedding, layers=(), head=ProjectionSpec((embedding,)), context=context, is_encoder=True)


def _describe_decoder(settings: dict[str, Any]) -> Architecture:
    """A language model whose head, if it has one, is left unread. The embedding stands in for it."""
    from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

    if settings.get("is_causal") is False:
        refuse("is_causal", False, "but a decoder's attention is always causal here")
    if settings.get("architectures") == [MODEL_MAPPING_NAMES.get(settings["model_type"])]:  # Such as Qwen3Model.
        settings = settings | {"architectures": None}
    architecture = describe(settings)
    if architecture.head.norm is None:
        refuse("model_type", settings["model_type"], "which has no final norm to take embeddings from")
    architecture = architecture.with_head(architecture.embedding)
    return replace(architecture, ignored_tensors=rf"{architecture.ignored_tensors}|lm_head\..*")
