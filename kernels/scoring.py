"""A request's sampling state, and how it turns logits into scores: guidance, allowed ids and the penalty."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.kernels.op import ROW, Record, check_floats, check_tensor

MAX_END_IDS = 8

SAMPLER = Record(
    ("key", "2u4"),
    *((name, "f4") for name in ("temperature", "top_p", "min_p", "repetition_penalty", "guidance")),
    *((name, "i4") for name in ("guided", "top_k", "least_kept", "penalty_window", "allowed_begin", "allowed_end")),
    ("end_ids", f"{MAX_END_IDS}i4"),
    *((name, "i4") for name in ("min_tokens", "max_tokens", "step", "history_length", "token", "status")),
)


class Status(IntEnum):
    IDLE = 0
    RUNNING = 1
    STOPPED = 2
    LENGTH = 3
    NOT_FINITE = 4


@dataclass(frozen=True, eq=False)
class Scoring:
    """The arguments that the sampling ops share. Each row names its sampler."""

    logits: Tensor  # float32 [rows, ids]; column c is token first_id + c
    rows: Tensor  # ROW records
    samplers: Tensor  # SAMPLER records
    history: Tensor  # int32 [samplers, ring_size]
    first_id: int = 0

    def __post_init__(self) -> None:
        rows, device = len(self.logits), self.logits.device
        if not 1 <= rows <= MAX_DECODE_ROWS or self.first_id % TILE_ROWS:
            raise ValueError(f"cannot score {rows} rows from id {self.first_id}: at most 8, from a multiple of 16.")
        check_floats("logits", self.logits, (rows, self.logits.shape[-1]), device)
        check_tensor("rows", self.rows, torch.int32, (rows, ROW.words), device)
        check_tensor("samplers", self.samplers, torch.int32, (len(self.samplers), SAMPLER.words), device)
        check_tensor("history", self.history, torch.int32, (len(self.samplers), self.ring_size), device)

    @property
    def ring_size(self) -> int:
        return self.history.shape[-1]

    @property
    def tiles(self) -> int:
        return -(-self.logits.shape[1] // TILE_ROWS)


class RowSamplers:
    """A copy of each row's sampler and history, on which the torch references compute."""

    def __init__(self, scoring: Scoring) -> None:
        self._scoring, self._indices = scoring, ROW.field(scoring.rows, "sampler").long()
        self.logits, self.first_id, self.ring_size = scoring.logits, scoring.first_id, scoring.ring_size
        self.samplers, self.history = scoring.samplers[self._indices], scoring.history[self._indices]

    def __getitem__(self, field: str) -> Tensor:
        """A view of one sampler field, as a column."""
        return SAMPLER.field(self.samplers, field).view(len(self.samplers), -1)

    def write_back(self) -> None:
        self._scoring.samplers[self._indices], self._scoring.history[self._indices] = self.samplers, self.history

    def with_partners(self, leaders: Tensor) -> Tensor:
        """Extends a mask [rows, ...] from each guided row to the next row, which runs its negative prompt."""
        return leaders | (leaders & (self["guided"] != 0)).roll(1, 0)

    def scores(self, logits: Tensor) -> Tensor:
        """The logits after guidance and the penalty: float32 [rows, ids], with -inf where an id is not allowed."""
        negative = logits.roll(-1, 0)
        scores = torch.where(self["guided"] != 0, negative + self["guidance"] * (logits - negative), logits)

        occurrences = self._occurrences()
        factor = self["repetition_penalty"] ** torch.where(
            self["penalty_window"] > 0, occurrences, occurrences.clamp_max(1)
        )
        scores = torch.where(scores < 0, scores * factor, scores / factor)

        ids = torch.arange(self.first_id, self.first_id + logits.shape[1], device=logits.device)
        ends = (ids[:, None] == self["end_ids"][:, None]).any(dim=-1)
        in_range = (ids >= self["allowed_begin"]) & (ids < self["allowed_end"])
        return scores.masked_fill(~torch.where(ends, self["step"] >= self["min_tokens"], in_range), -torch.inf)

    def _occurrences(self) -> Tensor:
        """How often each id occurs in the part of the history that the penalty reads."""
        length, window, count = self["history_length"], self["penalty_window"], self.logits.shape[1]
        age = (length - 1 - torch.arange(self.ring_size, device=length.device)) % self.ring_size
        columns = self.history.long() - self.first_id
        counted = (age < length) & ((window == 0) | (age < window)) & (columns >= 0) & (columns < count)
        return torch.zeros_like(self.logits).scatter_add_(1, columns.clamp(0, count - 1), counted.float())
