"""Qwen3: Llama with an RMS norm on each query and key head, and in Qwen3-MoE with experts."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, parse, windows, with_image_axes
from orbitquant.runtime.families.layer_specs import ExpertsSpec


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    common = llama.attention_spec(config)
    if config.model_type.startswith("qwen3_vl"):
        common = replace(common, rope=with_image_axes(common.rope, config, usual_sections=(24, 20, 20)))
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(_windows(config)):
        attention = llama.with_head_norms(config, index, replace(common, window=window))
        feed_forward = _own_experts(config, index) if _has_experts(config, index) else None
        layers.append(llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, feed_forward=feed_forward))
    return llama.architecture(config, layers)


def experts(config: Any, index: int) -> ExpertsSpec:
    """A layer's experts, under the names that Qwen gives them."""
    prefix = f"model.layers.{index}.mlp"
    return llama.experts(
        name=f"{prefix}.experts",
        router=f"{prefix}.gate.weight",
        norm=llama.norm(config, index, "post_attention_layernorm"),
        inner=config.moe_intermediate_size,
        activation=activation(config),
        count=config.num_experts,
        chosen=config.num_experts_per_tok,
    )


def _own_experts(config: Any, index: int) -> ExpertsSpec:
    if config.model_type == "qwen3_vl_moe_text":  # Its published weights have the layout of Transformers 4.
        return replace(experts(config, index), may_be_transposed=True)
    return replace(experts(config, index), among_chosen=config.norm_topk_prob)


def _has_experts(config: Any, index: int) -> bool:
    if config.model_type not in ("qwen3_moe", "qwen3_vl_moe_text"):
        return False
    if not config.num_experts or index in config.mlp_only_layers:
        return False
    return bool((index + 1) % config.decoder_sparse_step == 0)


def _windows(config: Any) -> list[int]:
    if config.model_type == "qwen3":
        return windows(config)
    window = 0
    if config.model_type == "qwen3_moe":
        window = config.sliding_window or 0
    return [window for _ in range(config.num_hidden_layers)]
