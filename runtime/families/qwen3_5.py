"""Qwen3.5: mostly gated DeltaNet, with gated attention in between. Its larger sizes have experts and a shared one."""

from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families import llama, qwen3
from orbitquant.runtime.families.architecture import (
    MTP_PREFIX,
    Architecture,
    DraftHeadSpec,
    renamed,
    with_norms_adding_one,
)
from orbitquant.runtime.families.config import activation, convolution_taps, is_recurrent, parse, with_image_axes
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec, NormSpec, ProjectionSpec, RecurrenceSpec


def describe(settings: dict[str, Any]) -> Architecture:
    # We keep the state in float32, whatever type is asked for.
    settings = {key: value for key, value in settings.items() if key != "mamba_ssm_dtype"}
    config = parse(settings, unsupported=["mlp_only_layers"])
    attention = gated_attention(config)
    layers = []
    for index, layer_type in enumerate(config.layer_types):
        layer = attention_layer(config, index, attention)
        if is_recurrent(layer_type):
            layer = with_delta_net(config, index, layer)
        layers.append(layer)
    model = replace(llama.architecture(config, layers), draft_head=_mtp_head(config, attention))
    return with_usable_mtp_layer(with_norms_adding_one(model), config)


def with_usable_mtp_layer(model: Architecture, config: Any) -> Architecture:
    """Leaves all MTP layers but the first unread, and that too if the config rules it out. No published model has more."""
    model = replace(model, ignored_tensors=r"mtp\.layers\.[1-9].*")
    if getattr(config, "mtp_num_hidden_layers", 1) == 0 or getattr(config, "mtp_use_dedicated_embeddings", False):
        return model.without_draft_head()
    return model


def gated_attention(config: Any) -> AttentionSpec:
    attention = llama.attention_spec(config, partial_rotary=True)
    rope = with_image_axes(attention.rope, config, usual_sections=(11, 11, 10))
    return replace(attention, rope=rope, gated=True)


def _mtp_head(config: Any, attention: AttentionSpec) -> DraftHeadSpec:
    """The layer for predicting several tokens. No hidden state precedes position 0, so that has no key."""
    width = config.hidden_size
    layer = attention_layer(config, 0, replace(attention, first_key=1))
    return DraftHeadSpec(
        fusion=ProjectionSpec((Linear("mtp.fc", width, 2 * width),)),
        layers=(renamed(layer, "model.", MTP_PREFIX),),
        norm=NormSpec("mtp.norm", width, config.rms_norm_eps),
        embedding_norm=NormSpec("mtp.pre_fc_norm_embedding", width, config.rms_norm_eps),
        hidden_norm=NormSpec("mtp.pre_fc_norm_hidden", width, config.rms_norm_eps),
    )


def attention_layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    """A layer with this attention, and with an MLP or with experts and a shared one."""
    name = f"model.layers.{index}.mlp"
    mlp_norm = llama.norm(config, index, "post_attention_layernorm")
    if hasattr(type(config), "num_experts"):
        mlp = llama.mlp(f"{name}.shared_expert", mlp_norm, config.shared_expert_intermediate_size, activation(config))
        experts = replace(qwen3.experts(config, index), shared_gate=f"{name}.shared_expert_gate.weight")
    else:
        mlp = llama.mlp(name, mlp_norm, config.intermediate_size, activation(config))
        experts = None
    attention = llama.with_head_norms(config, index, attention)
    bias = config.attention_bias
    layer = llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, feed_forward=mlp)
    return replace(layer, experts=experts)


def with_delta_net(config: Any, index: int, layer: LayerSpec) -> LayerSpec:
    """Puts gated DeltaNet in the place of the layer's attention."""
    name = f"model.layers.{index}.linear_attn"
    mixer = RecurrenceSpec(
        name,
        delta_rule=True,
        heads=config.linear_num_value_heads,
        key_heads=config.linear_num_key_heads,
        key_size=config.linear_key_head_dim,
        value_size=config.linear_value_head_dim,
        taps=convolution_taps(config, "linear_conv_kernel_dim"),
        norm=llama.norm(config, index, "linear_attn.norm", config.linear_value_head_dim),
    )
    value_width = mixer.heads * mixer.value_size
    sizes = {"qkv": mixer.channels, "z": value_width, "b": mixer.heads, "a": mixer.heads}
    inward = tuple(Linear(f"{name}.in_proj_{part}", size, config.hidden_size) for part, size in sizes.items())
    outward = Linear(f"{name}.out_proj", config.hidden_size, value_width)
    return replace(layer, mixer=mixer, qkv=ProjectionSpec(inward, layer.qkv.norm), out=ProjectionSpec((outward,)))
