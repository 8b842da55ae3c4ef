"""Builds Transformers' modules of a tower without weights, and matches them with a folder's tensors."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from orbitquant.errors import InputError, one_line
from orbitquant.runtime.families.multimodal import common_spelling
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.locks import fork_safe_lock
from orbitquant.runtime.vision import attention
from orbitquant.runtime.vision.family import Family

_IMPORT_LOCK = fork_safe_lock()  # A child that was forked during an import could never finish it.


class _WithoutWeights(TorchFunctionMode):
    """Makes this thread's new weights mere shapes, which take neither memory nor the caller's random numbers.

    Tables that a module computes for itself, such as RoPE's frequencies, stay real.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        keywords = dict(kwargs or {})
        if function in (torch.empty, torch.zeros, torch.ones):
            keywords["device"] = "meta"
        return function(*args, **keywords)


def empty_modules(family: Family) -> nn.ModuleDict:
    """A tower's modules, whose weights have yet to be set."""
    config = family.config
    try:
        with _IMPORT_LOCK:
            family.model_class("Model")  # What the import itself computes must be real.
            config.vision_config._attn_implementation = "eager"  # A constructor accepts only names that it knows.
            with _WithoutWeights():
                modules = nn.ModuleDict(family.modules())
    except InputError:
        raise
    except (ArithmeticError, AttributeError, LookupError, RuntimeError, TypeError, ValueError) as error:
        raise InputError(f"config.json has an invalid vision_config ({one_line(error)}). Replace it.") from None
    config.vision_config._attn_implementation = attention.IMPLEMENTATION
    return modules.eval().requires_grad_(False)


class TowerTensors:
    """A folder's tensors, by their names in a tower's modules. Each must have exactly one place there."""

    def __init__(self, folder: ModelFolder, family: Family, modules: nn.ModuleDict) -> None:
        self._folder = folder
        self._shapes = {name: tensor.shape for name, tensor in modules.state_dict().items()}
        own_names = {common_spelling(name): name for name in self._shapes}
        self._stored_names: dict[str, str] = {}
        for stored in folder.tower_tensor_names():
            usual = common_spelling(stored)
            if usual in own_names and own_names[usual] not in self._stored_names:
                self._stored_names[own_names[usual]] = stored
            elif not re.fullmatch(family.unused_tensors, usual):
                raise self._fault(f"holds a tensor that its config does not explain, {stored}")
        for name in self._shapes:
            if name not in self._stored_names:
                raise self._fault(f"lacks the tensor {name}")

    def __contains__(self, name: str) -> bool:
        return name in self._shapes

    def read(self, name: str) -> Tensor:
        """The tensor as it is stored, which may be a view of its file."""
        stored = self._stored_names[name]
        tensor = self._folder.tower_tensor(stored)
        if tensor.shape != self._shapes[name]:
            raise self._fault(f"has {stored} as {list(tensor.shape)}, where its config says {list(self._shapes[name])}")
        if not tensor.is_floating_point():
            raise self._fault(f"has {stored} as {tensor.dtype}, and not as floating point")
        return tensor

    def _fault(self, fault: str) -> InputError:
        return InputError(f"{self._folder.name} {fault}, so it cannot see. Use a whole checkpoint with its own config.")
