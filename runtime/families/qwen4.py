"""Qwen4: Qwen3.5 with several residual streams and indexed attention. Its types with experts add n-gram embeddings."""

import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import count, islice
from typing import Any

from orbitquant.formats.checkpoint import Linear
from orbitquant.kernels.matmul import Activation
from orbitquant.kernels.matrix import MAX_WIDTH
from orbitquant.kernels.op import round_up
from orbitquant.runtime.families import llama, qwen3_5
from orbitquant.runtime.families.architecture import (
    MTP_PREFIX,
    Architecture,
    DraftHeadSpec,
    renamed,
    with_norms_adding_one,
)
from orbitquant.runtime.families.config import parse, refuse, whole_number
from orbitquant.runtime.families.indexer import indexer_spec
from orbitquant.runtime.families.layer_specs import (
    AttentionSpec,
    ConvolutionSpec,
    HyperConnectionSpec,
    LayerSpec,
    MlpSpec,
    NgramsSpec,
    NgramTableSpec,
    NormSpec,
    ProjectionSpec,
    RecurrenceSpec,
    StreamsEntry,
    StreamsSpec,
)

_MOST_STREAMS = 16
_MOST_HASHES = 256
_MOST_ROWS_FOR_A_HASH = 1 << 31


def describe(settings: dict[str, Any]) -> Architecture:
    config = _parse(settings)
    attention = qwen3_5.gated_attention(config)
    layers = []
    for index, layer_type in enumerate(config.layer_types):
        if layer_type == "linear_attention":
            layer = _delta_net_layer(config, index, attention)
        else:
            layer = _indexed_layer(config, index, attention)
        streams = _streams(config, index, StreamsEntry.GATED if index else StreamsEntry.START)
        if index == len(config.layer_types) - 1:
            streams = replace(streams, before_head=_connection(config, "model.hyper_connection_mixer", gates=False))
        layers.append(_with_streams(config, layer, replace(streams, ngrams=_ngrams(config, index))))

    model = llama.architecture(config, layers)
    model = replace(
        model,
        head=replace(model.head, norm=None),
        draft_head=_mtp_head(config, attention),
        prefixes=model.prefixes | {"hyper_connection_mixer.": "model.hyper_connection_mixer."},
    )
    model = qwen3_5.with_usable_mtp_layer(with_norms_adding_one(model), config)
    return model if _has_usual_mtp_layer(config) else model.without_draft_head()


def _parse(settings: dict[str, Any]) -> Any:
    if settings.get("per_layer_config"):
        refuse("per_layer_config", settings["per_layer_config"], "but all layers must have the same settings")
    if settings.get("is_causal") is False:
        refuse("is_causal", False, "but attention is always causal here")
    unsupported = ["mlp_only_layers", "attention_bias"]
    if settings["model_type"] == "qwen4_text":  # Transformers has no n-gram embeddings in the type without experts.
        unsupported.append("ple_layer_ids")
    # We keep the state in float32, whatever type is asked for.
    config = parse({key: value for key, value in settings.items() if key != "mamba_ssm_dtype"}, unsupported=unsupported)
    whole_number(config, "hc_count", 2, _MOST_STREAMS)
    whole_number(config, "hc_lowrank", 1, MAX_WIDTH)
    return config


def _has_usual_mtp_layer(config: Any) -> bool:
    """Whether any MTP layer has indexed attention and follows the last layer. Another kind is left unread."""
    nested = getattr(config, "mtp", None) or {}
    if getattr(config, "num_mtp_layers", None) == 0 or nested.get("mtp_use_hidden_state_from_layer") is not None:
        return False
    layer_types = getattr(config, "mtp_layer_types", None) or nested.get("layer_types") or ["indexed_attention"]
    return layer_types[0] in ("indexed_attention", "full_attention")


def _delta_net_layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    layer = qwen3_5.with_delta_net(config, index, qwen3_5.attention_layer(config, index, attention))
    assert isinstance(layer.mixer, RecurrenceSpec)
    return replace(layer, mixer=replace(layer.mixer, silu_gate=config.output_gate_type != "sigmoid"))


def _indexed_layer(config: Any, index: int, attention: AttentionSpec) -> LayerSpec:
    indexer = indexer_spec(config, index)
    layer = qwen3_5.attention_layer(config, index, replace(attention, indexer=indexer))
    name = f"model.layers.{index}.self_attn.indexer.index_qk_proj"
    linear = Linear(name, (indexer.heads + 1) * indexer.head_size, config.hidden_size)
    return replace(layer, index_projection=ProjectionSpec((linear,)))


def _streams(config: Any, index: int, entry: StreamsEntry) -> StreamsSpec:
    return StreamsSpec(
        config.hc_count,
        entry,
        before_mixer=_connection(config, f"model.layers.{index}.attn_hyper_connection"),
        before_feed_forward=_connection(config, f"model.layers.{index}.mlp_hyper_connection"),
    )


def _connection(config: Any, name: str, *, gates: bool = True) -> HyperConnectionSpec:
    all_streams = config.hc_count * config.hidden_size
    inward = Linear(f"{name}.input_mix_weight_down", config.hc_lowrank, all_streams)
    outward = Linear(f"{name}.input_mix_weight_up", all_streams, config.hc_lowrank)
    return HyperConnectionSpec(
        NormSpec(f"{name}.hc_norm", all_streams, config.rms_norm_eps),
        MlpSpec(
            up=ProjectionSpec((inward,), activation=Activation.SILU, scale=1 / config.hc_count),
            down=ProjectionSpec((outward,)),
        ),
        gate_weights=f"{name}.block_inject_weight.weight" if gates else None,
    )


def _with_streams(config: Any, layer: LayerSpec, streams: StreamsSpec) -> LayerSpec:
    """Puts hyper-connections in the place of the norms before a layer's sublayers."""

    def without_norm(mlp: MlpSpec) -> MlpSpec:
        return replace(mlp, up=replace(mlp.up, norm=None))

    assert layer.mlp
    experts = layer.experts
    if experts:
        mlps = tuple(map(without_norm, experts.mlps))
        experts = replace(experts, mlps=mlps, router_norm=None, among_chosen=config.norm_topk_prob)
    qkv = replace(layer.qkv, norm=None)
    return replace(layer, qkv=qkv, mlp=without_norm(layer.mlp), experts=experts, streams=streams)


def _ngrams(config: Any, index: int) -> NgramsSpec | None:
    layer_numbers = getattr(config, "ple_layer_ids", None) or []  # They count from 1.
    if index + 1 not in layer_numbers:
        return None
    name = f"model.layers.{index}.ple"
    width = config.hidden_size
    all_streams = config.hc_count * width
    keys = Linear(f"{name}.key_proj", all_streams, config.ple_embed_dim)
    value = Linear(f"{name}.value_proj", width, config.ple_embed_dim)
    taps = whole_number(config, "ple_conv_kernel_size", 2, 16)
    return NgramsSpec(
        _ngram_table(config, f"{name}.ple_embedding", layer_numbers.index(index + 1)),
        ProjectionSpec((keys, value)),
        query_norm=llama.norm(config, index, "ple.norm_query", all_streams),
        key_norm=llama.norm(config, index, "ple.norm_key", all_streams),
        convolution_norm=llama.norm(config, index, "ple.norm_conv", all_streams),
        convolution=ConvolutionSpec(f"{name}.conv1d.weight", all_streams, taps, dilation=config.ngram_size),
    )


def _ngram_table(config: Any, name: str, earlier_tables: int) -> NgramTableSpec:
    """Each hash has a prime number of rows: the next one that no earlier hash has, of this table or another."""
    ngram_size = whole_number(config, "ngram_size", 2, 16)
    hashes = (ngram_size - 1) * whole_number(config, "heads_per_ngram", 1, _MOST_HASHES // (ngram_size - 1))
    least_rows = whole_number(config, "ngram_vocab_size_base", 2, _MOST_ROWS_FOR_A_HASH)
    rows = sum(islice(_primes_from(least_rows), earlier_tables * hashes, (earlier_tables + 1) * hashes))
    row_step = whole_number(config, "make_ngram_vocab_size_divisible_by", 1, _MOST_ROWS_FOR_A_HASH)
    end_ids = config.eos_token_id
    return NgramTableSpec(
        name,
        ngram_size,
        config.heads_per_ngram,
        width=config.ple_embed_dim,
        rows=round_up(rows, row_step),
        end_id=end_ids[0] if isinstance(end_ids, list) else end_ids,
    )


def _primes_from(least: int) -> Iterator[int]:
    return (number for number in count(least) if all(number % each for each in range(2, math.isqrt(number) + 1)))


def _mtp_head(config: Any, attention: AttentionSpec) -> DraftHeadSpec:
    """The layer for predicting several tokens. It takes all the model's streams, from before their last merge."""
    width = config.hidden_size
    streams = replace(
        _streams(config, 0, StreamsEntry.ADD),
        before_head=_connection(config, "model.hyper_connection_mixer", gates=False),
    )
    layer = _with_streams(config, _indexed_layer(config, 0, replace(attention, first_key=1)), streams)
    return DraftHeadSpec(
        fusion=ProjectionSpec((Linear("mtp.fc_hidden", width, width),)),
        layers=(renamed(layer, "model.", MTP_PREFIX),),
        norm=None,
        hidden_norm=NormSpec("mtp.pre_fc_norm_hidden", config.hc_count * width, config.rms_norm_eps),
        embedding_projection=ProjectionSpec(
            (Linear("mtp.fc_embedding", width, width),),
            NormSpec("mtp.pre_fc_norm_embedding", width, config.rms_norm_eps),
        ),
    )
