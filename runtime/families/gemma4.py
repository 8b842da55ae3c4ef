"""Gemma 4: Gemma 3's layers with heads of two sizes. Some models add shared caches, layer inputs or experts."""

from dataclasses import replace
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.runtime.families import gemma3, llama
from orbitquant.runtime.families.architecture import Architecture, LayerInputsSpec
from orbitquant.runtime.families.config import activation, parse, refuse, rope, windows
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec, MlpSpec, NormSpec, ProjectionSpec

_UNIFIED = "gemma4_unified_text"


def describe(settings: dict[str, Any]) -> Architecture:
    config = parse(settings)
    if config.use_bidirectional_attention == "all":
        refuse("use_bidirectional_attention", "all")
    kinds = config.layer_types
    first_sharing = config.num_hidden_layers - config.num_kv_shared_layers  # From here on, layers store nothing.
    if first_sharing < 1 or set(kinds[:first_sharing]) != set(kinds):
        refuse("num_kv_shared_layers", config.num_kv_shared_layers, "which leaves a kind of layer without a cache")
    layer_inputs = None if config.model_type == _UNIFIED else _layer_inputs(config)
    model = gemma3.architecture(config, layers(config, first_sharing, has_own_inputs=layer_inputs is not None))
    sharing = "|".join(str(index) for index in range(first_sharing, len(kinds)))
    unused = rf"model\.layers\.({sharing})\.self_attn\.[kv]_.*"  # Published checkpoints still have these.
    return replace(model, layer_inputs=layer_inputs, ignored_tensors=f"{model.ignored_tensors}|{unused}")


def layers(config: Any, first_sharing: int, *, has_own_inputs: bool = False) -> list[LayerSpec]:
    """A model's layers. Those from the index `first_sharing` on have no keys and values of their own."""
    kinds = config.layer_types
    head_sizes = {kind: config.per_layer_config[index].head_dim for index, kind in enumerate(kinds)}
    ropes = {kind: rope(config.per_layer_config[kind], size, layer_type=kind) for kind, size in head_sizes.items()}

    specs = []
    for index, window in enumerate(windows(config)):
        kind = kinds[index]
        attention = AttentionSpec(
            heads=config.num_attention_heads,
            kv_heads=config.per_layer_config[index].num_key_value_heads,
            head_size=head_sizes[kind],
            rope=ropes[kind],
            scale=1.0,
            window=window,
            norm_values=True,
            keys_as_values=config.attention_k_eq_v and kind == "full_attention",
            shared_cache=kind if kind in kinds[first_sharing:] else None,
            two_way_spans=config.use_bidirectional_attention == "vision" and kind == "sliding_attention",
            stores=index < first_sharing,
        )
        inner = config.intermediate_size
        if config.use_double_wide_mlp and not attention.stores:
            inner *= 2
        layer = gemma3.sandwich_layer(config, index, attention, inner)
        layer = replace(layer, scalar=f"model.layers.{index}.layer_scalar")
        if has_own_inputs:
            layer = replace(layer, own_input=_own_input(config, index))
        if config.model_type != _UNIFIED and config.enable_moe_block:
            layer = _with_experts(config, index, layer)
        specs.append(layer)
    return specs


def _layer_inputs(config: Any) -> LayerInputsSpec | None:
    size = config.hidden_size_per_layer_input
    if not size:
        return None
    if config.vocab_size_per_layer_input < config.vocab_size:
        refuse("vocab_size_per_layer_input", config.vocab_size_per_layer_input, "which is less than vocab_size")
    total = size * config.num_hidden_layers
    width = config.hidden_size
    return LayerInputsSpec(
        table=Linear("model.embed_tokens_per_layer", config.vocab_size_per_layer_input, total),
        projection=ProjectionSpec((Linear("model.per_layer_model_projection", total, width),), scale=width**-0.5),
        norm=NormSpec("model.per_layer_projection_norm", size, config.rms_norm_eps),
        span_token=config.pad_token_id or 0,
    )


def _own_input(config: Any, index: int) -> MlpSpec:
    size = config.hidden_size_per_layer_input
    gate = Linear(f"model.layers.{index}.per_layer_input_gate", size, config.hidden_size)
    down = Linear(f"model.layers.{index}.per_layer_projection", config.hidden_size, size)
    return MlpSpec(
        up=ProjectionSpec((gate,), activation=activation(config, "hidden_activation")),
        down=ProjectionSpec((down,), post_norm=llama.norm(config, index, "post_per_layer_input_norm")),
    )


def _with_experts(config: Any, index: int, layer: LayerSpec) -> LayerSpec:
    """Adds experts beside the MLP. Each gets a norm of its own, and the MLP's former one now follows their sum."""
    assert layer.mlp and layer.mlp.down.post_norm
    prefix = f"model.layers.{index}"
    experts = llama.experts(
        name=f"{prefix}.experts",
        router=f"{prefix}.router.proj.weight",
        norm=llama.norm(config, index, "pre_feedforward_layernorm_2"),
        inner=config.moe_intermediate_size,
        activation=layer.mlp.up.activation,
        count=config.num_experts,
        chosen=config.top_k_experts,
    )
    experts = replace(
        experts,
        router_norm=replace(llama.norm(config, index, "router"), weight_name="scale"),
        router_scale=config.hidden_size**-0.5,
        expert_scales=f"{prefix}.router.per_expert_scale",
        post_norms=(llama.norm(config, index, "post_feedforward_layernorm_2"), layer.mlp.down.post_norm),
    )
    down = replace(layer.mlp.down, post_norm=llama.norm(config, index, "post_feedforward_layernorm_1"))
    return replace(layer, mlp=replace(layer.mlp, down=down), experts=experts)
