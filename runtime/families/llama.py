"""Llama, and the parts of it that most other families keep."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.experts import MAX_CHOSEN, MAX_EXPERTS
from orbitquant.kernels.matmul import Activation
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, parse, refuse, rope, rope_switch
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ExpertsSpec,
    LayerSpec,
    MlpSpec,
    NormSpec,
    ProjectionSpec,
)

# A model that was saved without its head lacks the prefix `model.`.
WITHOUT_HEAD = {name: f"model.{name}" for name in ("embed_tokens.", "layers.", "norm.")}


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    attention = attention_spec(config)
    bias = config.attention_bias
    layers = [
        layer(config, index, attention, qkv_bias=bias, out_bias=bias) for index in range(config.num_hidden_layers)
    ]
    return architecture(config, layers)


def attention_spec(config: Any, *, partial_rotary: bool = False) -> AttentionSpec:
    """Llama's attention: grouped heads with RoPE, over all earlier positions."""
    size = head_size(config)
    return AttentionSpec(
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_size=size,
        rope=rope(config, size, partial=partial_rotary),
        scale=size**-0.5,
    )


def head_size(config: Any) -> int:
    size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return size


def norm(config: Any, index: int, name: str, width: int | None = None) -> NormSpec:
    """The RMS norm of this name in a layer. By default it is as wide as the model."""
    return NormSpec(f"model.layers.{index}.{name}", width or config.hidden_size, config.rms_norm_eps)


def mlp(name: str, norm: NormSpec, inner: int, activation: Activation, *, bias: bool = False) -> MlpSpec:
    """The gated MLP whose module has this name."""
    gate_and_up = tuple(Linear(f"{name}.{part}_proj", inner, norm.width, bias) for part in ("gate", "up"))
    down = Linear(f"{name}.down_proj", norm.width, inner, bias)
    return MlpSpec(ProjectionSpec(gate_and_up, norm, activation, gated=True), ProjectionSpec((down,)))


def experts(
    name: str, router: str, norm: NormSpec, inner: int, activation: Activation, *, count: int, chosen: int
) -> ExpertsSpec:
    """The `count` gated MLPs in the module `name`, of which the tensor `router` picks `chosen` for each token."""
    if not 1 <= chosen <= min(count, MAX_CHOSEN) or count > MAX_EXPERTS:
        refuse("the experts", f"{chosen} of {count}", f"but at most {MAX_CHOSEN} of {MAX_EXPERTS} can be chosen")
    mlps = tuple(mlp(f"{name}.{expert}", norm, inner, activation) for expert in range(count))
    return ExpertsSpec(mlps, chosen, router, router_norm=norm, fused=(f"{name}.gate_up_proj", f"{name}.down_proj"))


def layer(
    config: Any,
    index: int,
    attention: AttentionSpec,
    *,
    qkv_bias: bool = False,
    out_bias: bool = False,
    feed_forward: MlpSpec | ExpertsSpec | None = None,
) -> LayerSpec:
    """A layer with a norm before its attention and before its feed-forward, which by default is Llama's MLP."""
    prefix = f"model.layers.{index}"
    width = config.hidden_size
    query_width = attention.heads * attention.head_size
    key_width = attention.kv_heads * attention.head_size
    sizes = {"q": 2 * query_width if attention.gated else query_width}
    if attention.stores:
        sizes["k"] = key_width
        if not attention.keys_as_values:
            sizes["v"] = key_width
    if feed_forward is None:
        mlp_norm = norm(config, index, "post_attention_layernorm")
        # Transformers ignores the key in a family whose config class does not declare it.
        bias = hasattr(type(config), "mlp_bias") and config.mlp_bias
        feed_forward = mlp(f"{prefix}.mlp", mlp_norm, config.intermediate_size, activation(config), bias=bias)
    return LayerSpec(
        attention,
        qkv=ProjectionSpec(
            tuple(Linear(f"{prefix}.self_attn.{name}_proj", size, width, qkv_bias) for name, size in sizes.items()),
            norm(config, index, "input_layernorm"),
            alternating=attention.head_size if attention.gated else 0,
        ),
        out=ProjectionSpec((Linear(f"{prefix}.self_attn.o_proj", width, query_width, out_bias),)),
        mlp=feed_forward if isinstance(feed_forward, MlpSpec) else None,
        experts=feed_forward if isinstance(feed_forward, ExpertsSpec) else None,
    )


def with_head_norms(config: Any, index: int, attention: AttentionSpec) -> AttentionSpec:
    """The same attention, with an RMS norm on each query and key head."""
    query_norm = norm(config, index, "self_attn.q_norm", attention.head_size)
    key_norm = norm(config, index, "self_attn.k_norm", attention.head_size)
    return replace(attention, query_norm=query_norm, key_norm=key_norm if attention.stores else None)


def fused(projection: ProjectionSpec, name: str) -> ProjectionSpec:
    """The same projection as one module."""
    outputs = sum(linear.outputs for linear in projection.linears)
    return replace(projection, linears=(Linear(name, outputs, projection.inputs),))


def architecture(config: Any, layers: Sequence[LayerSpec]) -> Architecture:
    """Puts Llama's embedding, final norm and head around these layers."""
    embedding = Linear("model.embed_tokens", config.vocab_size, config.hidden_size)
    head = embedding if config.tie_word_embeddings else Linear("lm_head", config.vocab_size, config.hidden_size)
    return Architecture(
        embedding=embedding,
        layers=tuple(layers),
        head=ProjectionSpec((head,), NormSpec("model.norm", config.hidden_size, config.rms_norm_eps)),
        context=config.max_position_embeddings,
        rope_switch=rope_switch(config),
        prefixes=WITHOUT_HEAD,
    )
