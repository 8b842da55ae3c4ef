"""Reads the files with which sentence-transformers says how a text becomes a vector.

Whatever in them would change a vector is either obeyed or refused by name.
"""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from orbitquant.errors import InputError, one_line
from orbitquant.files import read_json, read_text
from orbitquant.formats.tensor_files import SINGLE_FILE
from orbitquant.runtime.store.companions import EMBEDDER_CONFIG, MODULE_FOLDER, MODULES, TRANSFORMER_CONFIG
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.support.checks import check_choice, check_integer, check_text

# Each mode under the key that switches it on in older folders, in the order in which the results are joined.
_POOLING_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ACTIVATIONS = ("GELU", "Identity", "ReLU", "Sigmoid", "SiLU", "Tanh")  # Classes of torch.nn.
# Settings that we do not obey, each with the value that changes nothing. Null, false and {} change nothing either.
_NEUTRAL_IN_TRANSFORMER = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    **dict.fromkeys(("model_args", "model_kwargs", "config_args", "config_kwargs", "query_expansion")),
    **dict.fromkeys(("tokenizer_args", "tokenizer_name_or_path", "processor_kwargs", "processing_kwargs")),
}
_NEUTRAL_AFTER_POOLING = {
    "module_input_name": "sentence_embedding",
    "module_output_name": "sentence_embedding",
    "use_residual": False,
}


@dataclass(frozen=True)
class DenseSpec:
    """A linear layer with an activation, applied to a pooled vector."""

    weights: Path
    outputs: int
    has_bias: bool
    activation: str  # The name of its class in torch.nn.


@dataclass(frozen=True)
class NormalizeSpec:
    """Scales a vector to length 1."""


@dataclass(frozen=True)
class EmbedderSpec:
    """What happens to a text before the network, and to its hidden states after it."""

    prompt: str  # Put before each text.
    lower_case: bool
    max_length: int | None  # Newer folders leave it to the tokenizer's config.
    pooling_modes: tuple[str, ...]  # Their results are joined.
    pools_prompt: bool
    after_pooling: tuple[DenseSpec | NormalizeSpec, ...]
    dimensions: int | None  # If set, a vector keeps only its first numbers.


def is_embedder(repository: Repository) -> bool:
    """Whether sentence-transformers saved the repository as an embedding model. It saves rerankers too."""
    if MODULES not in repository.files:
        return False
    if "embeds" not in repository.facts:
        settings = _read_optional(repository.fetch([EMBEDDER_CONFIG]) / EMBEDDER_CONFIG)
        repository.facts["embeds"] = settings.get("model_type") in (None, "SentenceTransformer")
    return bool(repository.facts["embeds"])


def read_embedder(repository: Repository) -> EmbedderSpec:
    """Reads an embedding model's settings. No weights are downloaded."""
    module_configs = [name for name in repository.files if re.fullmatch(rf"{MODULE_FOLDER}/config\.json", name)]
    folder = repository.fetch([MODULES, EMBEDDER_CONFIG, TRANSFORMER_CONFIG, *module_configs])
    pooling_folder, *later_folders = _module_folders(folder)

    with _blaming(folder / TRANSFORMER_CONFIG):
        transformer = _read_optional(folder / TRANSFORMER_CONFIG)
        _refuse_unless_neutral(transformer, _NEUTRAL_IN_TRANSFORMER)
        max_length = _read_size(transformer, "max_seq_length")
    with _blaming(folder / EMBEDDER_CONFIG):
        whole = _read_optional(folder / EMBEDDER_CONFIG)
        prompt = _default_prompt(whole)
        dimensions = _read_size(whole, "truncate_dim")
    with _blaming(pooling_folder / "config.json"):
        pooling = read_json(pooling_folder / "config.json")
        modes = _pooling_modes(pooling)
    return EmbedderSpec(
        prompt=prompt,
        lower_case=bool(transformer.get("do_lower_case")),
        max_length=max_length,
        pooling_modes=modes,
        pools_prompt=bool(pooling.get("include_prompt", True)),
        after_pooling=tuple(_read_later_module(each, repository) for each in later_folders),
        dimensions=dimensions,
    )


def _module_folders(folder: Path) -> list[Path]:
    """The folders of the modules after the network: Pooling's, and then those of any Dense and Normalize."""
    path = folder / MODULES
    try:
        listed = [(str(entry["type"]), str(entry["path"])) for entry in json.loads(read_text(path))]
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise InputError(f"{path} is no list of modules with a type and a path ({one_line(error)}).") from None

    folders = []
    for position, (module_type, module_path) in enumerate(listed):
        package, _, class_name = module_type.rpartition(".")
        if package.partition(".")[0] != "sentence_transformers" or class_name not in _classes_at(position):
            _refuse_module(path, f"the module {module_type} as number {position}")
        own_folder = "" if position == 0 else rf"\d+_{class_name}"
        if not re.fullmatch(own_folder, module_path):
            raise InputError(f"{path} has {class_name} in {module_path!r}. Save it again with sentence-transformers.")
        if class_name not in ("Transformer", "Dropout"):  # Dropout acts only in training.
            folders.append(folder / module_path)
    if not folders:
        _refuse_module(path, "no Pooling")
    return folders


def _classes_at(position: int) -> tuple[str, ...]:
    if position == 0:
        return ("Transformer",)
    if position == 1:
        return ("Pooling",)
    return ("Dense", "Normalize", "Dropout")


def _refuse_module(path: Path, what: str) -> NoReturn:
    raise InputError(
        f"{path} lists {what}. Use a model with Transformer, Pooling, and then only Dense, Normalize or Dropout."
    )


def _default_prompt(settings: Mapping[str, Any]) -> str:
    name = settings.get("default_prompt_name")
    if name is None:
        return ""
    prompts = settings.get("prompts")
    if not isinstance(prompts, dict) or not isinstance(name, str) or name not in prompts:
        raise InputError(f"default_prompt_name is {name!r}, but there is no such prompt. Add it to prompts.")
    return check_text("the default prompt", prompts[name] or "")


def _pooling_modes(settings: Mapping[str, Any]) -> tuple[str, ...]:
    switched_on = [mode for key, mode in _POOLING_SWITCHES.items() if settings.get(key)]
    named = settings.get("pooling_mode") or switched_on or "mean"
    modes = tuple(named) if isinstance(named, list) else (named,)
    for mode in modes:
        check_choice("pooling_mode", mode, list(_POOLING_SWITCHES.values()))
    return modes


def _read_later_module(folder: Path, repository: Repository) -> DenseSpec | NormalizeSpec:
    path = folder / "config.json"
    is_dense = folder.name.endswith("Dense")
    with _blaming(path):
        settings = read_json(path) if is_dense else _read_optional(path)
        _refuse_unless_neutral(settings, _NEUTRAL_AFTER_POOLING)
        if not is_dense:
            return NormalizeSpec()
        check_integer("out_features", settings.get("out_features"), 1)
        function = str(settings.get("activation_function", "torch.nn.Tanh"))
        _, _, activation = function.rpartition(".")
        if not function.startswith("torch.nn.") or activation not in _ACTIVATIONS:
            raise InputError(f"activation_function is {function!r}, which is not supported. Use another model.")

    weights = folder / SINGLE_FILE
    if f"{folder.name}/{SINGLE_FILE}" not in repository.files and not weights.is_file():
        raise InputError(f"{folder} has no {SINGLE_FILE}. Other formats are not read; save the model as safetensors.")
    return DenseSpec(weights, settings["out_features"], bool(settings.get("bias", True)), activation)


def _refuse_unless_neutral(settings: Mapping[str, Any], neutral_values: Mapping[str, object]) -> None:
    for key, neutral in neutral_values.items():
        if settings.get(key) and settings[key] != neutral:
            raise InputError(f"{key} is {settings[key]!r}, which is not supported. Use another model.")


def _read_size(settings: Mapping[str, Any], key: str) -> int | None:
    size: int | None = settings.get(key)
    if size is not None:
        check_integer(key, size, 1)
    return size


def _read_optional(path: Path) -> dict[str, Any]:
    return read_json(path) if path.is_file() else {}


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Has an error within the block name the file, if it does not already."""
    try:
        yield
    except InputError as error:
        if str(path) in str(error):
            raise
        raise InputError(f"in {path}, {error}") from None
