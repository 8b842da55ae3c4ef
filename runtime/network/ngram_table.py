"""Looks up the embeddings of tokens' hashed n-grams."""

import numpy as np
import torch
from torch import Tensor

from orbitquant.errors import InputError
from orbitquant.formats.checkpoint import Checkpoint
from orbitquant.formats.ngram_rows import open_rows
from orbitquant.runtime.families.layer_specs import NgramTableSpec


class NgramTable:
    """A table that stays on disk, and the hashes that lead to its rows."""

    def __init__(self, spec: NgramTableSpec, checkpoint: Checkpoint) -> None:
        """Raises InputError if a tensor is missing or misshapen, or a hash could lead outside the table."""
        self.spec = spec
        self.module = f"{spec.name}.ngram_embedding"  # It holds the rows.
        files = checkpoint.files
        hashes = hash_count(spec)
        lengths = {
            "layer_multipliers": spec.ngram_size,
            "ngram_heads_vocab_sizes": hashes,
            "ngram_heads_offsets": hashes,
        }
        names = [files.require(f"{spec.name}.{name}", (length,), ("I64",)) for name, length in lengths.items()]
        self.hash_tensors = {name: files[name] for name in names}
        self._multipliers, self._sizes, self._offsets = (tensor.numpy() for tensor in self.hash_tensors.values())
        self._check_hashes(sizes_name=names[1], offsets_name=names[2])
        self.rows = open_rows(files, self.module, spec.rows, spec.width // hashes, is_cached=checkpoint.runs_in_place)

    @property
    def tensor_names(self) -> list[str]:
        return [*self.hash_tensors, *self.rows.tensor_names]

    def embeddings(self, latest_tokens: np.ndarray) -> Tensor:
        """The embeddings, float32 [rows, width] on the CPU, of the n-grams that end with some tokens.

        `latest_tokens` is int64 [rows, ngram_size]: each token and then those before it, with -1 before the first.
        """
        rows = self.rows.lookup(self._row_numbers(latest_tokens).ravel())
        return torch.from_numpy(rows.reshape(len(latest_tokens), self.spec.width))

    def _row_numbers(self, latest_tokens: np.ndarray) -> np.ndarray:
        """The table's row for each hash of each n-gram: int64 [rows, hashes]."""
        spec = self.spec
        is_cut_off = (latest_tokens == spec.end_id) | (latest_tokens < 0)
        is_cut_off[:, 0] = False  # An end id's own n-grams reach back as any token's do.
        tokens = np.where(np.logical_or.accumulate(is_cut_off, axis=1), spec.end_id, latest_tokens)
        hashes = np.bitwise_xor.accumulate(tokens * self._multipliers, axis=1)[:, 1:]
        numbers: np.ndarray = hashes.repeat(spec.heads_per_ngram, axis=1) % self._sizes + self._offsets
        return numbers

    def _check_hashes(self, *, sizes_name: str, offsets_name: str) -> None:
        """Each hash must have rows of its own, within the table."""
        end = 0
        for offset, size in sorted(zip(self._offsets.tolist(), self._sizes.tolist(), strict=True)):
            if size < 1 or offset < end or offset + size > self.spec.rows:
                raise InputError(
                    f"{sizes_name} and {offsets_name} give a hash {size} rows from row {offset} on, which are not "
                    f"its own among the table's {self.spec.rows}. Download the model again."
                )
            end = offset + size


def hash_count(spec: NgramTableSpec) -> int:
    """The number of rows that make up one token's embedding."""
    return (spec.ngram_size - 1) * spec.heads_per_ngram


def latest_tokens(tokens: list[int], count: int, ngram_size: int) -> np.ndarray:
    """For each of a sequence's last `count` tokens, what `NgramTable.embeddings` takes. Earlier ones may be left out."""
    padded = np.array([-1] * (ngram_size - 1) + tokens[-(count + ngram_size - 1) :], np.int64)
    ends = np.arange(len(padded) - count, len(padded))
    ngrams: np.ndarray = padded[ends[:, None] - np.arange(ngram_size)]
    return ngrams
