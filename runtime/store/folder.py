"""A model's folder, opened and checked."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.files import FileStamp, file_stamp
from orbitquant.formats.checkpoint import Checkpoint
from orbitquant.formats.lora import ADAPTER_CONFIG, ADAPTER_WEIGHTS
from orbitquant.formats.quantized_format import QuantizedCheckpoint
from orbitquant.notes import remembered_sha256
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.store.companions import (
    PREPROCESSOR_CONFIG,
    comes_with_adapter,
    companion_names,
    deciding_names,
    find_companions,
    with_adapter_companions,
)
from orbitquant.runtime.store.embedder_files import EmbedderSpec, is_embedder
from orbitquant.runtime.store.image_configs import ImageConfigs
from orbitquant.runtime.store.repository import Repository
from orbitquant.runtime.store.tower_weights import TowerWeights
from orbitquant.runtime.support.options import DEFAULT_RECIPE, LoadOptions
from orbitquant.runtime.support.progress import Pace

PACKED_VAE = "vae.safetensors"
# Vectors are stored, and compared with others for a long time. And a prefill gains little speed from fewer bits.
_EMBEDDER_RECIPE = "w8"


@dataclass(frozen=True)
class ModelFolder:
    """A model's config, architecture and stored weights, with the repositories that they came from."""

    name: str  # The hub id, or the absolute path.
    path: Path
    settings: dict[str, Any]  # config.json
    architecture: Architecture
    checkpoint: Checkpoint
    base: Repository
    adapter: Repository | None = None
    stands_in: bool = False  # It is the cached, quantized copy of `base` and `adapter`, which were not opened.
    stamps: Mapping[Path, FileStamp | None] = field(default_factory=dict)  # Of its files, from before they were read.
    embedder: EmbedderSpec | None = None
    tower: TowerWeights | None = None
    tower_problem: str | None = None  # Why it lacks the vision tower that its config describes, and the way out.
    image_configs: ImageConfigs = field(default_factory=ImageConfigs)  # A cached copy runs with its source's.

    @property
    def quantized(self) -> bool:
        return self.checkpoint.recipe != "none"

    @property
    def makes(self) -> str:
        """What the weights generate, as a manifest states it. An embedding model's are those of a text model."""
        return "songs" if self.makes_songs else "text"

    @property
    def makes_songs(self) -> bool:
        return self.architecture.makes_songs

    @property
    def embeds(self) -> bool:
        """Whether it is an embedding model, which generates nothing."""
        return self.embedder is not None

    @property
    def default_recipe(self) -> str:
        """The recipe with which the model is quantized on first use, unless another is asked for."""
        return default_recipe(self.base, self.adapter)

    @property
    def has_tower(self) -> bool:
        return self.tower is not None

    @property
    def tower_bytes(self) -> int:
        """The size of the vision tower's tensors, with its projector's, as `tower_tensor` returns them."""
        return self.tower.nbytes if self.tower else 0

    def tower_tensor_names(self) -> list[str]:
        """The source's names for the tensors of the vision tower and its projector, less any leading `model.`."""
        return self.tower.names if self.tower else []

    def tower_tensor(self, name: str) -> Tensor:
        """Reads one of those tensors, with any adapter merged in. Raises InputError if its file is damaged."""
        assert self.tower
        return self.tower.read(name)

    @property
    def blindness(self) -> str | None:
        """Why the model cannot see images, and the way out. None if it can."""
        if self.tower is None:
            return self.tower_problem or f"{self.name} has no vision tower. Use a model that has one, such as Qwen3-VL."
        if self.image_configs.problem:
            return self.image_configs.problem
        if self.image_configs.image_processor is None:
            return f"{self.name} has no {PREPROCESSOR_CONFIG}. Add that of the model that it was made from."
        return None

    def companions(self) -> dict[str, Path]:
        """The files besides the weights, by relative path."""
        paths = find_companions(self.path)
        if self.adapter and not self.stands_in:
            paths = with_adapter_companions(paths, _adapter_companions(self.adapter))
        return paths

    @cached_property
    def digests(self) -> dict[str, str]:
        """The SHA-256 of each file that the user's model is made of, by relative path."""
        if not self.stands_in:
            companions = find_companions(self.path)
            paths = {path.name: path for path in self.checkpoint.files.paths}
            paths |= {name: companions[name] for name in deciding_names(companions)}
            self.base.facts["model"] = _hash_files(paths)
            if isinstance(self.checkpoint, QuantizedCheckpoint):  # Its tower is held to these before it is read.
                self.base.facts["model"] |= self.checkpoint.tower_digests
        return source_digests(self.base, self.adapter)

    def read_digests(self) -> dict[str, str]:
        """Hashes the files into the repositories' facts. Raises InputError if one has changed since it was opened."""
        digests = self.digests
        self.check_unchanged()
        return digests

    def check_unchanged(self) -> None:
        """Raises InputError if any of the model's files was written to since it was opened."""
        for path, stamp in self.stamps.items():
            if file_stamp(path) != stamp:
                raise InputError(f"{path} changed while it was being read. Try again once it is saved.")

    def identity(self, options: LoadOptions) -> dict[str, Any]:
        """All that decides which weights run under these options, with the defaults filled in."""
        if self.architecture.is_encoder:
            return {"files": self.digests, "recipe": "none", "calibration": None}
        came_quantized = self.quantized and not self.stands_in
        if came_quantized:
            return {"files": self.digests, "recipe": options.recipe or self.checkpoint.recipe, "calibration": None}
        recipe = options.recipe or self.default_recipe
        calibration = None if recipe == "none" else options.calibration
        return {"files": self.digests, "recipe": recipe, "calibration": calibration}

    def pin(self) -> None:
        """Remembers the commits that it came from, with their digests, so that it opens without the hub next time."""
        if not self.digests:  # Reading them puts them among the facts that are pinned.
            return
        self.base.pin()
        if self.adapter:
            self.adapter.pin()


def _hash_files(paths: Mapping[str, Path]) -> dict[str, str]:
    """Each file's SHA-256. The first time that takes minutes for a large model, and then tells the time left."""
    sizes = {name: path.stat().st_size for name, path in paths.items()}
    pace = Pace("Hashing the source", sum(sizes.values()))
    digests = {}
    for name, path in paths.items():
        digests[name] = remembered_sha256(path)
        pace.advance(sizes[name])
        pace.report()
    return digests


def embedder_repository(base: Repository, adapter: Repository | None) -> Repository | None:
    """The repository that has the files of sentence-transformers, or None if the model is no embedding model."""
    if adapter and is_embedder(adapter):
        return adapter
    return base if is_embedder(base) else None


def default_recipe(base: Repository, adapter: Repository | None) -> str:
    return _EMBEDDER_RECIPE if embedder_repository(base, adapter) else DEFAULT_RECIPE


def source_digests(base: Repository, adapter: Repository | None) -> dict[str, str]:
    """The digests of a base that has been opened, now or at an earlier run, and of its adapter."""
    digests = dict(base.facts["model"])
    if adapter:
        digests |= {f"adapter/{name}": digest for name, digest in adapter_digests(adapter).items()}
    return digests


def adapter_digests(adapter: Repository) -> dict[str, str]:
    """The SHA-256 of each of an adapter's files, by relative path. They are kept among its facts."""
    if "adapter" not in adapter.facts:
        folder = fetch_adapter(adapter)
        paths = {name: folder / name for name in (ADAPTER_CONFIG, ADAPTER_WEIGHTS) if (folder / name).is_file()}
        companions = _adapter_companions(adapter)
        paths |= {name: companions[name] for name in deciding_names(companions)}
        adapter.facts["adapter"] = {name: remembered_sha256(path) for name, path in paths.items()}
    return dict(adapter.facts["adapter"])


def complete_digests(base: Repository, adapter: Repository | None) -> None:
    """Adds the digests of companion files that the release which pinned these commits did not know."""
    _add_missing_digests(base, base.facts["model"], deciding_names(base.files))
    if adapter and "adapter" in adapter.facts:
        names = list(filter(comes_with_adapter, deciding_names(adapter.files)))
        _add_missing_digests(adapter, adapter.facts["adapter"], names)


def _add_missing_digests(repository: Repository, digests: dict[str, str], names: list[str]) -> None:
    for name in names:
        if name not in digests:
            digests[name] = remembered_sha256(repository.fetch([name]) / name)


def fetch_adapter(adapter: Repository) -> Path:
    """An adapter's folder, with its weights and its companion files downloaded."""
    return adapter.fetch([ADAPTER_CONFIG, ADAPTER_WEIGHTS, *filter(comes_with_adapter, companion_names(adapter.files))])


def _adapter_companions(adapter: Repository) -> dict[str, Path]:
    paths = find_companions(fetch_adapter(adapter))
    return {name: path for name, path in paths.items() if comes_with_adapter(name)}


def refuse_songs(name: str) -> NoReturn:
    """Raises the error for a text model that is asked for a song."""
    raise InputError(f"{name} is a text model and makes no songs. Use a YuE2 model, such as m-a-p/YuE2-3B.")


def refuse_text(name: str) -> NoReturn:
    """Raises the error for a song model that is asked for text."""
    raise InputError(f"{name} makes songs, not text. Give `generate` --style and --lyrics-file, or call generate_song.")


def refuse_embeddings(name: str) -> NoReturn:
    """Raises the error for a model that is asked for vectors, and is no embedding model."""
    raise InputError(
        f"{name} is not an embedding model. Use one that sentence-transformers has saved, "
        "such as sentence-transformers/all-MiniLM-L6-v2."
    )


def refuse_assistant(name: str) -> NoReturn:
    """Raises the error for an assistant that is asked to stand alone."""
    raise InputError(f"{name} is an assistant, which only drafts for a Gemma 4 model. Name it with --draft-model.")


def refuse_generating(name: str) -> NoReturn:
    """Raises the error for an embedding model that is asked to generate."""
    raise InputError(
        f"{name} is an embedding model and generates nothing. "
        "Call embed, post to /v1/embeddings, or give `batch` lines with an input."
    )
