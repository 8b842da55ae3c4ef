"""Brings the embeddings of rows' n-grams from their tables on the host to the device."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.graph import upload
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.step import Row
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.ngram_table import latest_tokens


class NgramLookup:
    """Serves each layer of a network that has a table. For most networks that is none."""

    def __init__(self, network: Network, step_rows: int) -> None:
        self._tables = network.ngram_tables
        self._device = network.backend.device
        self._of_steps = {
            layer: torch.zeros(step_rows, table.spec.width, device=self._device)
            for layer, table in self._tables.items()
        }

    def of_chunk(self, sequence: PagedSequence, end: int) -> dict[Layer, Tensor]:
        """The embeddings of a sequence's uncached positions before `end`, which are all fetched together."""
        count = end - sequence.length
        embeddings = {}
        for layer, table in self._tables.items():
            ngrams = latest_tokens(sequence.tokens[:end], count, table.spec.ngram_size)
            embeddings[layer] = table.embeddings(ngrams).to(self._device)
        return embeddings

    def of_step(self, rows: slice) -> dict[Layer, Tensor]:
        """The buffers from which a recorded step reads those of its rows."""
        return {layer: buffer[rows] for layer, buffer in self._of_steps.items()}

    def fetch(self, rows: Sequence[Row], first: int = 0) -> None:
        """Fills the buffers for the next step. A row with a draft token must follow those of the tokens before it."""
        for layer, table in self._tables.items():
            size = table.spec.ngram_size
            recent: dict[PagedSequence, list[int]] = {}
            ngrams = []
            for row in rows:
                if row.sequence not in recent:
                    recent[row.sequence] = row.sequence.tokens[max(0, row.position - size) : row.position]
                recent[row.sequence].append(row.token)
                ngrams.append(latest_tokens(recent[row.sequence], 1, size))
            upload(self._of_steps[layer][first : first + len(rows)], table.embeddings(np.concatenate(ngrams)).numpy())
