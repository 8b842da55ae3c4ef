"""YuE2: Qwen3 for the tokens, and in each layer a second set of weights for the acoustic stage."""

from dataclasses import replace
from typing import Any

from orbitquant.runtime.families import qwen3
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.families.config import refuse
from orbitquant.runtime.families.layer_specs import AttentionSpec, LayerSpec, MlpSpec, NormSpec, ProjectionSpec, Shapes
from orbitquant.runtime.support.checks import check_number

CONTEXT = 24576
CODES = range(151853, 184621)  # The ids of the audio codes.
TIME_FEATURES = 256
POSITION_TABLE = "latent_pos_embed.pe"
# The YuE2 authors' code reads only these keys, so no others are passed on to Qwen3's config.
_QWEN3_KEYS = (
    *("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "num_key_value_heads"),
    *("head_dim", "vocab_size", "max_position_embeddings", "rms_norm_eps", "rope_theta"),
)


def describe(settings: dict[str, Any]) -> Architecture:
    for key, only in (("latent_type", "vae"), ("tie_word_embeddings", False)):
        if settings.get(key, only) != only:
            refuse(key, settings[key])
    for key, least in (("vocab_size", CODES.stop), ("max_position_embeddings", CONTEXT)):
        if settings[key] < least:
            refuse(key, settings[key], f"but songs need {least}")
    check_number("timestep_shift in config.json", settings["timestep_shift"], 0, 1e6, above=True)

    model = qwen3.describe({key: settings[key] for key in _QWEN3_KEYS} | {"model_type": "qwen3"})
    return replace(
        model,
        makes_songs=True,
        extra_layers=tuple(_acoustic_layer(layer) for layer in model.layers),
        extra_shapes=_acoustic_shapes(settings, model.width),
        ignored_tensors=r"vae\.decoder\..*",  # A VAE that `quantize` packs with the model checks these tensors itself.
    )


def _acoustic_shapes(settings: dict[str, Any], width: int) -> Shapes:
    """The tensors that lead into the acoustic layers and out of them."""
    latent_width = settings["latent_dim"]
    shapes: Shapes = {POSITION_TABLE: (settings["max_latent_frames"], width)}
    for name, outputs, inputs in (
        ("vae2llm", width, latent_width),
        ("llm2vae", latent_width, width),
        ("time_embedder.mlp.0", width, TIME_FEATURES),
        ("time_embedder.mlp.2", width, width),
    ):
        shapes[f"{name}.weight"] = (outputs, inputs)
        shapes[f"{name}.bias"] = (outputs,)
    return shapes


def _acoustic_name(name: str) -> str:
    """The name of the acoustic stage's counterpart to a module of a layer."""
    _, _, index, module = name.split(".", 3)
    return f"model.layers.{index}.nar_{module.replace('post_attention', 'pre_mlp')}"


def _acoustic_layer(layer: LayerSpec) -> LayerSpec:
    """A layer of the same shapes, with the acoustic stage's weights."""

    def norm(spec: NormSpec | None) -> NormSpec | None:
        return spec and replace(spec, name=_acoustic_name(spec.name))

    def projection(spec: ProjectionSpec) -> ProjectionSpec:
        linears = tuple(replace(linear, name=_acoustic_name(linear.name)) for linear in spec.linears)
        return replace(spec, linears=linears, norm=norm(spec.norm))

    attention = layer.mixer
    assert isinstance(attention, AttentionSpec) and layer.mlp
    return LayerSpec(
        replace(attention, query_norm=norm(attention.query_norm), key_norm=norm(attention.key_norm)),
        qkv=projection(layer.qkv),
        out=projection(layer.out),
        mlp=MlpSpec(up=projection(layer.mlp.up), down=projection(layer.mlp.down)),
    )
