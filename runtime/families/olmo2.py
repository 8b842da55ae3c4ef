"""OLMo2: norms after the sublayers instead of before, and across the whole of the queries and keys."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, LayerSpec, MlpSpec
from orbitquant.runtime.families.config import parse


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, required={"clip_qkv": False})
    shared = llama.attention_spec(config)

    def layer(index: int) -> LayerSpec:
        attention = replace(
            shared,
            query_norm=llama.norm(config, index, "self_attn.q_norm", shared.heads * shared.head_size),
            key_norm=llama.norm(config, index, "self_attn.k_norm", shared.kv_heads * shared.head_size),
        )
        plain = llama.layer(config, index, attention, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
        assert plain.mlp
        down = replace(plain.mlp.down, post_norm=llama.norm(config, index, "post_feedforward_layernorm"))
        return replace(
            plain,
            qkv=replace(plain.qkv, norm=None),
            out=replace(plain.out, post_norm=llama.norm(config, index, "post_attention_layernorm")),
            mlp=MlpSpec(replace(plain.mlp.up, norm=None), down),
        )

    return llama.architecture(config, map(layer, range(config.num_hidden_layers)))
