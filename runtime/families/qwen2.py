"""Qwen2: Llama with biases on the queries, keys and values."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import parse, windows


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, required={"use_mrope": False})
    shared = llama.attention_spec(config)
    attentions = (replace(shared, window=window) for window in windows(config, config.layer_types))
    return llama.architecture(config, (llama.layer(config, *pair, qkv_bias=True) for pair in enumerate(attentions)))
