"""The three sets of weights that a song passes through."""

import time
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from orbitquant.runtime.network.network import Network
from orbitquant.runtime.song.acoustic import AcousticNetwork
from orbitquant.runtime.song.protocol import CONTEXT
from orbitquant.runtime.song.source import SongSource
from orbitquant.runtime.song.vae import VaeDecoder
from orbitquant.runtime.store.placed_model import PlacedModel

Part = TypeVar("Part")


class StageWeights:
    """Each is loaded on first use. Under the memory profile, that drops the others: hold none across stages."""

    def __init__(self, placed: PlacedModel, source: SongSource) -> None:
        self._placed, self._source = placed, source
        self._loaded: dict[str, Any] = {}
        self.load_s = 0.0  # Spent on loading so far.

    def tokens(self) -> Network:
        placed = self._placed
        architecture, selective = placed.folder.architecture, placed.selects_logits
        return self._get("tokens", lambda: Network(architecture, placed.loader, CONTEXT, selective_head=selective))

    def acoustic(self) -> AcousticNetwork:
        return self._get("acoustic", lambda: AcousticNetwork(self._placed.folder, self._placed.loader))

    def vae(self) -> VaeDecoder:
        return self._get("vae", lambda: self._source.vae.load(self._placed.loader.backend.device))

    def _get(self, name: str, load: Callable[[], Part]) -> Part:
        if name not in self._loaded:
            began = time.perf_counter()
            if self._placed.options.profile == "memory":
                self._loaded.clear()
                torch.cuda.empty_cache()  # The next stage's tensors have other sizes. Without a GPU it does nothing.
            self._loaded[name] = load()
            self.load_s += time.perf_counter() - began
        part: Part = self._loaded[name]
        return part
