"""SmolLM3: Llama, with some layers that do not rotate their queries and keys."""

from dataclasses import replace
from typing import Any

import torch

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, LayerSpec, RopeSpec
from orbitquant.runtime.families.config import parse, windows


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    rotated = llama.attention_spec(config)
    unrotated = replace(rotated, rope=RopeSpec(torch.empty(0)))
    biases = {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias}

    def layer(index: int, window: int) -> LayerSpec:
        attention = rotated if config.no_rope_layers[index] else unrotated  # Despite its name, 1 means RoPE.
        return llama.layer(config, index, replace(attention, window=window), **biases)

    return llama.architecture(config, (layer(*pair) for pair in enumerate(windows(config, config.layer_types))))
