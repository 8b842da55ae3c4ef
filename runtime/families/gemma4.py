"""Gemma 4, dense: sliding and full layers, each kind with its own heads and RoPE, between sandwich norms."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture, AttentionSpec, LayerSpec
from orbitquant.runtime.families.config import parse, refuse, rope, windows

_DENSE_ONLY: dict[str, object] = dict.fromkeys(
    ("enable_moe_block", "hidden_size_per_layer_input", "num_kv_shared_layers"), False
)


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, required=_DENSE_ONLY)
    if config.use_bidirectional_attention == "all":
        refuse("use_bidirectional_attention", "all")
    sizes = {kind: config.per_layer_config[index].head_dim for index, kind in enumerate(config.layer_types)}
    ropes = {kind: rope(config.per_layer_config[kind], size, layer_type=kind) for kind, size in sizes.items()}

    def layer(index: int, window: int) -> LayerSpec:
        kind = config.layer_types[index]
        attention = AttentionSpec(
            *(config.num_attention_heads, config.per_layer_config[index].num_key_value_heads, sizes[kind], ropes[kind]),
            scale=1.0,
            window=window,
            query_norm=llama.norm(config, index, "self_attn.q_norm", sizes[kind]),
            key_norm=llama.norm(config, index, "self_attn.k_norm", sizes[kind]),
            norm_values=True,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
        )
        bias = config.attention_bias
        plain = llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, activation_key="hidden_activation")
        return replace(
            plain,
            out=replace(plain.out, post_norm=llama.norm(config, index, "post_attention_layernorm")),
            up=replace(plain.up, norm=llama.norm(config, index, "pre_feedforward_layernorm")),
            down=replace(plain.down, post_norm=llama.norm(config, index, "post_feedforward_layernorm")),
            scalar=f"model.layers.{index}.layer_scalar",
        )

    plain = llama.architecture(config, (layer(*pair) for pair in enumerate(windows(config, config.layer_types))))
    return replace(plain, embedding_scale=config.hidden_size**0.5, softcap=config.final_logit_softcapping or 0.0)


def describe_multimodal(settings: dict[str, Any]) -> Architecture:
    """Describes the text model of a folder that also holds vision and audio towers, which stay unread."""
    if not isinstance(text := settings.get("text_config"), dict):
        refuse("text_config", text, "but it must describe the text model")
    text = text | {"model_type": "gemma4_text", "tie_word_embeddings": settings.get("tie_word_embeddings", True)}
    towers = r"model\.(vision_tower|audio_tower|embed_vision|embed_audio)\..*"
    return replace(describe(text), prefixes={"model.language_model.": "model."}, ignored_tensors=towers)
