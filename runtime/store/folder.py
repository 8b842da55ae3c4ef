"""Finds a model's folder, and checks every tensor's name, type and shape before any is read."""

import re
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

import torch

from orbitquant.checkpoint import Checkpoint
from orbitquant.errors import InputError, one_line
from orbitquant.files import read_json, remembered_sha256
from orbitquant.quantized_format import MANIFEST, QuantizedCheckpoint
from orbitquant.runtime.families import describe
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.tensor_files import TensorFiles, transformers_files
from orbitquant.upstream import RELEASE_MANIFEST, UpstreamCheckpoint, open_release

# What a model needs besides its weights. No code and no pickles.
COMPANION_FILES = (
    *("config.json", "generation_config.json", "chat_template.jinja", "chat_template.json"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    *("tokenizer.model", "vocab.json", "merges.txt", "qwen.tiktoken"),
)
PACKED_VAE = "vae.safetensors"
_PUBLISHED_DIGESTS = "weights_manifest.json"
_WEIGHT_FILES = (
    *("model*.safetensors", "model.safetensors.index.json", _PUBLISHED_DIGESTS),
    *("weights-*.safetensors", PACKED_VAE, MANIFEST, RELEASE_MANIFEST),
)


@dataclass(frozen=True)
class ModelFolder:
    name: str  # The hub id, or the absolute path.
    path: Path
    settings: dict[str, Any]  # config.json
    architecture: Architecture
    checkpoint: Checkpoint
    attachments: tuple[Path, ...] = ()  # Files from elsewhere that a quantized copy is to hold too.

    @property
    def revision(self) -> str | None:
        return self.path.name if self.path.parent.name == "snapshots" else None

    @property
    def quantized(self) -> bool:
        return type(self.checkpoint) is not Checkpoint

    @property
    def makes_songs(self) -> bool:
        return bool(self.architecture.extra_layers)

    def companions(self) -> list[Path]:
        return [*(self.path / name for name in COMPANION_FILES if (self.path / name).is_file()), *self.attachments]


def refuse_songs(name: str) -> NoReturn:
    raise InputError(f"{name} is a text model and makes no songs. Use a YuE2 model, such as m-a-p/YuE2-3B.")


def refuse_text(name: str) -> NoReturn:
    raise InputError(f"{name} makes songs, not text. Give `generate` --style and --lyrics-file, or call generate_song.")


def locate(model: str | Path, patterns: tuple[str, ...] = COMPANION_FILES + _WEIGHT_FILES) -> Path:
    """The path of a local folder, or else of the hub's repository of that name, which it downloads."""
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class LateBar(tqdm):
        """A progress bar that appears after a second, so it stays hidden when all the files are there already."""

        def __init__(self, *arguments: Any, **settings: Any) -> None:
            super().__init__(*arguments, **settings | {"delay": 1})  # type: ignore[no-untyped-call]

    if (path := Path(model).expanduser()).is_dir():
        return path.resolve()
    if path.exists() or not isinstance(model, str) or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", model):
        raise InputError(f"{model} is not a folder. Name the folder that holds config.json, or a hub id like org/name.")
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), tqdm_class=LateBar))
    except Exception as error:  # The hub client passes on its HTTP library's errors too.
        raise InputError(
            f"{model} is not a folder, and the Hugging Face hub did not supply it ({one_line(error)}). "
            "Check the name, the connection and, for a gated model, `hf auth login`."
        ) from error


def check_published_digests(folder: Path, paths: list[Path]) -> None:
    """Checks files against the SHA-256 digests that YuE2's repositories publish, if the folder has that list."""
    if not (folder / _PUBLISHED_DIGESTS).is_file():
        return
    listed = read_json(folder / _PUBLISHED_DIGESTS).get("files")
    if not isinstance(listed, dict) or not all(isinstance(entry, dict) for entry in listed.values()):
        raise InputError(f"{folder / _PUBLISHED_DIGESTS} lists no files. Download the model again.")
    for path in paths:
        if path.name in listed and listed[path.name].get("sha256") != remembered_sha256(path):
            raise InputError(f"{path} does not match its SHA-256 in {_PUBLISHED_DIGESTS}. Download it again.")


def open_folder(model: str | Path) -> ModelFolder:
    path = locate(model)
    if (path / RELEASE_MANIFEST).is_file():
        locate(model, ("*.safetensors",))  # Its weight files can have any name.
    if not (path / "config.json").is_file():
        raise InputError(f"{path} has no config.json. Name a model's folder.")
    settings = read_json(path / "config.json")
    architecture = describe(settings)
    checkpoint = _open_checkpoint(path, settings, architecture)
    architecture = _untie_quantized_head(architecture, checkpoint)
    _check_tensors(architecture, checkpoint)
    name = str(path) if Path(model).expanduser().is_dir() else str(model)
    folder = ModelFolder(name, path, settings, architecture, checkpoint)
    if folder.makes_songs and not folder.quantized:
        check_published_digests(path, [*checkpoint.files.paths, *folder.companions()])
    return folder


def _open_checkpoint(path: Path, settings: dict[str, Any], architecture: Architecture) -> Checkpoint:
    if (path / MANIFEST).exists():
        return QuantizedCheckpoint(path)
    quantization = settings.get("quantization_config")
    if quantization is None and (path / RELEASE_MANIFEST).exists():
        return open_release(path, architecture.linears())
    method = quantization.get("quant_method") if isinstance(quantization, dict) else quantization
    if quantization is not None and method != "orbitquant":
        raise InputError(f"{path} is quantized with {method!r}, which is not read. Use the unquantized model.")
    files = TensorFiles(transformers_files(path), architecture.canonical_name)
    return UpstreamCheckpoint(files, quantization) if quantization else Checkpoint(files)


def _untie_quantized_head(architecture: Architecture, checkpoint: Checkpoint) -> Architecture:
    """Unties the head if the checkpoint has a quantized lm_head of its own.

    PyPI's orbitquant can quantize a tied head apart from its embedding, and leaves the config as it was.
    """
    own_head = replace(architecture.embedding, name="lm_head")
    if not (architecture.tied and checkpoint.is_quantized(own_head)):
        return architecture
    return replace(architecture, head=replace(architecture.head, linears=(own_head,)))


def _check_tensors(architecture: Architecture, checkpoint: Checkpoint) -> None:
    files = checkpoint.files
    used = {name for linear in architecture.linears() for name in checkpoint.require(linear)}
    used |= {files.require(name, shape) for name, shape in architecture.shapes().items()}
    if architecture.tied and "lm_head.weight" in files:
        if not torch.equal(files["lm_head.weight"], checkpoint.weight(architecture.embedding).data):
            raise InputError(
                "lm_head.weight differs from the embedding it is tied to. Set tie_word_embeddings to false."
            )
        used.add("lm_head.weight")
    if unknown := sorted(name for name in files.names - used if not re.fullmatch(architecture.ignored_tensors, name)):
        raise InputError(
            f"{files.paths[0].parent} holds {len(unknown)} tensor(s) that its config does not explain, "
            f"such as {unknown[0]}. Use the checkpoint with its own config."
        )
