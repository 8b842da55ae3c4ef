"""Remembers what a config describes, since importing Transformers' config classes takes as long as importing torch."""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from importlib import metadata
from typing import Any

import torch

from orbitquant.formats.mxfp4 import Mxfp4Part
from orbitquant.notes import code_digest, remembered
from orbitquant.runtime.families import architecture, describe, layer_specs
from orbitquant.runtime.families.embedders import describe_embedder

# Every type that a description may hold is among these, by its name.
_TYPES: dict[str, Any] = vars(architecture) | vars(layer_specs) | {"Mxfp4Part": Mxfp4Part}


def remembered_description(settings: dict[str, Any], *, embeds: bool = False) -> architecture.Architecture:
    """The architecture that a config describes. It is found anew whenever our code or Transformers has changed."""
    state = [code_digest(), metadata.version("transformers")]
    find = describe_embedder if embeds else describe
    encoded = remembered("architectures", [settings, embeds], state, lambda: _encode(find(settings)))
    described: architecture.Architecture = _decode(encoded, ropes={})
    return described


def _encode(value: Any) -> Any:
    """Converts a description to JSON, in which each object is {its type's name: its content}."""
    if isinstance(value, tuple):
        return [_encode(item) for item in value]
    if isinstance(value, torch.Tensor):
        return {"Tensor": value.tolist()}
    kind = type(value).__name__
    if is_dataclass(value):
        return {kind: {field.name: _encode(getattr(value, field.name)) for field in fields(value)}}
    if isinstance(value, dict):
        return {kind: {key: _encode(member) for key, member in value.items()}}
    if isinstance(value, Enum):
        return {kind: value.value}
    return value


def _decode(value: Any, ropes: dict[str, layer_specs.RopeSpec]) -> Any:
    """Undoes `_encode`. `ropes` collects the RoPE settings that have been decoded, by their JSON."""
    if isinstance(value, list):
        return tuple(_decode(item, ropes) for item in value)
    if not isinstance(value, dict):
        return value
    [(kind, content)] = value.items()
    if kind == "Tensor":
        return torch.tensor(content, dtype=torch.float32, device="cpu")
    if not isinstance(content, dict):  # It is the value of an enum's member.
        return _TYPES[kind](content)
    members = {name: _decode(member, ropes) for name, member in content.items()}
    if kind == "dict":
        return members
    decoded = _TYPES[kind](**members)
    if kind == "RopeSpec":  # Layers with equal settings must get the same object, so that they share one table.
        return ropes.setdefault(json.dumps(content), decoded)
    return decoded
