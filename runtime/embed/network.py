"""What an embedding model needs from its network, and the network that runs on our engine."""

from collections.abc import Sequence
from typing import Protocol

import torch

from orbitquant.runtime.embed.pooling import Pool
from orbitquant.runtime.engine.hidden_states import HiddenStates
from orbitquant.runtime.engine.scheduler import Scheduler
from orbitquant.runtime.network.projection import LoadedNorm
from orbitquant.runtime.store.placed_model import PlacedModel


class EmbeddingNetwork(Protocol):
    """Computes the hidden states of texts. Any number of threads may use it at once."""

    device: torch.device
    max_length: int

    def fill(self, texts: Sequence[list[int]], pools: Sequence[Pool]) -> None:
        """Adds the hidden states of each text's ids to its pool."""

    def close(self) -> None:
        """Frees the weights. Work that is under way fails."""


class DecoderNetwork:
    """A language model without its head, such as Qwen3-Embedding. Each text is a prefill of its own."""

    def __init__(self, placed: PlacedModel, max_length: int) -> None:
        network = placed.load_network(max_length)
        self.device = network.backend.device
        self.max_length = min(max_length, placed.length_that_fits())
        network.max_length = self.max_length
        final_norm = network.architecture.head.norm
        assert final_norm is not None
        self._final_norm = LoadedNorm(final_norm, placed.loader)
        self._scheduler = Scheduler(network, placed.engine_options)

    def fill(self, texts: Sequence[list[int]], pools: Sequence[Pool]) -> None:
        jobs = [HiddenStates(ids, self._final_norm, pool.add) for ids, pool in zip(texts, pools, strict=True)]
        self._scheduler.complete(jobs)

    def close(self) -> None:
        self._scheduler.close()
