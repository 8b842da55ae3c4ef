"""Converts a cached copy of format version 2 to the present format. The weights keep every bit."""

import hashlib
import json
import shutil
from dataclasses import dataclass
from pathlib import Path

from orbitquant.errors import InputError
from orbitquant.files import read_json, sha256
from orbitquant.formats.checkpoint_writer import CheckpointWriter
from orbitquant.formats.quantized_format import QuantizedCheckpoint
from orbitquant.runtime.store.companions import companion_names, with_adapter_companions
from orbitquant.runtime.store.folder import ModelFolder, adapter_digests
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.store.stacking import write_weights

# The files that such a copy's key covers after the weights, in its order.
_TOKENIZER_FILES = (
    *("chat_template.jinja", "chat_template.json", "tokenizer.json", "tokenizer_config.json"),
    *("special_tokens_map.json", "added_tokens.json", "tokenizer.model", "vocab.json", "merges.txt"),
)
_BASE_FILES = ("config.json", "generation_config.json", *_TOKENIZER_FILES, "qwen.tiktoken")
_ADAPTER_FILES = ("adapter_config.json", "adapter_model.safetensors", "generation_config.json", *_TOKENIZER_FILES)


@dataclass(frozen=True)
class _Companion:
    """Where a companion file comes from, and what it must hold."""

    repository: Repository
    sha256: str


def earlier_digests(digests: dict[str, str]) -> dict[str, str]:
    """Those of a source's digests that a release with format version 2 took, in its order."""
    weights = [name for name in digests if not name.startswith("adapter/") and not companion_names([name])]
    names = [*weights, *_BASE_FILES, *(f"adapter/{name}" for name in _ADAPTER_FILES)]
    return {name: digests[name] for name in names if name in digests}


def earlier_key(digests: dict[str, str], recipe: str, calibration: str, quantizer_version: int) -> str:
    """The hash in the name of the folder that a release with format version 2 made for this source."""
    content = [earlier_digests(digests), recipe, calibration, quantizer_version]
    return hashlib.sha256(json.dumps(content).encode()).hexdigest()[:16]


def is_worth_converting(copy: Path, calibration: str) -> bool:
    """Whether a copy is as good as a new one. Gemma 4 was calibrated without the BOS token on which it depends."""
    try:
        model_type = str(read_json(copy / "config.json").get("model_type"))
    except InputError:
        return False
    return calibration == "none" or not model_type.startswith("gemma4")


def has_all_companions(copy: ModelFolder, base: Repository, adapter: Repository | None) -> bool:
    """Whether a copy holds its source's configs, tokenizer and templates, and so can run unconverted."""
    held = copy.companions()
    wanted = _source_companions(base, adapter)
    return all(name in held and sha256(held[name]) == companion.sha256 for name, companion in wanted.items())


def convert(copy: ModelFolder, base: Repository, adapter: Repository | None, target: Path) -> None:
    """Writes the copy into an empty folder, with any templates and vocabularies of its source that it lacks."""
    for name, companion in _source_companions(base, adapter).items():
        path = copy.path / name
        if not path.is_file() or sha256(path) != companion.sha256:
            path = companion.repository.fetch([name]) / name
        (target / name).parent.mkdir(exist_ok=True)
        shutil.copyfile(path, target / name)
        if sha256(target / name) != companion.sha256:
            raise InputError(f"{path} changed while it was being read. Try again once it is saved.")

    checkpoint = copy.checkpoint
    assert isinstance(checkpoint, QuantizedCheckpoint)
    writer = CheckpointWriter(target, file_mode=0o600)
    weights = ((linear, checkpoint.weight(linear)) for linear in copy.architecture.linears())
    write_weights(writer, copy.architecture, weights)
    for name in copy.architecture.shapes():
        writer.add_tensor(name, checkpoint.tensor(name))
    writer.finish(checkpoint.manifest | {"makes": copy.makes, "files": {}})


def _source_companions(base: Repository, adapter: Repository | None) -> dict[str, _Companion]:
    def among(repository: Repository, digests: dict[str, str]) -> dict[str, _Companion]:
        return {name: _Companion(repository, digests[name]) for name in companion_names(digests)}

    companions = among(base, base.facts["model"])
    if adapter is None:
        return companions
    return with_adapter_companions(companions, among(adapter, adapter_digests(adapter)))
