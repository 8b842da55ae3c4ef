"""Phi-2: attention and the MLP side by side behind one LayerNorm, with biases everywhere."""

from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.rms_quant import Norm
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, parse, rope_switch
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec, MlpSpec, NormSpec, ProjectionSpec


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, unsupported=["qk_layernorm", "tie_word_embeddings"])
    attention = llama.attention_spec(config, partial_rotary=True)
    embedding = Linear("model.embed_tokens", config.vocab_size, config.hidden_size)
    head = replace(embedding, name="lm_head", bias=True)
    return Architecture(
        embedding=embedding,
        layers=tuple(_layer(config, index, attention) for index in range(config.num_hidden_layers)),
        head=ProjectionSpec((head,), _norm(config, "model.final_layernorm")),
        context=config.max_position_embeddings,
        rope_switch=rope_switch(config),
    )


def _layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    def linear(name: str, outputs: int, inputs: int) -> Linear:
        return Linear(f"model.layers.{index}.{name}", outputs, inputs, bias=True)

    width = config.hidden_size
    inner = config.intermediate_size
    query_width = attention.heads * attention.head_size
    key_width = attention.kv_heads * attention.head_size
    qkv = (
        linear("self_attn.q_proj", query_width, width),
        linear("self_attn.k_proj", key_width, width),
        linear("self_attn.v_proj", key_width, width),
    )
    shared_norm = _norm(config, f"model.layers.{index}.input_layernorm")
    return LayerSpec(
        attention,
        qkv=ProjectionSpec(qkv, shared_norm),
        out=ProjectionSpec((linear("self_attn.dense", width, query_width),)),
        mlp=MlpSpec(
            up=ProjectionSpec((linear("mlp.fc1", inner, width),), shared_norm, activation(config)),
            down=ProjectionSpec((linear("mlp.fc2", width, inner),)),
        ),
        parallel=True,
    )


def _norm(config: Any, name: str) -> NormSpec:
    return NormSpec(name, config.hidden_size, config.layer_norm_eps, Norm.LAYER)
