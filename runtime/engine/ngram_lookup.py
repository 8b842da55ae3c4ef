"""Brings the embeddings of rows' n-grams from their tables on disk to the device."""

from collections.abc import Sequence
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.graph import upload
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.step import Row
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.network.ngram_table import latest_tokens
from orbitquant.runtime.support.threads import on_new_thread


class _ReadAhead(NamedTuple):
    """The embeddings of a sequence's next positions, which a thread is reading."""

    positions: range
    embeddings: Future[dict[Layer, Tensor]]


class NgramLookup:
    """Serves each layer of a network that has a table. For most networks that is none."""

    def __init__(self, network: Network, step_rows: int, chunk_size: int) -> None:
        self._tables = network.ngram_tables
        self._device = network.backend.device
        self._chunk_size = chunk_size
        self._of_steps = {
            layer: torch.zeros(step_rows, table.spec.width, device=self._device)
            for layer, table in self._tables.items()
        }
        self._ahead: WeakKeyDictionary[PagedSequence, _ReadAhead] = WeakKeyDictionary()

    def of_chunk(self, sequence: PagedSequence, end: int) -> dict[Layer, Tensor]:
        """The embeddings of a sequence's uncached positions before `end`, which are all fetched together.

        Those of its next chunk are then read while this one computes.
        """
        if not self._tables:
            return {}
        count = end - sequence.length
        ahead = self._ahead.pop(sequence, None)
        if ahead and ahead.positions.start == sequence.length and end <= ahead.positions.stop:
            embeddings = ahead.embeddings.result()
        else:
            embeddings = self._read(sequence.tokens[:end], count)
        self._read_ahead(sequence, end)
        return {layer: rows[:count].to(self._device) for layer, rows in embeddings.items()}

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

    def _read_ahead(self, sequence: PagedSequence, begin: int) -> None:
        """Starts to read a chunk of the prompt. Only that is sure to keep its tokens."""
        positions = range(begin, min(begin + self._chunk_size, len(sequence.prompt)))
        if not positions:
            return
        read = partial(self._read, sequence.tokens[: positions.stop], len(positions))
        self._ahead[sequence] = _ReadAhead(positions, on_new_thread(read, "n-grams"))

    def _read(self, tokens: list[int], count: int) -> dict[Layer, Tensor]:
        """The embeddings of the last `count` of these tokens, on the host."""
        return {
            layer: table.embeddings(latest_tokens(tokens, count, table.spec.ngram_size))
            for layer, table in self._tables.items()
        }
