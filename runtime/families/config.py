"""Reads a config through Transformers, which knows each family's defaults and old spellings."""

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import torch
from torch.overrides import TorchFunctionMode

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.matmul import Activation
from orbitquant.kernels.recurrent import CONVOLUTION_TAPS
from orbitquant.runtime.families.layer_specs import RopeSpec

_MOST_LAYERS = 1024
# Transformers runs a config without the keys that it does not know, and so do we. But these announce
# a different model under a familiar model_type.
_FOREIGN_KEY = re.compile(r"expert|(^|_)moe(_|$)|mamba|ssm_|state_size|softcap|alibi|interleaved|sliding_window$")
_ROPE_TYPES = ("default", "linear", "llama3", "yarn", "longrope", "proportional")
_ACTIVATIONS = {
    "silu": Activation.SILU,
    "swish": Activation.SILU,
    "gelu": Activation.GELU,
    "gelu_new": Activation.GELU_TANH,
    "gelu_pytorch_tanh": Activation.GELU_TANH,
}


def refuse(key: str, value: object, reason: str = "which is not supported") -> NoReturn:
    """Raises the error for a value in config.json that we cannot run."""
    raise InputError(f"config.json has {key} = {value!r}, {reason}. Use another model.")


def check_task(settings: dict[str, Any]) -> None:
    """Refuses a model that was saved for another task than generating, such as a classifier."""
    for name in settings.get("architectures") or ():
        if not str(name).endswith(("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")):
            refuse("architectures", name, "which does not generate text")


def parse(settings: dict[str, Any], *, unsupported: Iterable[str] = ()) -> Any:
    """Parses and checks the settings as a Transformers config. The `unsupported` keys must be off or empty."""
    from transformers import AutoConfig

    for key in ("num_hidden_layers", "n_layer"):
        if key in settings and settings[key] not in range(1, _MOST_LAYERS + 1):
            refuse(key, settings[key], f"but it must be 1 to {_MOST_LAYERS}")
    check_task(settings)
    own = {key: value for key, value in settings.items() if key != "quantization_config"}
    try:
        config = AutoConfig.for_model(**json.loads(json.dumps(own), object_hook=_special_float))
    except Exception as error:  # Its validators raise many types.
        raise InputError(f"config.json is invalid: {one_line(error)}") from error
    _refuse_foreign_keys(own, config)
    for key in unsupported:
        if getattr(config, key, None):
            refuse(key, getattr(config, key))
    return config


def _refuse_foreign_keys(settings: dict[str, Any], config: Any) -> None:
    aliases = {*config.attribute_map.keys(), *config.attribute_map.values()}
    for key, value in settings.items():
        is_inert = key == "sliding_window" and isinstance(value, int) and value >= config.max_position_embeddings
        is_known = hasattr(type(config), key) or key in aliases
        if value and _FOREIGN_KEY.search(key) and not is_inert and not is_known:
            refuse(key, value)


def _special_float(value: dict[str, Any]) -> Any:
    """Transformers writes infinity as {"__float__": "Infinity"}, since JSON has none."""
    return float(value["__float__"]) if value.keys() == {"__float__"} else value


def activation(config: Any, key: str = "hidden_act") -> Activation:
    """The activation function that the config names under this key."""
    name = getattr(config, key)
    if name not in _ACTIVATIONS:
        refuse(key, name)
    return _ACTIVATIONS[name]


def whole_number(config: Any, key: str, least: int, most: int) -> int:
    """The config's value under this key, which must lie within these bounds."""
    value: int = getattr(config, key)
    if not least <= value <= most:
        refuse(key, value, f"but it must be {least} to {most}")
    return value


def windows(config: Any) -> list[int]:
    """Each layer's sliding window, 0 for none."""
    sizes = []
    for layer_type in config.layer_types:
        if layer_type == "full_attention":
            sizes.append(0)
        elif layer_type == "sliding_attention":
            sizes.append(config.sliding_window or 0)
        else:
            refuse("layer_types", layer_type)
    return sizes


def is_recurrent(layer_type: str) -> bool:
    """Whether a hybrid family's layer is recurrent. Older versions of Transformers say "mamba" and "attention"."""
    if layer_type not in ("linear_attention", "mamba", "full_attention", "attention"):
        refuse("layer_types", layer_type)
    return layer_type in ("linear_attention", "mamba")


def convolution_taps(config: Any, key: str) -> int:
    """The length of a recurrent layer's convolution, which the config has under this key."""
    if activation(config) is not Activation.SILU:
        refuse("hidden_act", config.hidden_act, "but a recurrent layer needs silu")
    taps: int = getattr(config, key)
    if not 1 <= taps <= CONVOLUTION_TAPS:
        refuse(key, taps, f"but at most {CONVOLUTION_TAPS} are supported")
    return taps


class _PowersInFloat64(TorchFunctionMode):
    """Takes float32 powers in float64, since their last bit would otherwise depend on the CPU's instruction set."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple[Any, ...] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if getattr(function, "__name__", "") not in ("pow", "__pow__", "__rpow__"):
            return function(*args, **kwargs or {})
        return function(*(each.double() if isinstance(each, torch.Tensor) else each for each in args)).float()


def rope(config: Any, head_size: int, *, partial: bool = False, layer_type: str | None = None) -> RopeSpec:
    """The config's RoPE frequencies. `partial` says that the family may rotate only part of each head."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    parameters = config.rope_parameters[layer_type] if layer_type else config.rope_parameters
    kind = parameters.get("rope_type")
    fraction = parameters.get("partial_rotary_factor") or 1
    if kind not in _ROPE_TYPES:
        refuse("rope_type", kind)
    if fraction != 1 and not (partial or kind == "proportional"):
        refuse("partial_rotary_factor", fraction)
    with _PowersInFloat64():
        if kind == "default":
            lanes = int(head_size * fraction)
            return RopeSpec(1.0 / parameters["rope_theta"] ** (torch.arange(0, lanes, 2).float() / lanes))
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config, layer_type=layer_type)
        long_frequencies = None
        switch = rope_switch(config)
        if switch:
            long_frequencies, _ = ROPE_INIT_FUNCTIONS[kind](config, seq_len=switch + 1)
    return RopeSpec(frequencies, amplitude, long_frequencies)


def with_image_axes(spec: RopeSpec, config: Any, usual_sections: Sequence[int]) -> RopeSpec:
    """Qwen's RoPE of three axes. Its first pairs take turns among them, and each axis gets its section's number."""
    sections = config.rope_parameters.get("mrope_section") or usual_sections
    axes = [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in range(len(spec.frequencies))]
    return replace(spec, axes=tuple(axes))


def no_rope() -> RopeSpec:
    """For attention that does not rotate its queries and keys."""
    return RopeSpec(torch.empty(0))


def rope_switch(config: Any) -> int | None:
    """The longest sequence that uses LongRoPE's short factors, or None for any other kind of RoPE."""
    parameters = config.rope_parameters
    return parameters["original_max_position_embeddings"] if parameters.get("rope_type") == "longrope" else None
