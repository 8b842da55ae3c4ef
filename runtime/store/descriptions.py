"""Remembers what a config describes, since importing Transformers' config classes takes as long as importing torch."""

import json
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache
from importlib import metadata
from typing import Any

import torch

from orbitquant.notes import code_digest, remembered
from orbitquant.runtime.families import architecture, describe


def remembered_description(settings: dict[str, Any]) -> architecture.Architecture:
    state = code_digest(), metadata.version("transformers")
    encoded = remembered("architectures", settings, state, lambda: _encode(describe(settings)))

    @cache
    def shared_rope(text: str) -> Any:
        """Layers with equal RoPE settings must get the same object, so that they share one table."""
        return architecture.RopeSpec(**{name: decode(value) for name, value in json.loads(text).items()})

    def decode(value: Any) -> Any:
        if not isinstance(value, dict):
            return tuple(map(decode, value)) if isinstance(value, list) else value
        [(kind, content)] = value.items()
        if kind == "Tensor":
            return torch.tensor(content, dtype=torch.float32, device="cpu")
        if kind == "RopeSpec":
            return shared_rope(json.dumps(content))
        if not isinstance(content, dict):
            return getattr(architecture, kind)(content)
        members = {name: decode(each) for name, each in content.items()}
        return members if kind == "dict" else getattr(architecture, kind)(**members)

    described: architecture.Architecture = decode(encoded)
    return described


def _encode(value: Any) -> Any:
    """JSON in which each object is {its type's name: its content}."""
    if isinstance(value, tuple):
        return list(map(_encode, value))
    if is_dataclass(value):
        content: Any = {each.name: _encode(getattr(value, each.name)) for each in fields(value)}
    elif isinstance(value, dict):
        content = {key: _encode(each) for key, each in value.items()}
    elif isinstance(value, Enum):
        content = value.value
    elif isinstance(value, torch.Tensor):
        return {"Tensor": value.tolist()}
    else:
        return value
    return {type(value).__name__: content}
