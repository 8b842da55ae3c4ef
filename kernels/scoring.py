"""A request's sampling state, and how it turns logits into scores: guidance, biases, penalties and bans."""

from dataclasses import dataclass
from enum import IntEnum

import torch
from torch import Tensor

from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.limits import MAX_BIASES, MAX_DECODE_ROWS
from orbitquant.kernels.op import ROW, Record, check_floats, check_tensor

MAX_END_IDS = 8

SAMPLER = Record(
    ("key", "2u4"),
    *((name, "f4") for name in ("temperature", "top_p", "min_p", "repetition_penalty")),
    *((name, "f4") for name in ("presence_penalty", "frequency_penalty", "guidance")),
    *((name, "i4") for name in ("guided", "masked", "bias_count", "full_head")),
    *((name, "i4") for name in ("top_k", "least_kept", "penalty_window", "allowed_begin", "allowed_end")),
    ("end_ids", f"{MAX_END_IDS}i4"),
    *((name, "i4") for name in ("min_tokens", "max_tokens", "step", "history_length", "token", "status")),
)


class Status(IntEnum):
    IDLE = 0
    RUNNING = 1
    STOPPED = 2
    LENGTH = 3
    NOT_FINITE = 4


def mask_words(ids: int) -> int:
    return -(-ids // 32)


@dataclass(frozen=True, eq=False)
class Scoring:
    """The arguments that the sampling ops share. Each row names its sampler."""

    logits: Tensor  # float32 [rows, ids]; column c is token first_id + c
    rows: Tensor  # ROW records
    samplers: Tensor  # SAMPLER records
    history: Tensor  # int32 [samplers, ring_size]
    first_id: int = 0
    masks: Tensor | None = None  # int32 [rows, mask_words], with a bit for each id from 0
    bias_ids: Tensor | None = None  # int32 [samplers, MAX_BIASES]
    bias_values: Tensor | None = None

    def __post_init__(self) -> None:
        rows, device = len(self.logits), self.logits.device
        if not 1 <= rows <= MAX_DECODE_ROWS or self.first_id % TILE_ROWS:
            raise ValueError(f"cannot score {rows} rows from id {self.first_id}: at most 8, from a multiple of 16.")
        check_floats("logits", self.logits, (rows, self.logits.shape[-1]), device)
        check_tensor("rows", self.rows, torch.int32, (rows, ROW.words), device)
        check_tensor("samplers", self.samplers, torch.int32, (len(self.samplers), SAMPLER.words), device)
        check_tensor("history", self.history, torch.int32, (len(self.samplers), self.ring_size), device)
        least_words = mask_words(self.first_id + self.logits.shape[1])
        check_tensor("masks", self.masks, torch.int32, (rows, max(self.mask_words, least_words)), device)
        check_tensor("bias_ids", self.bias_ids, torch.int32, (len(self.samplers), MAX_BIASES), device)
        check_tensor("bias_values", self.bias_values, torch.float32, (len(self.samplers), MAX_BIASES), device)

    @property
    def mask_words(self) -> int:
        return 0 if self.masks is None else self.masks.shape[-1]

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
        self.inputs, self.guesses = (ROW.field(scoring.rows, name)[:, None] for name in ("token", "guesses"))
        self.row_numbers = torch.arange(len(scoring.rows), device=self.logits.device)[:, None]
        self.rows_per_token = 1 + (self["guided"] != 0)

    def __getitem__(self, field: str) -> Tensor:
        """A view of one sampler field, as a column."""
        return SAMPLER.field(self.samplers, field).view(len(self.samplers), -1)

    @property
    def step(self) -> Tensor:
        """The number of the token that each row draws."""
        return self["step"] + self.guesses

    def write_back(self) -> None:
        """Stores the copies of each request's first row."""
        firsts = (self.row_numbers - self.guesses * self.rows_per_token)[:, 0]
        scoring = self._scoring
        scoring.samplers[self._indices], scoring.history[self._indices] = self.samplers[firsts], self.history[firsts]

    def from_leaders(self, values: Tensor) -> Tensor:
        """Copies values [rows, ...] from each guided row to the next row, which runs its negative prompt."""
        is_leader = (self["guided"] != 0) & (self["status"] != Status.IDLE)
        return torch.where(is_leader.roll(1, 0), values.roll(1, 0), values)

    def scores(self, logits: Tensor) -> Tensor:
        """The logits after guidance, biases and penalties: float32 [rows, ids], -inf where an id is not allowed."""
        negative = logits.roll(-1, 0)
        scores = torch.where(self["guided"] != 0, negative + self["guidance"] * (logits - negative), logits)
        if (ids := self._scoring.bias_ids) is not None and (values := self._scoring.bias_values) is not None:
            listed = torch.arange(MAX_BIASES, device=logits.device) < self["bias_count"]
            scores = scores + self._sum_by_id(ids[self._indices], values[self._indices].where(listed, 0))

        window = self["penalty_window"]
        repetitions = self._occurrences(torch.where(window > 0, window, self.ring_size))
        factor = self["repetition_penalty"] ** torch.where(window > 0, repetitions, repetitions.clamp_max(1))
        scores = torch.where(scores < 0, scores * factor, scores / factor)
        drawn = self._occurrences(self.step)
        scores = torch.where(drawn > 0, scores - (self["presence_penalty"] + self["frequency_penalty"] * drawn), scores)
        return scores.masked_fill(~self._allowed(), -torch.inf)

    def _allowed(self) -> Tensor:
        ids = torch.arange(self.first_id, self.first_id + self.logits.shape[1], device=self.logits.device)
        ends = (ids[:, None] == self["end_ids"][:, None]).any(dim=-1)
        in_range = (ids >= self["allowed_begin"]) & (ids < self["allowed_end"])
        allowed = torch.where(ends, self.step >= self["min_tokens"], in_range)
        if (masks := self._scoring.masks) is None:
            return allowed
        return allowed & ((self["masked"] == 0) | (masks[:, ids // 32] >> ids % 32 & 1 != 0))

    def _occurrences(self, span: Tensor) -> Tensor:
        """How often each id occurs among a row's latest `span` tokens, its guesses included."""
        ages, length = torch.arange(self.ring_size, device=span.device), self["history_length"] + self.guesses
        guessed = self.inputs[:, 0][(self.row_numbers - ages * self.rows_per_token).clamp_min(0)]
        tokens = torch.where(ages < self.guesses, guessed, self.history.gather(1, (length - 1 - ages) % self.ring_size))
        return self._sum_by_id(tokens, (ages < torch.minimum(span, length)).float())

    def _sum_by_id(self, ids: Tensor, amounts: Tensor) -> Tensor:
        columns, count = ids.long() - self.first_id, self.logits.shape[1]
        amounts = amounts.where((columns >= 0) & (columns < count), 0)
        return torch.zeros_like(self.logits).scatter_add_(1, columns.clamp(0, count - 1), amounts)
