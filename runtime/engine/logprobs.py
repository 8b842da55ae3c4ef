"""Log-probabilities of given tokens and of the likeliest ones, from the full head's logits."""

from typing import NamedTuple

import torch
from torch import Tensor

from orbitquant.kernels.graph import Snapshot


class TokenScore(NamedTuple):
    token: int
    logprob: float
    alternatives: list[tuple[int, float]]  # The likeliest ids with their log-probabilities, the best first.


class PendingScores:
    """Computed on the device behind the work that is queued there, and read later."""

    def __init__(self, logits: Tensor, tokens: Tensor, alternatives: int) -> None:
        """`tokens` [rows] holds an id for each row of `logits`. A failed draw's -1 gets a meaningless score."""
        best = logits.topk(min(alternatives, logits.shape[1]), dim=1).indices
        ids = torch.cat([tokens.long().clamp_min(0)[:, None], best], dim=1)
        self._ids, self._values = Snapshot(ids), Snapshot(logits.log_softmax(dim=1).gather(1, ids))

    def read(self) -> list[TokenScore]:
        rows = zip(self._ids.read().tolist(), self._values.read().tolist(), strict=True)
        return [TokenScore(ids[0], values[0], list(zip(ids[1:], values[1:], strict=True))) for ids, values in rows]
