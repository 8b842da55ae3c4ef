"""The op that filters each row's scores and draws a token."""

from dataclasses import dataclass

import torch
from torch import Tensor

from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.op import Op, check_tensor
from orbitquant.kernels.philox import exponentials
from orbitquant.kernels.scoring import RowSamplers, Scoring, Status


@dataclass(frozen=True, eq=False)
class Draw(Op):
    kernel = "draw"
    scoring: Scoring
    tokens: Tensor  # int32 [rows]; a running row gets its token, or -1 if its best score is not finite.
    wanted_tiles: Tensor | None = None
    noise: Tensor | None = None  # Exponential noise [vocabulary] to use instead of Philox's.

    def __post_init__(self) -> None:
        scoring = self.scoring
        (count, ids), device = scoring.logits.shape, scoring.logits.device
        check_tensor("tokens", self.tokens, torch.int32, (count,), device)
        check_tensor("wanted_tiles", self.wanted_tiles, torch.uint8, (count, scoring.tiles), device)
        if self.noise is not None:
            check_tensor("noise", self.noise, torch.float32, (max(len(self.noise), scoring.first_id + ids),), device)

    def filtered_scores(self, state: RowSamplers) -> tuple[Tensor, Tensor]:
        """Returns (score - best) / temperature, with -inf for filtered-out tokens, and the best score [rows, 1]."""
        scores = state.scores(state.logits)
        if self.wanted_tiles is not None:
            wanted = self.wanted_tiles.repeat_interleave(TILE_ROWS, dim=1)[:, : scores.shape[1]]
            scores = scores.masked_fill(wanted == 0, -torch.inf)
        best = scores.amax(dim=1, keepdim=True)

        def temper(values: Tensor) -> Tensor:
            return torch.where(values == best, 0.0, (values - best) / state["temperature"])

        ranked = scores.sort(dim=1, descending=True).values
        top_k = torch.where(state["top_k"] > 0, state["top_k"], scores.shape[1]).clamp_max(scores.shape[1])
        survives = ranked >= ranked.gather(1, top_k.long() - 1)
        mass = (temper(ranked).exp() * survives).double()
        within = (mass.cumsum(dim=1) - mass <= state["top_p"] * mass.sum(dim=1, keepdim=True)) | (state["top_p"] >= 1)
        ranks = torch.arange(scores.shape[1], device=scores.device)
        survives &= within | (ranks < state["least_kept"])
        least = ranked.masked_fill(~survives, torch.inf).amin(dim=1, keepdim=True)
        tempered = temper(scores)
        return tempered.masked_fill((scores < least) | (tempered < state["min_p"].log()), -torch.inf), best

    def reference(self) -> None:
        state, count = RowSamplers(self.scoring), self.scoring.logits.shape[1]
        tempered, best = self.filtered_scores(state)
        if self.noise is None:
            noise = exponentials(state["key"], state.step[:, 0], state.first_id, count)
        else:
            noise = self.noise[state.first_id : state.first_id + count]
        keys = torch.where(state["temperature"] > 0, tempered - noise.log(), tempered)
        tokens = (keys.argmax(dim=1) + state.first_id).masked_fill(~best[:, 0].isfinite(), -1)
        self.tokens.copy_(torch.where(state["status"][:, 0] == Status.RUNNING, tokens, self.tokens))
