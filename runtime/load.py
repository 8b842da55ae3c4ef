"""From a name to a model that is ready to run."""

import time
import warnings
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import TypeVar

from orbitquant.checkpoint import ACTIVATIONS, ActivationFormat
from orbitquant.errors import FallbackWarning, InputError
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.song.model import SongModel
from orbitquant.runtime.song.source import SongSource, refuse_text
from orbitquant.runtime.store.cache import quantized_on_first_use
from orbitquant.runtime.store.folder import ModelFolder, open_folder
from orbitquant.runtime.store.placed_model import PlacedModel
from orbitquant.runtime.store.placement import missing_kernels, place, torch_threads
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import Model

AnyModel = TypeVar("AnyModel", bound=Model)


def load(
    path_or_hub_id: str | Path,
    *,
    profile: str = "fast",
    recipe: str | None = None,
    calibration: str = "quick",
    kv: str = "bf16",
    attention: str = "ordered",
    device: str = "auto",
    backend: str | Backend = "auto",
    dtype: str = "bf16",
    max_length: int | None = None,
    threads: int | None = None,
    graph: bool = True,
    fuse_rms_quant: bool = True,
    full_head: bool | None = None,
    vae: str | Path | None = None,
) -> Model:
    """Load a model from a folder or the Hugging Face hub. An unquantized one is quantized once, and cached.

    docs/reference.md describes each option. A mistake raises InputError.
    """
    options = LoadOptions(
        profile=profile,
        recipe=recipe,
        calibration=calibration,
        kv=kv,
        attention=attention,
        device=device,
        backend=backend,
        dtype=dtype,
        max_length=max_length,
        threads=threads,
        graph=graph,
        fuse_rms_quant=fuse_rms_quant,
        full_head=full_head,
    )
    return load_model(path_or_hub_id, options, vae)


def load_model(name: str | Path, options: LoadOptions, vae: str | Path | None = None) -> Model:
    began, folder = time.perf_counter(), open_folder(name)
    if folder.makes_songs or vae is not None:
        return load_song_source(SongSource(folder, options, vae), began)
    return load_text_folder(folder, options, began)


def load_text_folder(folder: ModelFolder, options: LoadOptions, began: float) -> Model:
    """`began` is the perf_counter from before the folder was opened."""
    if folder.makes_songs:
        refuse_text(folder.name)
    return _ready(Model, folder, options, began)


def load_song_source(source: SongSource, began: float) -> SongModel:
    return _ready(partial(SongModel, source=source), source.folder, source.options, began)


def _ready(
    make: Callable[[PlacedModel], AnyModel], folder: ModelFolder, options: LoadOptions, began: float
) -> AnyModel:
    with torch_threads(options.threads):
        model = make(prepare(folder, options))
        model.warm_up()
    model.load_s = time.perf_counter() - began
    return model


def prepare(source: ModelFolder, options: LoadOptions) -> PlacedModel:
    """Settle the back end and the weights, quantizing them if need be. Every refusal comes before that."""
    context = source.architecture.context
    if options.max_length is not None and options.max_length > context:
        raise InputError(f"max_length is {options.max_length}, but this model has {context} positions. Ask for fewer.")
    activations = _activations(source, options.recipe)
    placement = place(options, missing_kernels(source.architecture, activations))
    if placement.fallbacks:
        message = f"running on the slow torch back end: {'; '.join(placement.fallbacks)}."
        warnings.warn(message, FallbackWarning, stacklevel=6)

    folder = source
    if activations and not source.quantized:
        folder = quantized_on_first_use(source, options.recipe or "w4a8", options.calibration, options)
    loader = Loader(folder.checkpoint, placement.backend, activations or ACTIVATIONS["none"], options.fuse_rms_quant)
    return PlacedModel(source.name, folder, loader, options, placement.fallbacks)


def _activations(source: ModelFolder, recipe: str | None) -> ActivationFormat | None:
    """How the inputs of quantized weights are prepared; None if the weights stay unquantized."""
    if not source.quantized:
        return None if recipe == "none" else ACTIVATIONS[recipe or "w4a8"]
    stored = source.checkpoint
    if recipe is None or recipe == stored.recipe:
        return stored.activations
    if (recipe == "w8" and not stored.recipe.startswith("w8")) or (recipe, stored.recipe) == ("w4a4", "w8"):
        raise InputError(
            f"{source.name} holds {stored.recipe} weights, which cannot run as {recipe}. "
            "Leave out --recipe, or start from the unquantized model."
        )
    return ACTIVATIONS[recipe]
