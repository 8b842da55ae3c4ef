"""Looks up the embeddings of tokens' hashed n-grams."""

import numpy as np
import torch
from torch import Tensor

from orbitquant.formats.checkpoint import Checkpoint
from orbitquant.runtime.families.architecture import NgramTableSpec


class NgramTable:
    """A table that stays on the host."""

    def __init__(self, spec: NgramTableSpec, checkpoint: Checkpoint) -> None:
        self.spec = spec
        self._multipliers = checkpoint.tensor(f"{spec.name}.layer_multipliers").numpy()
        self._sizes = checkpoint.tensor(f"{spec.name}.ngram_heads_vocab_sizes").numpy()
        self._offsets = checkpoint.tensor(f"{spec.name}.ngram_heads_offsets").numpy()
        shards = sorted(
            (name for name in checkpoint.files.names if name.startswith(f"{spec.name}.ngram_embedding.")),
            key=lambda name: (len(name), name),
        )
        self._table = torch.cat([checkpoint.tensor(name) for name in shards])

    def embeddings(self, latest_tokens: np.ndarray) -> Tensor:
        """The embeddings, float32 [rows, width] on the CPU, of the n-grams that end with some tokens.

        `latest_tokens` is int64 [rows, ngram_size]: each token and then those before it, with -1 before the first.
        """
        return self._table[torch.from_numpy(self._row_numbers(latest_tokens))].float().flatten(1)

    def _row_numbers(self, latest_tokens: np.ndarray) -> np.ndarray:
        """The table's row for each hash of each n-gram: int64 [rows, hashes]."""
        spec = self.spec
        is_cut_off = (latest_tokens == spec.end_id) | (latest_tokens < 0)
        is_cut_off[:, 0] = False  # An end id's own n-grams reach back as any token's do.
        tokens = np.where(np.logical_or.accumulate(is_cut_off, axis=1), spec.end_id, latest_tokens)
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, axis=1)[:, 1:]
        numbers: np.ndarray = hashes.repeat(spec.heads_per_ngram, axis=1) % self._sizes + self._offsets
        return numbers


def latest_tokens(tokens: list[int], count: int, ngram_size: int) -> np.ndarray:
    """For each of a sequence's last `count` tokens, what `NgramTable.embeddings` takes. Earlier ones may be left out."""
    padded = np.array([-1] * (ngram_size - 1) + tokens[-(count + ngram_size - 1) :], np.int64)
    return np.lib.stride_tricks.sliding_window_view(padded, ngram_size)[-count:, ::-1]
