"""Phi-3 and Phi-4-mini: Llama with fused tensors, partial rotary and LongRoPE."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, LayerSpec
from orbitquant.runtime.families.config import parse


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    attention = replace(llama.attention_spec(config, partial_rotary=True), window=config.sliding_window or 0)

    def layer(index: int) -> LayerSpec:
        plain, prefix = llama.layer(config, index, attention), f"model.layers.{index}"
        assert plain.mlp
        mlp = replace(plain.mlp, up=llama.fused(plain.mlp.up, f"{prefix}.mlp.gate_up_proj"))
        return replace(plain, qkv=llama.fused(plain.qkv, f"{prefix}.self_attn.qkv_proj"), mlp=mlp)

    return llama.architecture(config, map(layer, range(config.num_hidden_layers)))
