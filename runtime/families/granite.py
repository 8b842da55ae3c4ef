"""Granite: Llama with four multipliers. GraniteMoE has experts, and its hybrid a shared MLP and Mamba-2 layers."""

import math
from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, convolution_taps, is_recurrent, no_rope, parse, refuse, rope
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    ProjectionSpec,
    RecurrenceSpec,
)

_OLDER_NAMES = {
    "block_sparse_moe.input_linear.weight": "block_sparse_moe.experts.gate_up_proj",
    "block_sparse_moe.output_linear.weight": "block_sparse_moe.experts.down_proj",
    "block_sparse_moe.router.layer.weight": "block_sparse_moe.router.weight",
}


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    head_size = llama.head_size(config)
    rotates = config.model_type != "granitemoehybrid" or config.position_embedding_type == "rope"
    attention = AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=head_size,
        rope=rope(config, head_size) if rotates else no_rope(),
        scale=config.attention_multiplier,
    )
    model = llama.architecture(config, [_layer(config, index, attention) for index in range(config.num_hidden_layers)])
    head = replace(model.head, scale=1 / config.logits_scaling)
    return replace(model, head=head, embedding_scale=config.embedding_multiplier, suffixes=_OLDER_NAMES)


def _layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    layer = llama.layer(config, index, attention, qkv_bias=config.attention_bias, out_bias=config.attention_bias)
    if config.model_type == "granitemoe":
        layer = replace(layer, mlp=None, experts=_experts(config, index))
    elif config.model_type == "granitemoehybrid":
        layer = replace(layer, mlp=_shared_mlp(config, index))
        if config.num_local_experts:
            layer = replace(layer, experts=_experts(config, index))
        if is_recurrent(config.layer_types[index]):
            layer = _with_mamba(config, index, layer)
    return _with_residual_scale(layer, config.residual_multiplier)


def _with_residual_scale(layer: LayerSpec, scale: float) -> LayerSpec:
    """Multiplies all that the layer adds to the residual stream."""
    layer = replace(layer, out=replace(layer.out, scale=scale))
    if layer.mlp:
        layer = replace(layer, mlp=replace(layer.mlp, down=replace(layer.mlp.down, scale=scale)))
    if layer.experts:
        layer = replace(layer, experts=replace(layer.experts, scale=scale))
    return layer


def _experts(config: Any, index: int) -> ExpertsSpec:
    prefix = f"model.layers.{index}.block_sparse_moe"
    return llama.experts(
        name=f"{prefix}.experts",
        router=f"{prefix}.router.weight",
        norm=llama.norm(config, index, "post_attention_layernorm"),
        inner=config.intermediate_size,
        activation=activation(config),
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
    )


def _shared_mlp(config: Any, index: int) -> MlpSpec:
    name = f"model.layers.{index}.shared_mlp"
    norm = llama.norm(config, index, "post_attention_layernorm")
    mlp = llama.mlp(name, norm, config.shared_intermediate_size, activation(config))
    return MlpSpec(llama.fused(mlp.up, f"{name}.input_linear"), llama.fused(mlp.down, f"{name}.output_linear"))


def _with_mamba(config: Any, index: int, layer: LayerSpec) -> LayerSpec:
    """Puts Mamba-2 in the place of the layer's attention."""
    if config.time_step_limit and tuple(config.time_step_limit) != (0, math.inf):
        refuse("time_step_limit", config.time_step_limit)
    name = f"model.layers.{index}.mamba"
    inner = config.mamba_n_heads * config.mamba_d_head
    mixer = RecurrenceSpec(
        name,
        delta_rule=False,
        heads=config.mamba_n_heads,
        key_heads=config.mamba_n_groups,
        key_size=config.mamba_d_state,
        value_size=config.mamba_d_head,
        taps=convolution_taps(config, "mamba_d_conv"),
        norm=llama.norm(config, index, "mamba.norm", inner),
        convolution_bias=config.mamba_conv_bias,
    )
    # The gates, the convolution's inputs, and a time step for each head.
    projected = inner + mixer.channels + mixer.heads
    inward = Linear(f"{name}.in_proj", projected, config.hidden_size, config.mamba_proj_bias)
    outward = Linear(f"{name}.out_proj", config.hidden_size, inner, config.mamba_proj_bias)
    return replace(layer, mixer=mixer, qkv=ProjectionSpec((inward,), layer.qkv.norm), out=ProjectionSpec((outward,)))
