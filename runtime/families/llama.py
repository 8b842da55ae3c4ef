"""Llama, and the parts of it that most other families keep."""

from collections.abc import Iterable
from typing import Any

from orbitquant.checkpoint import Linear
from orbitquant.runtime.families.architecture import Architecture, AttentionSpec, LayerSpec, NormSpec, ProjectionSpec
from orbitquant.runtime.families.config import activation, parse, rope, rope_switch

# A model that was saved without its head lacks the prefix `model.`.
WITHOUT_HEAD = {name: f"model.{name}" for name in ("embed_tokens.", "layers.", "norm.")}


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    attention = attention_spec(config)
    biases = {"qkv_bias": config.attention_bias, "out_bias": config.attention_bias, "mlp_bias": config.mlp_bias}
    return architecture(config, (layer(config, i, attention, **biases) for i in range(config.num_hidden_layers)))


def attention_spec(config: Any, *, partial_rotary: bool = False) -> AttentionSpec:
    heads = config.num_attention_heads
    size = getattr(config, "head_dim", None) or config.hidden_size // heads
    return AttentionSpec(
        heads, config.num_key_value_heads, size, rope(config, size, partial=partial_rotary), size**-0.5
    )


def norm(config: Any, index: int, name: str, width: int | None = None) -> NormSpec:
    return NormSpec(f"model.layers.{index}.{name}", width or config.hidden_size, config.rms_norm_eps)


def layer(
    config: Any,
    index: int,
    attention: AttentionSpec,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    mlp_bias: bool = False,
    activation_key: str = "hidden_act",
) -> LayerSpec:
    prefix, width, inner = f"model.layers.{index}", config.hidden_size, config.intermediate_size
    queries, keys = attention.heads * attention.head_size, attention.kv_heads * attention.head_size
    sizes = {"q": queries, "k": keys} | ({} if attention.keys_as_values else {"v": keys})
    return LayerSpec(
        attention,
        qkv=ProjectionSpec(
            tuple(Linear(f"{prefix}.self_attn.{name}_proj", size, width, qkv_bias) for name, size in sizes.items()),
            norm(config, index, "input_layernorm"),
        ),
        out=ProjectionSpec((Linear(f"{prefix}.self_attn.o_proj", width, queries, out_bias),)),
        up=ProjectionSpec(
            tuple(Linear(f"{prefix}.mlp.{name}_proj", inner, width, mlp_bias) for name in ("gate", "up")),
            norm(config, index, "post_attention_layernorm"),
            activation(config, activation_key),
            gated=True,
        ),
        down=ProjectionSpec((Linear(f"{prefix}.mlp.down_proj", width, inner, mlp_bias),)),
    )


def architecture(config: Any, layers: Iterable[LayerSpec]) -> Architecture:
    embedding = Linear("model.embed_tokens", config.vocab_size, config.hidden_size)
    head = embedding if config.tie_word_embeddings else Linear("lm_head", config.vocab_size, config.hidden_size)
    return Architecture(
        embedding,
        tuple(layers),
        ProjectionSpec((head,), NormSpec("model.norm", config.hidden_size, config.rms_norm_eps)),
        config.max_position_embeddings,
        rope_switch=rope_switch(config),
        prefixes=WITHOUT_HEAD,
    )
