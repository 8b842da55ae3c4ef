"""A PEFT LoRA adapter, merged into its base model's weights one matrix at a time, as they are read."""

import re
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from orbitquant.checkpoint import Checkpoint, Linear
from orbitquant.errors import InputError
from orbitquant.files import read_json
from orbitquant.tensor_files import TensorFiles
from orbitquant.weights import Weight

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"

# These keys are obeyed, or concern only training, or select modules and ranks, which the tensors themselves show.
_KNOWN_KEYS = {
    *("lora_alpha", "alpha_pattern", "use_rslora", "use_dora", "ensure_weight_tying", "base_model_name_or_path"),
    *("revision", "r", "rank_pattern", "target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),
    *("modules_to_save", "bias", "fan_in_fan_out", "lora_dropout", "inference_mode", "auto_mapping", "peft_version"),
    *("eva_config", "megatron_core", "qalora_group_size", "runtime_config"),
}
_CHOICES: dict[str, tuple[object, ...]] = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM", None),
    # The others, such as PiSSA and LoftQ, train against a changed base, which the adapter does not hold.
    "init_lora_weights": (True, False, None, "gaussian", "eva", "orthogonal"),
}
_TENSOR_NAME = re.compile(
    r"(?:base_model\.model\.)?(?P<module>.+?)\."
    r"(?P<part>lora_[AB]\.weight|lora_embedding_[AB]|lora_magnitude_vector(?:\.weight)?|(?:base_layer\.)?(?:weight|bias))"
)


def read_adapter_config(folder: Path) -> dict[str, Any]:
    """An adapter's settings. A variant that cannot be merged here is refused by name."""
    settings = {"peft_type": None} | read_json(folder / ADAPTER_CONFIG)
    for key, value in settings.items():
        if value not in _CHOICES[key] if key in _CHOICES else value and key not in _KNOWN_KEYS:
            _refuse(folder / ADAPTER_CONFIG, f"has {key} = {value!r}")
    return settings


def _refuse(path: Path, what: str) -> NoReturn:
    raise InputError(f"{path} {what}, which cannot be merged here. Merge it with PEFT, and load the result.")


class Adapter:
    """An adapter's tensors, by the base's module that they change and by their part in it, such as `lora_A.weight`."""

    def __init__(self, folder: Path, rename: Callable[[str], str], ignored: str) -> None:
        """`rename` maps the base's tensor names to ours, and `ignored` matches those of parts that are not run."""
        self.settings, self.path = read_adapter_config(folder), folder / ADAPTER_WEIGHTS
        if not self.path.is_file():
            raise InputError(
                f"{folder} has {ADAPTER_CONFIG}, but no {ADAPTER_WEIGHTS}, and pickles are not read. "
                "Save the adapter as safetensors, or delete that config if it is merged already."
            )
        self.files = TensorFiles([self.path])
        self.parts: dict[str, dict[str, str]] = defaultdict(dict)
        self._peft_names: dict[str, str] = {}
        for name in sorted(self.files.names):
            if not (match := _TENSOR_NAME.fullmatch(name)):
                _refuse(self.path, f"holds {name}")
            if not re.fullmatch(ignored, module := rename(match["module"])):
                self.parts[module][match["part"].replace("vector.weight", "vector")] = name
                self._peft_names[module] = match["module"]
        if not self.parts:
            raise InputError(f"{self.path} changes no module of the text model. Use another adapter.")

    def replacement(self, module: str, kind: str) -> str | None:
        """The name of the tensor that takes the place of a module's weight or bias, if there is one."""
        parts = self.parts.get(module, {})
        return parts.get(kind) or parts.get(f"base_layer.{kind}")

    def factors(self, module: str) -> tuple[str, str] | None:
        """The names of the two tensors whose product is added to a module's weight."""
        parts = self.parts.get(module, {})
        for names in (("lora_B.weight", "lora_A.weight"), ("lora_embedding_B", "lora_embedding_A")):
            if all(name in parts for name in names):
                return parts[names[0]], parts[names[1]]
        return None

    def scaling(self, module: str, rank: int) -> float:
        try:
            patterns = (self.settings.get("alpha_pattern") or {}).items()
            own = (alpha for key, alpha in patterns if re.match(rf"(.*\.)?({key})$", self._peft_names[module]))
            alpha = next(own, self.settings.get("lora_alpha", 8))
            return float(alpha / (rank**0.5 if self.settings.get("use_rslora") else rank))
        except (AttributeError, TypeError, ZeroDivisionError, re.error):
            raise InputError(f"the rank, lora_alpha or alpha_pattern of {self.path} is invalid. Correct it.") from None


class MergedCheckpoint(Checkpoint):
    """An unquantized model with an adapter applied, in float32."""

    def __init__(self, base: Checkpoint, adapter: Adapter, tied_to: Linear | None) -> None:
        """`tied_to` is the embedding, if the base has no head of its own."""
        super().__init__(base.files)
        self._base, self._adapter, self._tied_to = base, adapter, tied_to

    def weight(self, linear: Linear) -> Weight:
        adapter, parts = self._adapter, self._adapter.parts.get(linear.name, {})
        matrix = self._starting_matrix(linear)
        if factors := adapter.factors(linear.name):
            up, down = (adapter.files[name].float() for name in factors)
            is_embedding = "lora_embedding_A" in parts
            matrix = matrix.T.float() if is_embedding else matrix.float()
            matrix = matrix.addmm(up, down, alpha=adapter.scaling(linear.name, len(down)))
            if magnitude := parts.get("lora_magnitude_vector"):  # DoRA learns each output's length apart.
                matrix *= (adapter.files[magnitude].float() / matrix.norm(dim=1))[:, None]
            matrix = matrix.T if is_embedding else matrix
        return Weight.dense(matrix)

    def tensor(self, name: str) -> Tensor:
        replacement = self._adapter.replacement(*name.rpartition(".")[::2])
        return self._adapter.files[replacement] if replacement else self._base.tensor(name)

    def check(self, linears: list[Linear], shapes: Mapping[str, tuple[int, ...]]) -> None:
        """Refuses the adapter unless each of its tensors has a place among these, and fits there."""
        adapter, wanted = self._adapter, dict[str | None, tuple[int, ...]]()
        for name, shape in shapes.items():
            wanted[adapter.replacement(*name.rpartition(".")[::2])] = shape
        for linear in linears:
            parts, shape = adapter.parts.get(linear.name, {}), (linear.outputs, linear.inputs)
            wanted[adapter.replacement(linear.name, "weight")] = shape[::-1] if linear.transposed else shape
            if factors := adapter.factors(linear.name):
                outputs, inputs = shape[::-1] if "lora_embedding_A" in parts else shape
                rank = next(iter(adapter.files.header(factors[1])[1]), 0)
                wanted |= {factors[0]: (outputs, rank), factors[1]: (rank, inputs)}
                adapter.scaling(linear.name, rank)
                if adapter.settings.get("use_dora"):
                    wanted[parts.get("lora_magnitude_vector") or _refuse(adapter.path, "lacks DoRA's lengths")] = (
                        outputs,
                    )
        for name in (name for parts in adapter.parts.values() for name in parts.values()):
            if name not in wanted:
                _refuse(adapter.path, f"holds {name}")
            if (found := adapter.files.header(name)[1]) != wanted[name]:
                raise InputError(
                    f"{adapter.path} has {name} as {list(found)}, where the base needs {list(wanted[name])}. "
                    "Use its own base; if it resized the vocabulary, merge it with PEFT first."
                )
            adapter.files.require(name, found)

    def _starting_matrix(self, linear: Linear) -> Tensor:
        adapter, tied_to = self._adapter, self._tied_to
        replacement = adapter.replacement(linear.name, "weight")
        if tied_to and linear.name in (tied_to.name, "lm_head"):
            # A module that PEFT saves whole is a copy of its own, but the one under a LoRA layer stays shared.
            shared = (adapter.parts.get(name, {}).get("base_layer.weight") for name in (tied_to.name, "lm_head"))
            replacement, linear = replacement or next(filter(None, shared), None), tied_to
        if replacement is None:
            return self._base.weight(linear).data
        return adapter.files[replacement].T if linear.transposed else adapter.files[replacement]


def untied_head(adapter: Adapter, embedding: Linear) -> Linear | None:
    """The head that a tied model needs of its own, if the adapter changes either end."""
    if not adapter.parts.keys() & {embedding.name, "lm_head"}:
        return None
    if adapter.settings.get("ensure_weight_tying"):
        _refuse(adapter.path.with_name(ADAPTER_CONFIG), "has ensure_weight_tying = True")
    return replace(embedding, name="lm_head")
