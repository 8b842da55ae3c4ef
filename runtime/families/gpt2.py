"""GPT-2: learned positions, LayerNorm, and weights stored transposed."""

from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.rms_quant import Norm
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, no_rope, parse
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    ProjectionSpec,
    RopeSpec,
)


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings, unsupported=["add_cross_attention"])
    rope = no_rope()
    embedding = Linear("wte", config.vocab_size, config.n_embd)
    head = embedding if config.tie_word_embeddings else replace(embedding, name="lm_head")
    return Architecture(
        embedding=embedding,
        layers=tuple(_layer(config, index, rope) for index in range(config.n_layer)),
        head=ProjectionSpec((head,), _norm(config, "ln_f")),
        context=config.n_positions,
        position_table="wpe.weight",
        prefixes={"transformer.": ""},
        ignored_tensors=r"h\.\d+\.attn\.(masked_)?bias",  # Older checkpoints store their causal masks.
    )


def _layer(config: Any, index: int, rope: RopeSpec) -> LayerSpec:
    def linears(name: str, outputs: int, inputs: int) -> tuple[Linear]:
        return (Linear(f"h.{index}.{name}", outputs, inputs, bias=True, transposed=True),)

    width = config.n_embd
    inner = config.n_inner or 4 * width
    head_size = width // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    gelu = activation(config, "activation_function")
    return LayerSpec(
        AttentionSpec(heads=config.n_head, kv_heads=config.n_head, head_size=head_size, rope=rope, scale=scale),
        qkv=ProjectionSpec(linears("attn.c_attn", 3 * width, width), _norm(config, f"h.{index}.ln_1")),
        out=ProjectionSpec(linears("attn.c_proj", width, config.n_head * head_size)),
        mlp=MlpSpec(
            up=ProjectionSpec(linears("mlp.c_fc", inner, width), _norm(config, f"h.{index}.ln_2"), gelu),
            down=ProjectionSpec(linears("mlp.c_proj", width, inner)),
        ),
    )


def _norm(config: Any, name: str) -> NormSpec:
    return NormSpec(name, config.n_embd, config.layer_norm_epsilon, Norm.LAYER)
