"""From a name to a model that is ready to run. Song code is imported only for a song model."""

import time
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

from orbitquant.errors import FallbackWarning, InputError
from orbitquant.formats.checkpoint import ACTIVATIONS, ActivationFormat
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.runtime.embed.encoder import EncoderNetwork
from orbitquant.runtime.embed.model import EmbeddingModel
from orbitquant.runtime.embed.network import DecoderNetwork
from orbitquant.runtime.embed.texts import EmbeddingTexts
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.quantize.additions import with_draft_head
from orbitquant.runtime.quantize.job import QuantizeJob
from orbitquant.runtime.store.cache import quantized_copy
from orbitquant.runtime.store.cached_tower import seeing_as
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.folder import ModelFolder, refuse_songs, refuse_text
from orbitquant.runtime.store.loaded_model import LoadedModel
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.store.placement import (
    Placement,
    cache_type,
    check_expanded_size,
    choose_device,
    missing_kernels,
    place,
)
from orbitquant.runtime.store.room import Needs, Plan
from orbitquant.runtime.store.sources import open_model
from orbitquant.runtime.support.declarations import function_with_keywords
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.support.torch_state import long_torch_job
from orbitquant.runtime.text.model import TextModel
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.text.tokens.draft_check import check_draft
from orbitquant.runtime.vision.tower import VisionTower

if TYPE_CHECKING:
    from orbitquant.runtime.song.model import SongModel
    from orbitquant.runtime.song.source import SongSource

Model = TypeVar("Model", bound=LoadedModel | EmbeddingModel)


@function_with_keywords(LoadOptions)
def load(path_or_hub_id: str | Path, options: LoadOptions) -> "TextModel | SongModel | EmbeddingModel":
    """Loads a model from a folder or the Hugging Face hub. An unquantized one is quantized once, and cached.

    A mistake raises InputError.
    """
    return load_model(path_or_hub_id, options)


def load_model(
    name: str | Path, options: LoadOptions, *, update: bool = False
) -> "TextModel | SongModel | EmbeddingModel":
    """Loads a model of any kind. With `update`, a hub model is first brought to its latest commit."""
    began = time.perf_counter()
    folder = open_model(name, options, update=update)
    if folder.embeds:
        return load_embedding_folder(folder, options, began)
    if not folder.makes_songs:
        return load_text_folder(folder, options, began, open_draft(folder, options))
    from orbitquant.runtime.song.source import SongSource

    return load_song_source(SongSource(folder, options), began)


def load_text_model(name: str | Path, options: LoadOptions) -> TextModel:
    """Loads a text model. One of another kind is refused before any of its weights are read."""
    began = time.perf_counter()
    folder = open_model(name, options, embeds=False)
    if folder.makes_songs:
        refuse_text(folder.name)
    return load_text_folder(folder, options, began, open_draft(folder, options))


def load_song_source(source: "SongSource", began: float) -> "SongModel":
    """Loads a song model that has been opened. `began` is the perf_counter from before that."""
    from orbitquant.runtime.song.model import SongModel

    def make() -> SongModel:
        return SongModel(place_model(source.folder, source.options), source)

    return _make_ready(make, source.folder, source.options, began)


def open_draft(folder: ModelFolder, options: LoadOptions) -> ModelFolder | None:
    """Opens and checks a text model's draft model, if the options name one."""
    if options.draft_model is None or not options.speculation:
        return None
    draft = open_model(options.draft_model, _draft_options(options), embeds=False, drafts=True)
    check_draft(draft, folder, missing_kernels(draft.architecture, _activations(draft, None)))
    return draft


def load_text_folder(
    folder: ModelFolder, options: LoadOptions, began: float, draft: ModelFolder | None, prompter: Prompter | None = None
) -> TextModel:
    """Loads a text model that has been opened. It downloads nothing, and uses the `prompter` if there is one."""
    if options.vae is not None:
        refuse_songs(folder.name)

    def make() -> TextModel:
        placed = place_model(folder, options)
        if placed.folder.blindness is None:
            placed = replace(placed, tower=VisionTower(placed.folder, placed.loader.backend, placed.options))
        placed_draft = place_draft(draft, placed) if draft else None
        return TextModel(placed, placed_draft, prompter)

    return _make_ready(make, folder, options, began)


def _draft_options(options: LoadOptions) -> LoadOptions:
    """A draft runs as it was saved, or with the default recipe, since its quality affects only the speed."""
    return replace(options, revision=None, adapter=None, recipe=None, max_length=None, full_head=None)


def place_draft(draft: ModelFolder, target: PlacedModel) -> PlacedModel | None:
    """Settles the weights of a model's draft model or assistant. None if the model's back end cannot use one."""
    if not target.engine_options.speculation:
        warnings.warn("the torch back end does not speculate, so the draft model is not used.", stacklevel=1)
        return None
    placed = place_model(draft, replace(_draft_options(target.options), backend=target.loader.backend, kv=target.kv))
    draft.pin()
    return replace(placed, is_draft=True)


def load_embedding_folder(folder: ModelFolder, options: LoadOptions, began: float) -> EmbeddingModel:
    """Loads an embedding model that has been opened. The options that serve only generating are passed over."""
    texts = EmbeddingTexts(folder, options.max_length)

    def make_encoder() -> EmbeddingModel:
        device = choose_device(str(options.device))
        network = EncoderNetwork(folder, device, options.threads)
        entry = _catalog_entry(folder, folder, options)
        entry.record()
        return EmbeddingModel(folder, texts, network, entry)

    def make_decoder() -> EmbeddingModel:
        only_prefill = replace(
            options, max_length=None, prompt_cache=False, disk_cache=0, speculation=False, full_head=True
        )
        placed = place_model(folder, only_prefill)
        return EmbeddingModel(folder, texts, DecoderNetwork(placed, texts.max_length), placed.entry)

    make = make_encoder if folder.architecture.is_encoder else make_decoder
    return _make_ready(make, folder, options, began)


def _make_ready(make: Callable[[], Model], folder: ModelFolder, options: LoadOptions, began: float) -> Model:
    """Has `make` load a model, and warms it up. Its commit has then proved to work, and is pinned."""
    with long_torch_job(options.threads):
        model = make()
        model.warm_up()
    folder.pin()
    model.load_s = time.perf_counter() - began
    return model


def plan_placement(source: ModelFolder, options: LoadOptions) -> tuple[Placement, ActivationFormat | None]:
    """The back end that a model would run on and its format of activations, or a refusal. No weights are read."""
    context = source.architecture.context
    if options.max_length is not None and options.max_length > context:
        raise InputError(f"max_length is {options.max_length}, but this model has {context} positions. Ask for fewer.")
    activations = _activations(source, options.recipe)
    placement = place(options, missing_kernels(source.architecture, activations))
    cache_type(options, placement.backend, quantized=activations is not None)  # It refuses one that cannot run.
    if activations:
        check_expanded_size(source.architecture, placement, options)
    return placement, activations


def place_model(source: ModelFolder, options: LoadOptions) -> PlacedModel:
    """Settles the back end and the weights, quantizing them if need be. Every refusal comes before that."""
    placement, activations = plan_placement(source, options)
    options = replace(options, kv=cache_type(options, placement.backend, quantized=activations is not None))
    if placement.fallbacks:
        message = f"running on the slow torch back end: {'; '.join(placement.fallbacks)}."
        warnings.warn(message, FallbackWarning, stacklevel=8)

    folder = source
    if activations and not source.quantized:
        job = _quantize_job(source, options.recipe or source.default_recipe, options)
        needs = Needs(source.architecture, Plan(source.name, job.recipe, options), source.tower_bytes)
        folder = quantized_copy(source, job.recipe, job.calibration, job.write_files, needs.check)
        folder = seeing_as(folder, source)
        release_unused_memory(placement.backend.device)  # What quantizing has freed would otherwise stay with us.
    is_cached_copy = source.stands_in or folder is not source
    if is_cached_copy and options.speculation and placement.backend.name != "torch":
        folder = with_draft_head(folder, source, options)
    loader = Loader(folder.checkpoint, placement.backend, activations or ACTIVATIONS["none"], options.fuse_rms_quant)
    entry = _catalog_entry(source, folder, options)
    entry.record()
    return PlacedModel(source.name, folder, loader, options, placement.fallbacks, entry)


def planned_cache_type(source: ModelFolder, options: LoadOptions) -> str:
    """The type of the cache that a load on this machine would use. No weights are read."""
    if options.kv is not None:
        return options.kv
    activations = _activations(source, options.recipe)
    backend = place(options, missing_kernels(source.architecture, activations)).backend
    return cache_type(options, backend, quantized=activations is not None)


def _catalog_entry(source: ModelFolder, running: ModelFolder, options: LoadOptions) -> Entry:
    """What `orbitquant list` shows for a model. `running` is the source itself, or its cached copy."""
    calibration = source.identity(options)["calibration"]
    return Entry(
        source.name,
        source.adapter.name if source.adapter else None,
        source.base.commit,
        running.checkpoint.recipe,
        calibration,
        copy=running.path.name if calibration else None,
        source=str(source.path) if source.base.commit and not source.stands_in else None,
        adapter_commit=source.adapter.commit if source.adapter else None,
    )


def _quantize_job(source: ModelFolder, recipe: str, options: LoadOptions) -> QuantizeJob:
    if not source.makes_songs:
        return QuantizeJob(source, recipe, options.calibration, options)
    from orbitquant.runtime.song.job import SongQuantizeJob

    return SongQuantizeJob(source, recipe, options.calibration, options)


def _activations(source: ModelFolder, recipe: str | None) -> ActivationFormat | None:
    """How the inputs of quantized weights are prepared; None if the weights stay unquantized."""
    if not source.quantized:
        if recipe == "none":
            return None
        return ACTIVATIONS[recipe or source.default_recipe]
    stored = source.checkpoint
    if recipe is None or recipe == stored.recipe:
        return stored.activations
    lacks_bits = recipe == "w8" and not stored.recipe.startswith("w8")
    lacks_codebooks = recipe == "w4a4" and stored.recipe == "w8"
    if lacks_bits or lacks_codebooks:
        raise InputError(
            f"{source.name} holds {stored.recipe} weights, which cannot run as {recipe}. "
            "Leave out --recipe, or start from the unquantized model."
        )
    return ACTIVATIONS[recipe]
