"""A model whose weights and back end are settled, but not yet loaded."""

from dataclasses import dataclass
from functools import cached_property

from orbitquant.kernels.candidates import CANDIDATE_TILES
from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.runtime.engine.decoder import DecodeOptions
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.projection import Loader
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.options import LoadOptions

LONGEST_DEFAULT_TEXT = 8192


@dataclass(frozen=True)
class PlacedModel:
    name: str  # As the user knows it; `folder` may be its quantized copy in the cache.
    folder: ModelFolder
    loader: Loader
    options: LoadOptions
    known_fallbacks: tuple[str, ...]

    @property
    def fallbacks(self) -> list[str]:
        """A GPU may learn only by trying that its many-row products fall back to BF16."""
        return list(dict.fromkeys([*self.known_fallbacks, *self.loader.backend.fallbacks]))

    @cached_property
    def decoding(self) -> DecodeOptions:
        return self.options.decoding(self.loader.backend)

    @property
    def selects_logits(self) -> bool:
        """By default on the native kernels under --fast, if it skips most of the head."""
        if self.options.full_head is not None:
            return not self.options.full_head
        large = self.folder.architecture.vocabulary >= 4 * CANDIDATE_TILES * TILE_ROWS
        return large and self.loader.backend.prefers_selected_head and self.options.profile == "fast"

    def network(self, default_length: int = LONGEST_DEFAULT_TEXT) -> Network:
        architecture = self.folder.architecture
        max_length = self.options.max_length or min(architecture.context, default_length)
        return Network(architecture, self.loader, max_length, selective_head=self.selects_logits)
