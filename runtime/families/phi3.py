"""Phi-3 and Phi-4-mini: Llama with fused tensors, partial rotary and LongRoPE."""

from dataclasses import replace
from typing import Any

from orbitquant.checkpoint import Linear
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, LayerSpec, ProjectionSpec
from orbitquant.runtime.families.config import parse


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    attention = replace(llama.attention_spec(config, partial_rotary=True), window=config.sliding_window or 0)

    def layer(index: int) -> LayerSpec:
        plain, prefix = llama.layer(config, index, attention), f"model.layers.{index}"
        qkv, up = _fused(plain.qkv, f"{prefix}.self_attn.qkv_proj"), _fused(plain.up, f"{prefix}.mlp.gate_up_proj")
        return replace(plain, qkv=qkv, up=up)

    return llama.architecture(config, map(layer, range(config.num_hidden_layers)))


def _fused(projection: ProjectionSpec, name: str) -> ProjectionSpec:
    outputs = sum(linear.outputs for linear in projection.linears)
    return replace(projection, linears=(Linear(name, outputs, projection.inputs),))
