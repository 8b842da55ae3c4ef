"""gpt-oss: attention with sinks, and experts that have biases and a clamped gate. They are published in MXFP4."""

import math
from dataclasses import replace
from fnmatch import fnmatchcase
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.formats.mxfp4 import Mxfp4Part
from orbitquant.kernels.matmul import Activation, ClampedGate
from orbitquant.method.weights import GROUP_COLUMNS
from orbitquant.runtime.families import llama
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import activation, parse, refuse, windows
from orbitquant.runtime.families.layer_specs import ExpertsSpec, MlpSpec


def describe(settings: dict[str, Any]) -> Architecture:
    # The published configs also have OpenAI's own name for the number of chosen experts.
    config = parse({key: value for key, value in settings.items() if key != "experts_per_token"})
    if settings.get("experts_per_token", config.num_experts_per_tok) != config.num_experts_per_tok:
        refuse("experts_per_token", settings["experts_per_token"], "which contradicts num_experts_per_tok")
    if activation(config) is not Activation.SILU:
        refuse("hidden_act", config.hidden_act, "but the clamped gate needs silu")

    common = llama.attention_spec(config)
    bias = config.attention_bias
    layers = []
    for index, window in enumerate(windows(config)):
        attention = replace(common, window=window, sinks=f"model.layers.{index}.self_attn.sinks")
        experts = _experts(config, index, settings.get("quantization_config"))
        layers.append(llama.layer(config, index, attention, qkv_bias=bias, out_bias=bias, feed_forward=experts))
    return llama.architecture(config, layers)


def _experts(config: Any, index: int, quantization: object) -> ExpertsSpec:
    prefix = f"model.layers.{index}.mlp"
    experts = llama.experts(
        name=f"{prefix}.experts",
        router=f"{prefix}.router.weight",
        norm=llama.norm(config, index, "post_attention_layernorm"),
        inner=config.intermediate_size,
        activation=Activation.NONE,
        count=config.num_local_experts,
        chosen=config.num_experts_per_tok,
    )
    in_mxfp4 = _is_mxfp4(f"{prefix}.experts", quantization)
    for key in ("hidden_size", "intermediate_size"):
        if in_mxfp4 and getattr(config, key) % GROUP_COLUMNS:
            refuse(key, getattr(config, key), f"but MXFP4 needs a multiple of {GROUP_COLUMNS}")
    up_stack, down_stack = experts.fused
    return replace(
        experts,
        mlps=tuple(_expert(experts, expert, in_mxfp4) for expert in range(config.num_local_experts)),
        interleaved=True,
        biases=(f"{up_stack}_bias", f"{down_stack}_bias"),
        clamp=_clamped_gate(config),
        router_bias=f"{prefix}.router.bias",
    )


def _expert(experts: ExpertsSpec, expert: int, in_mxfp4: bool) -> MlpSpec:
    """One expert's matrices, with their places in any MXFP4 stacks.

    Their names lack the usual `_proj`. So an adapter for the stacks, whose rows are in another order here, is refused.
    """
    projections = []
    for stack, projection in zip(experts.fused, experts.mlps[expert].projections, strict=True):
        linears = []
        for part, linear in enumerate(projection.linears):
            place = Mxfp4Part(stack, expert, len(experts.mlps), part, len(projection.linears)) if in_mxfp4 else None
            linears.append(Linear(linear.name.removesuffix("_proj"), linear.outputs, linear.inputs, mxfp4=place))
        projections.append(replace(projection, linears=tuple(linears)))
    return MlpSpec(*projections)


def _is_mxfp4(module: str, quantization: object) -> bool:
    """Whether a quantization_config says that the module is stored in MXFP4."""
    if not isinstance(quantization, dict) or quantization.get("quant_method") != "mxfp4":
        return False
    exempt = quantization.get("modules_to_not_convert") or ()
    return not any(_is_named(module, name) for name in exempt)


def _is_named(module: str, name: str) -> bool:
    """As in Transformers, a name may be the module's own, that of one around it, or just its end."""
    return fnmatchcase(module, name) or fnmatchcase(module, f"{name}.*") or module.endswith(name)


def _clamped_gate(config: Any) -> ClampedGate:
    # Earlier versions of Transformers have constants in the place of these keys.
    values = {
        "swiglu_limit": getattr(config, "swiglu_limit", 7.0),
        "swiglu_alpha": getattr(config, "swiglu_alpha", 1.702),
    }
    for key, value in values.items():
        if not 0 < value < math.inf:
            refuse(key, value, "but it must be positive and finite")
    return ClampedGate(limit=float(values["swiglu_limit"]), alpha=float(values["swiglu_alpha"]))
