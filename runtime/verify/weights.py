"""Compares every stored tensor with its source. Logits can hide one ruined matrix among hundreds; this cannot."""

import math
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from orbitquant.formats.checkpoint import coarse_copy_of
from orbitquant.method.weights import Weight
from orbitquant.runtime.network.ngram_table import NgramTable
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.progress import progress

_CHUNK_ROWS = 4096
_TINY = 1e-30


def tensor_errors(folder: ModelFolder, source: ModelFolder) -> Iterator[tuple[str, float]]:
    """Yields each tensor's name and relative L2 error. A matrix is compared in the basis in which it was rounded."""
    tied_to = source.architecture.embedding if source.architecture.tied else None
    for linear in folder.architecture.linears():
        source_linear = tied_to if tied_to and linear.name == "lm_head" else linear
        original = source.checkpoint.weight(source_linear).data
        weight = folder.checkpoint.weight(linear)
        yield linear.name, _matrix_error(weight, original)
        copy = coarse_copy_of(linear)
        if folder.checkpoint.is_quantized(copy):
            coarse = replace(folder.checkpoint.weight(copy), basis=weight.basis)
            yield copy.name, _matrix_error(coarse, original, folder.checkpoint.tensor(f"{copy.name}.mean_row"))
    for name in folder.architecture.shapes():
        yield name, _error(folder.checkpoint.tensor(name), source.checkpoint.tensor(name))
    for spec in folder.architecture.ngram_tables:
        yield from _ngram_table_errors(NgramTable(spec, folder.checkpoint), NgramTable(spec, source.checkpoint))
    if folder.has_tower:
        yield from _tower_errors(folder, source)


def _ngram_table_errors(table: NgramTable, source: NgramTable) -> Iterator[tuple[str, float]]:
    """Any change to a hash leads to other rows. The rows' error is their worst piece's, since the whole would hide it."""
    for name, tensor in table.hash_tensors.items():
        yield name, 0.0 if torch.equal(tensor, source.hash_tensors[name]) else math.inf
    worst = 0.0
    with progress("Comparing the n-gram table", table.spec.rows) as advance:
        for piece, wanted in zip(table.rows.pieces(), source.rows.pieces(), strict=True):
            worst = max(worst, _error(piece, wanted))
            advance(len(piece))
    yield table.module, worst


def _tower_errors(folder: ModelFolder, source: ModelFolder) -> Iterator[tuple[str, float]]:
    """A tensor that only one of the two towers has counts as infinitely far off."""
    own_names = set(folder.tower_tensor_names())
    source_names = set(source.tower_tensor_names())
    for name in sorted(own_names ^ source_names):
        yield name, math.inf
    for name in sorted(own_names & source_names):
        yield name, _error(folder.tower_tensor(name), source.tower_tensor(name))


def _error(stored: Tensor, wanted: Tensor) -> float:
    """The relative L2 error of a tensor that is not quantized."""
    if torch.equal(stored, wanted):  # Gemma 4's tower has limits that may be infinite.
        return 0.0
    if stored.shape != wanted.shape:
        return math.inf
    return math.sqrt(_energy(stored - wanted.float()) / (_energy(wanted.float()) + _TINY))


def _matrix_error(weight: Weight, original: Tensor, mean_row: Tensor | None = None) -> float:
    """A matrix's relative L2 error. `mean_row` was subtracted from every rotated row before it was rounded."""
    missed = 0.0
    total = 0.0
    for begin in range(0, weight.rows, _CHUNK_ROWS):
        rows = slice(begin, begin + _CHUNK_ROWS)
        wanted = weight.basis.weights(original[rows]) if weight.basis else original[rows].float()
        if mean_row is not None:
            wanted = wanted - mean_row
        missed += _energy(weight.select(rows).dequantize() - wanted)
        total += _energy(wanted)
    return math.sqrt(missed / (total + _TINY))


def _energy(values: Tensor) -> float:
    return float(values.square().sum())
