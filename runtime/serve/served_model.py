"""What the server knows of a model while that is not loaded: its tokenizer, its context and its need for memory."""

import gc
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch

from orbitquant.errors import InputError
from orbitquant.formats.manifest import is_ngram_file
from orbitquant.kernels.graph import release_unused_memory
from orbitquant.runtime.embed.model import EmbeddingModel
from orbitquant.runtime.embed.texts import embedding_max_length
from orbitquant.runtime.engine.budget import default_max_length, spare_bytes
from orbitquant.runtime.engine.footprint import Footprint, weight_bytes
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.load import load_embedding_folder, load_text_folder, open_draft, plan_placement
from orbitquant.runtime.store.folder import ModelFolder, refuse_text
from orbitquant.runtime.store.placement import cache_type, choose_device
from orbitquant.runtime.store.sizes import stored_bytes
from orbitquant.runtime.store.sources import open_model
from orbitquant.runtime.support.options import LoadOptions, default_bits
from orbitquant.runtime.text.model import TextModel
from orbitquant.runtime.text.prompts import Prompter
from orbitquant.runtime.vision.memory import tower_working_bytes

AnyModel = TextModel | EmbeddingModel


@dataclass(frozen=True)
class MemoryNeed:
    """An estimate of the memory that a model and any draft model will take on a device."""

    device: torch.device
    weight_bytes: int = 0
    footprints: Sequence[Footprint] = ()

    def fits(self, length: int) -> bool:
        """Whether the model could be loaded now, and run a sequence of this length."""
        running_bytes = sum(footprint.total_bytes(length) for footprint in self.footprints)
        return self.weight_bytes + running_bytes <= spare_bytes(self.device)

    def length_that_fits(self, context: int) -> int:
        """The longest sequence, of up to `context` positions, that the model could run if it were loaded now."""
        return default_max_length(self.footprints, self.device, context, unloaded_bytes=self.weight_bytes)


@dataclass(frozen=True, eq=False)
class ServedModel:
    """A model whose files are on this machine and have been checked. It can be loaded any number of times."""

    name: str  # Under which the server lists it.
    max_length: int
    prompter: Prompter | None  # None for an embedding model.
    memory: MemoryNeed
    load: Callable[[], AnyModel]  # It may take minutes, but downloads nothing.

    @property
    def embeds(self) -> bool:
        return self.prompter is None

    def unload(self, model: AnyModel) -> None:
        """Closes what `load` has returned, and hands its memory back to the system."""
        model.close()
        self.release_memory()

    def release_memory(self) -> None:
        """Frees the tensors that only cycles of references still hold."""
        gc.collect()
        release_unused_memory(self.memory.device)


def open_served_model(model: str, name: str, options: LoadOptions, *, caps_length: bool) -> ServedModel:
    """Downloads and checks a model's files, without reading its weights.

    With `caps_length`, a max_length beyond the model's own is lowered to that, rather than refused.
    """
    folder = open_model(model, options)
    if folder.makes_songs:
        refuse_text(folder.name)
    if folder.embeds:
        return _embedding_model(folder, name, options)
    if caps_length and options.max_length:
        options = replace(options, max_length=min(options.max_length, folder.architecture.context))
    return _text_model(folder, name, options)


def _text_model(folder: ModelFolder, name: str, options: LoadOptions) -> ServedModel:
    prompter = Prompter(folder)
    prompter.require_tokenizer()
    draft = open_draft(folder, options)
    memory = _memory_need(folder, options)
    if draft:
        draft_memory = _memory_need(draft, replace(options, recipe=None, max_length=None))
        both_weights = memory.weight_bytes + draft_memory.weight_bytes
        memory = MemoryNeed(memory.device, both_weights, [*memory.footprints, *draft_memory.footprints])

    # Clients plan with the context that they were told, so it must not depend on what else is loaded later.
    max_length = options.max_length or memory.length_that_fits(folder.architecture.context)

    def load() -> TextModel:
        _check_unchanged(folder)
        return load_text_folder(folder, replace(options, max_length=max_length), time.perf_counter(), draft, prompter)

    return ServedModel(name, max_length, prompter, memory, load)


def _embedding_model(folder: ModelFolder, name: str, options: LoadOptions) -> ServedModel:
    max_length = embedding_max_length(folder)
    if folder.architecture.is_encoder:
        memory = MemoryNeed(choose_device(options.device), _file_bytes(folder))
    else:
        memory = _memory_need(folder, replace(options, max_length=None))
        max_length = memory.length_that_fits(max_length)
    if options.max_length:
        max_length = min(max_length, options.max_length)

    def load() -> EmbeddingModel:
        _check_unchanged(folder)
        return load_embedding_folder(folder, replace(options, max_length=max_length), time.perf_counter())

    return ServedModel(name, max_length, None, memory, load)


def _check_unchanged(folder: ModelFolder) -> None:
    """Refuses files that the tokenizer and the context, which were read at the start, may no longer belong to."""
    try:
        folder.check_unchanged()
    except InputError:
        raise InputError("its files have changed since the server started. Start the server again.") from None


def _memory_need(folder: ModelFolder, options: LoadOptions) -> MemoryNeed:
    """Estimates the memory of a model that runs on the engine. It refuses the options that a load would refuse."""
    placement, activations = plan_placement(folder, options)
    backend = placement.backend
    is_quantized = activations is not None
    if backend.name == "torch" or not is_quantized:
        float_bits = 8 * backend.dtype.itemsize
        weights = weight_bytes(folder.architecture, float_bits, float_bits)
    elif folder.quantized:
        weights = _file_bytes(folder)
    else:
        recipe = options.recipe or folder.default_recipe
        weights = stored_bytes(folder.architecture, recipe, default_bits(options.calibration))
    if folder.architecture.is_assistant:  # It works within its model's cache and steps.
        return MemoryNeed(backend.device, weights)
    engine_options = EngineOptions.of(options, backend, cache_type(options, backend, quantized=is_quantized))
    tower_bytes = tower_working_bytes(folder, backend, quantized=is_quantized)
    footprint = Footprint.of(
        folder.architecture, backend, engine_options.cache_dtype, quantized=is_quantized, tower_bytes=tower_bytes
    )
    return MemoryNeed(backend.device, weights, [footprint])


def _file_bytes(folder: ModelFolder) -> int:
    """The size of the weight files that are loaded. An n-gram table stays on disk."""
    return sum(path.stat().st_size for path in folder.checkpoint.files.paths if not is_ngram_file(path.name))
