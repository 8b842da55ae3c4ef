"""OLMo2: norms after the sublayers instead of before, and across the whole of the queries and keys."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import parse
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec, MlpSpec


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, unsupported=["clip_qkv"])
    attention = llama.attention_spec(config)
    return llama.architecture(config, [_layer(config, index, attention) for index in range(config.num_hidden_layers)])


def _layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    attention = replace(
        attention,
        query_norm=llama.norm(config, index, "self_attn.q_norm", attention.heads * attention.head_size),
        key_norm=llama.norm(config, index, "self_attn.k_norm", attention.kv_heads * attention.head_size),
    )
    layer = llama.layer(config, index, attention, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    assert layer.mlp
    return replace(
        layer,
        qkv=replace(layer.qkv, norm=None),
        out=replace(layer.out, post_norm=llama.norm(config, index, "post_attention_layernorm")),
        mlp=MlpSpec(
            up=replace(layer.mlp.up, norm=None),
            down=replace(layer.mlp.down, post_norm=llama.norm(config, index, "post_feedforward_layernorm")),
        ),
    )
