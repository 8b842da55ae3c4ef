"""Gemma 4's assistants: a few narrow layers that draft a model's tokens from its hidden state and its own cache."""

from dataclasses import replace
from typing import Any

import torch

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families import gemma4, llama
from orbitquant.runtime.families.architecture import Architecture, DraftHeadSpec
from orbitquant.runtime.families.config import parse, refuse
from orbitquant.runtime.families.layer_specs import AttentionSpec, ProjectionSpec


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    text = config.text_config
    if text.model_type not in ("gemma4_text", "gemma4_unified_text"):
        refuse("the model_type of text_config", text.model_type)
    text.tie_word_embeddings = config.tie_word_embeddings
    model = llama.architecture(text, layers=())
    assert model.head.norm
    model_width = config.backbone_hidden_size
    draft_head = DraftHeadSpec(
        fusion=ProjectionSpec((Linear("pre_projection", text.hidden_size, 2 * model_width),)),
        layers=tuple(gemma4.layers(text, first_sharing=0)),
        norm=model.head.norm,
        feedback=ProjectionSpec((Linear("post_projection", model_width, text.hidden_size),)),
    )
    # The clusters of `masked_embedding` only spare a large head's work. We score the tokens outside them too.
    unused = r"masked_embedding\..*|model\.layers\.\d+\.self_attn\.[kv]_.*"
    return replace(
        model, head=replace(model.head, norm=None), draft_head=draft_head, is_assistant=True, ignored_tensors=unused
    )


def assistant_misfit(assistant: Architecture, model: Architecture) -> str | None:
    """Why an assistant cannot read a model's hidden states and cache, or None if it can."""
    head = assistant.draft_head
    assert head
    if head.state_size != model.width:
        return f"it takes hidden states of {head.state_size} elements, not {model.width}"
    if assistant.vocabulary != model.vocabulary:
        return f"it has {assistant.vocabulary} ids against {model.vocabulary}"
    for index, layer in enumerate(head.layers):
        reader = layer.mixer
        assert isinstance(reader, AttentionSpec)
        writer = model.last_writer_like(reader)
        if writer is None or not _can_read(reader, model.layers[writer].mixer):
            return f"the model caches no keys with the heads, the window and the RoPE of its layer {index}"
    return None


def _can_read(reader: AttentionSpec, writer: object) -> bool:
    return (
        isinstance(writer, AttentionSpec)
        and writer.norm_values  # Only Gemma 4 has that.
        and (reader.kv_heads, reader.head_size) == (writer.kv_heads, writer.head_size)
        and torch.equal(reader.rope.frequencies, writer.rope.frequencies)
    )
