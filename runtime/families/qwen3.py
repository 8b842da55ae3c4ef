"""Qwen3: Llama with an RMS norm on each query and key head."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, LayerSpec
from orbitquant.runtime.families.config import parse, windows


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    shared = llama.attention_spec(config)

    def layer(index: int, window: int) -> LayerSpec:
        query_norm, key_norm = (llama.norm(config, index, f"self_attn.{part}_norm", shared.head_size) for part in "qk")
        attention = replace(shared, window=window, query_norm=query_norm, key_norm=key_norm)
        return llama.layer(config, index, attention, qkv_bias=config.attention_bias, out_bias=config.attention_bias)

    return llama.architecture(config, (layer(*pair) for pair in enumerate(windows(config, config.layer_types))))
