"""Qwen3: Llama with an RMS norm on each query and key head, and in Qwen3-MoE with experts."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import (
    Architecture,
    ExpertsSpec,
    LayerSpec,
    NormSpec,
)
from orbitquant.runtime.families.config import activation, parse, windows


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    shared, bias = llama.attention_spec(config), config.attention_bias

    def layer(index: int, window: int) -> LayerSpec:
        attention = llama.with_head_norms(config, index, replace(shared, window=window))
        return llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, feed_forward=_experts(config, index))

    return llama.architecture(config, (layer(*pair) for pair in enumerate(_windows(config))))


def _windows(config: Any) -> list[int]:
    if config.model_type == "qwen3":
        return windows(config, config.layer_types)
    return [config.sliding_window or 0 if config.model_type == "qwen3_moe" else 0] * config.num_hidden_layers


def _experts(config: Any, index: int) -> ExpertsSpec | None:
    if config.model_type != "qwen3_moe" or not config.num_experts:
        return None
    if index in config.mlp_only_layers or (index + 1) % config.decoder_sparse_step:
        return None
    return replace(
        experts(config, index, llama.norm(config, index, "post_attention_layernorm")),
        among_chosen=config.norm_topk_prob,
    )


def experts(config: Any, index: int, norm: NormSpec) -> ExpertsSpec:
    name, sizes = f"model.layers.{index}.mlp", (config.num_experts, config.num_experts_per_tok)
    return llama.experts(
        f"{name}.experts", f"{name}.gate.weight", norm, config.moe_intermediate_size, activation(config), *sizes
    )
