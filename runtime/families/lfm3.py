"""LFM3: mostly short gated convolutions, with sliding and full attention in between, and sandwich norms."""

from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.matmul import Activation
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import parse, refuse, rope, whole_number
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ConvolutionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    ProjectionSpec,
    RopeSpec,
)

_ATTENTION_TYPES = ("full_attention", "sliding_attention")
_MOST_TAPS = 64
# Transformers renames this module when it loads the files, and adapters have its name.
_NAMES_IN_TRANSFORMERS = {"self_attn.g_proj.weight": "self_attn.gate_proj.weight"}


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, unsupported=["conv_bias", "attention_bias"])
    kinds = config.layer_types
    ropes = {kind: rope(config, config.head_dim, layer_type=kind) for kind in _ATTENTION_TYPES if kind in kinds}
    layers = []
    for index, kind in enumerate(kinds):
        if kind == "conv":
            layer = _convolution_layer(config, index)
        elif kind in ropes:
            layer = _attention_layer(config, index, ropes[kind])
        else:
            refuse("layer_types", kind)
        qkv = replace(layer.qkv, norm=llama.norm(config, index, "operator_norm"))
        out = replace(layer.out, post_norm=_post_norm(config, index, "post_operator_norm"))
        layers.append(replace(layer, qkv=qkv, out=out))

    model = llama.architecture(config, layers)
    final_norm = NormSpec("model.embedding_norm", config.hidden_size, config.norm_eps)
    return replace(model, head=replace(model.head, norm=final_norm), suffixes=_NAMES_IN_TRANSFORMERS)


def _convolution_layer(config: Any, index: int) -> LayerSpec:
    name = f"model.layers.{index}.conv"
    width = config.hidden_size
    return LayerSpec(
        ConvolutionSpec(f"{name}.conv.weight", width, taps=whole_number(config, "conv_L_cache", 2, _MOST_TAPS)),
        qkv=ProjectionSpec((Linear(f"{name}.in_proj", 3 * width, width),)),
        out=ProjectionSpec((Linear(f"{name}.out_proj", width, width),)),
        mlp=_mlp(config, index),
    )


def _attention_layer(config: Any, index: int, rope: RopeSpec) -> LayerSpec:
    is_sliding = config.layer_types[index] == "sliding_attention"
    attention = AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=config.head_dim,
        rope=rope,
        scale=config.head_dim**-0.5,
        window=config.sliding_window if is_sliding else 0,
    )
    attention = llama.with_head_norms(config, index, attention)
    layer = llama.layer(config, index, attention, feed_forward=_mlp(config, index))
    if not config.use_attention_gate:
        return layer
    gates = Linear(f"model.layers.{index}.self_attn.gate_proj", attention.heads, config.hidden_size)
    qkv = replace(layer.qkv, linears=(gates, *layer.qkv.linears))
    return replace(layer, mixer=replace(attention, gated=True, gates_heads=True), qkv=qkv)


def _mlp(config: Any, index: int) -> MlpSpec:
    name = f"model.layers.{index}.feed_forward"
    width = config.hidden_size
    inner = config.intermediate_size
    gate_and_up = (Linear(f"{name}.w1", inner, width), Linear(f"{name}.w3", inner, width))
    return MlpSpec(
        up=ProjectionSpec(gate_and_up, llama.norm(config, index, "ffn_norm"), Activation.SILU, gated=True),
        down=ProjectionSpec(
            (Linear(f"{name}.w2", width, inner),), post_norm=_post_norm(config, index, "post_ffn_norm")
        ),
    )


def _post_norm(config: Any, index: int, name: str) -> NormSpec | None:
    return llama.norm(config, index, name) if config.use_sandwich_norm else None
