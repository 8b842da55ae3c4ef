"""Mistral: Llama with one window for all layers. Ministral 3 also lets its queries grow with their position."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import (
    Architecture,
)
from orbitquant.runtime.families.config import parse


def describe(settings: dict[str, Any]) -> Architecture:
    # Transformers would take a config with layer types for another family's.
    config = parse(settings, required={"layer_types": False})
    attention = replace(llama.attention_spec(config), window=config.sliding_window or 0)
    if config.model_type == "ministral3" and (growth := config.rope_parameters.get("llama_4_scaling_beta")):
        attention = replace(
            attention, query_growth=(growth, config.rope_parameters["original_max_position_embeddings"])
        )
    return llama.architecture(config, (llama.layer(config, i, attention) for i in range(config.num_hidden_layers)))
