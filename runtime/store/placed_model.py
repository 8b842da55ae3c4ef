"""A model whose weights and back end are settled, but not yet loaded."""

from dataclasses import dataclass
from functools import cached_property

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.candidates import CANDIDATE_TILES
from orbitquant.runtime.engine.budget import default_max_length
from orbitquant.runtime.engine.footprint import Footprint
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.families.architecture import Architecture
from orbitquant.runtime.network.draft_head import DraftHead
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.network.spans import Tower
from orbitquant.runtime.store.catalog import Entry
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.store.identity import model_identity
from orbitquant.runtime.store.placement import cache_type
from orbitquant.runtime.support.options import LoadOptions


@dataclass(frozen=True)
class PlacedModel:
    """The weights that will run, the loader that puts them on a back end, and the options for running them."""

    name: str  # As the user knows it; `folder` may be its quantized copy in the cache.
    folder: ModelFolder
    loader: Loader
    options: LoadOptions
    known_fallbacks: tuple[str, ...]
    entry: Entry | None = None  # What the cache lists for it.
    is_draft: bool = False  # It drafts tokens for another model.
    tower: Tower | None = None  # Only a text model that sees has one.

    @property
    def fallbacks(self) -> list[str]:
        """Why ops run on torch. The list can grow, since a GPU learns only by trying that Triton fails."""
        return list(dict.fromkeys([*self.known_fallbacks, *self.loader.backend.fallbacks]))

    @property
    def kv(self) -> str:
        """The type of the cache that it runs with."""
        return cache_type(self.options, self.loader.backend, quantized=self.folder.quantized)

    @cached_property
    def engine_options(self) -> EngineOptions:
        return EngineOptions.of(self.options, self.loader.backend, self.kv)

    @property
    def architecture(self) -> Architecture:
        """What is loaded of the model. Its MTP layer is left out unless that can draft."""
        architecture = self.folder.architecture
        if self.engine_options.speculation and not self.is_draft:
            return architecture
        return architecture.without_draft_head()

    @property
    def selects_logits(self) -> bool:
        """Whether the selected head is used: by default on native kernels under --fast, if the head is large."""
        if self.options.full_head is not None:
            return not self.options.full_head
        is_large = self.folder.architecture.vocabulary >= 4 * CANDIDATE_TILES * TILE_ROWS
        return is_large and self.loader.backend.prefers_selected_head and self.options.profile == "fast"

    def length_that_fits(self, draft: "PlacedModel | None" = None) -> int:
        """The model's own number of positions, or as many as it can run in the memory that is free now."""
        dtype = self.engine_options.cache_dtype
        footprints = [
            Footprint.of(
                each.architecture,
                each.loader.backend,
                dtype,
                quantized=each.folder.quantized,
                tower_bytes=each.tower.working_bytes if each.tower else 0,
            )
            for each in filter(None, (self, draft))
        ]
        return default_max_length(footprints, self.loader.backend.device, self.folder.architecture.context)

    def load_network(self, max_length: int | None = None) -> Network:
        """Puts the weights on the back end. `max_length` replaces the option and its default.

        That default is the model's own length, within the memory that is free before the weights are loaded.
        """
        architecture = self.architecture
        max_length = max_length or self.options.max_length or self.length_that_fits()
        on_demand = not self.folder.makes_songs  # A song's stages also run the layers without the paged cache.
        network = Network(
            architecture, self.loader, max_length, selective_head=self.selects_logits, tables_on_demand=on_demand
        )
        network.tower = self.tower
        if architecture.draft_head:
            network.draft_head = DraftHead.of_model(architecture.draft_head, self.loader, network)
        if self.options.disk_cache and not self.folder.makes_songs:
            network.identity = model_identity(self.name, self.folder, self.loader, self.engine_options)
        return network

    def load_scheduler(self, draft: "PlacedModel | None" = None) -> Scheduler:
        """Loads a text model, with any draft model or assistant, and settles their max_length."""
        network = self.load_network()
        draft_network = None
        if draft and draft.folder.architecture.is_assistant:
            network.draft_head = DraftHead.of_assistant(draft.folder.architecture, draft.loader, network)
        elif draft:
            draft_network = draft.load_network(min(network.max_length, draft.folder.architecture.context))
        if self.options.max_length is None:  # Only now does the free memory show what the weights have left.
            fitting = self.length_that_fits(draft if draft_network else None)
            network.max_length = min(network.max_length, fitting)
            if draft_network:
                draft_network.max_length = min(draft_network.max_length, fitting)
        return Scheduler(network, self.engine_options, draft_network)
