"""The op that accepts drawn tokens while the guesses before them hold, and advances their requests."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.op import ROW, Op, check_tensor
from orbitquant.kernels.scoring import RowSamplers, Scoring, Status


@dataclass(frozen=True, eq=False)
class Commit(Op):
    kernel = "commit"
    scoring: Scoring
    tokens: Tensor  # From Draw.

    def __post_init__(self) -> None:
        check_tensor("tokens", self.tokens, torch.int32, (len(self.scoring.rows),), self.scoring.rows.device)

    def reference(self) -> None:
        state, count = RowSamplers(self.scoring), len(self.tokens)
        was_running = accepting = (state["status"] == Status.RUNNING) & (state.guesses == 0)
        first_step = state["step"].clone()
        for guesses in range(count):
            rows = (state.row_numbers + guesses * state.rows_per_token)[:, 0]
            exists, rows = rows[:, None] < count, rows.clamp_max(count - 1)
            if guesses:
                held = exists & (state.guesses[rows] == guesses) & (state.inputs[rows] == state["token"])
                accepting = accepting & held & (state["status"] == Status.RUNNING)
            _accept(state, self.tokens[rows, None], accepting)
        state.write_back()

        accepted = state.from_leaders(state["step"] - first_step)
        ended = state.from_leaders(was_running & (state["status"] != Status.RUNNING))
        state.inputs.copy_(torch.where(accepted > 0, state.from_leaders(state["token"]), state.inputs))
        ROW.field(self.scoring.rows, "position").add_(accepted[:, 0])
        ROW.field(self.scoring.rows, "active").masked_fill_(ended[:, 0], 0)


def _accept(state: RowSamplers, token: Tensor, accepting: Tensor) -> None:
    drew = accepting & (token >= 0)
    place = (state["history_length"] % state.ring_size).long()
    state.history.scatter_(1, place, torch.where(drew, token, state.history.gather(1, place)))
    state["token"].copy_(torch.where(drew, token, state["token"]))
    state["step"].add_(drew)
    state["history_length"].add_(drew)

    status = torch.where(state["step"] >= state["max_tokens"], Status.LENGTH, Status.RUNNING)
    status = status.masked_fill((token == state["end_ids"]).any(dim=1, keepdim=True), Status.STOPPED)
    status = status.masked_fill(token < 0, Status.NOT_FINITE)
    state["status"].copy_(torch.where(accepting, status, state["status"]))
