"""Compares every stored tensor with its source. Logits can hide one ruined matrix among hundreds; this cannot."""

from collections.abc import Iterator

from torch import Tensor

from orbitquant.runtime.store.folder import ModelFolder

_CHUNK_ROWS = 4096
_TINY = 1e-30


def tensor_errors(folder: ModelFolder, source: ModelFolder) -> Iterator[tuple[str, float]]:
    """Yields each tensor's name and relative L2 error. A matrix is compared in the basis in which it was rounded."""
    tied_to = source.architecture.embedding if source.architecture.tied else None
    for linear in folder.architecture.linears():
        original = source.checkpoint.weight(tied_to if tied_to and linear.name == "lm_head" else linear).data
        weight, missed, total = folder.checkpoint.weight(linear), 0.0, 0.0
        for begin in range(0, weight.rows, _CHUNK_ROWS):
            rows = slice(begin, begin + _CHUNK_ROWS)
            wanted = weight.basis.weights(original[rows]) if weight.basis else original[rows].float()
            missed, total = missed + _energy(weight.select(rows).dequantize() - wanted), total + _energy(wanted)
        yield linear.name, (missed / (total + _TINY)) ** 0.5
    for name in folder.architecture.shapes():
        wanted = source.checkpoint.tensor(name).float()
        yield name, (_energy(folder.checkpoint.tensor(name) - wanted) / (_energy(wanted) + _TINY)) ** 0.5


def _energy(values: Tensor) -> float:
    return float(values.square().sum())
