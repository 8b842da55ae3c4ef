"""Gemma 3: sliding and full layers, each kind with its own RoPE, between sandwich norms that add 1 to their weights."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, with_norms_adding_one
from orbitquant.runtime.families.config import activation, parse, rope, windows
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, unsupported=["use_bidirectional_attention", "attn_logit_softcapping"])
    ropes = {kind: rope(config, config.head_dim, layer_type=kind) for kind in set(config.layer_types)}
    layers = []
    for index, window in enumerate(windows(config)):
        attention = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.num_key_value_heads,
            head_size=config.head_dim,
            rope=ropes[config.layer_types[index]],
            scale=config.query_pre_attn_scalar**-0.5,
            window=window,
            two_way_spans=True,
        )
        layers.append(sandwich_layer(config, index, attention, config.intermediate_size))
    return with_norms_adding_one(architecture(config, layers))


def sandwich_layer(config: Any, index: int, attention: AttentionSpec, inner: int) -> LayerSpec:
    """A layer with a norm before and after each of its two parts. `inner` is the width within its MLP."""
    mlp_norm = llama.norm(config, index, "pre_feedforward_layernorm")
    mlp = llama.mlp(f"model.layers.{index}.mlp", mlp_norm, inner, activation(config, "hidden_activation"))
    mlp = replace(mlp, down=replace(mlp.down, post_norm=llama.norm(config, index, "post_feedforward_layernorm")))
    attention = llama.with_head_norms(config, index, attention)
    bias = config.attention_bias
    layer = llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, feed_forward=mlp)
    return replace(layer, out=replace(layer.out, post_norm=llama.norm(config, index, "post_attention_layernorm")))


def architecture(config: Any, layers: list[LayerSpec]) -> Architecture:
    """Puts Gemma's scaled embedding and softcapped head around these layers."""
    model = llama.architecture(config, layers)
    return replace(model, embedding_scale=config.hidden_size**0.5, softcap=config.final_logit_softcapping or 0.0)
