"""The middle step of the selected-logit head: uses coarse logits to choose the tiles worth scoring exactly."""

from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.functional import pad

from orbitquant.kernels.layouts import TILE_ROWS
from orbitquant.kernels.op import Op, check_tensor
from orbitquant.kernels.rms_quant import Activations
from orbitquant.kernels.scoring import RowSamplers, Scoring, Status

CANDIDATE_TILES = 256
CANDIDATES_PER_KEPT_TOKEN = 4


@dataclass(frozen=True, eq=False)
class Candidates(Op):
    """Marks each row's best `count` tiles of 16 tokens in `wanted_tiles`, or all if its sampler keeps many tokens.

    It chooses tiles rather than tokens, because reading one row of a tile costs as many cache lines as all sixteen.
    """

    kernel = "candidates"
    scoring: Scoring
    x: Activations
    mean_row: Tensor  # The mean of the head's rows, which was subtracted from the coarse copy.
    wanted_tiles: Tensor
    count: int
    softcap: float = 0.0

    def __post_init__(self) -> None:
        rows, device = len(self.scoring.logits), self.scoring.logits.device
        check_tensor("x.values", self.x.values, torch.int8, (rows, self.x.values.shape[1]), device)
        check_tensor("mean_row", self.mean_row, torch.float32, (self.x.columns,), device)
        check_tensor("wanted_tiles", self.wanted_tiles, torch.uint8, (rows, self.scoring.tiles), device)

    def reference(self) -> None:
        state = RowSamplers(self.scoring)
        logits = state.logits + (self.x.dequantize() @ self.mean_row)[:, None]
        if self.softcap:
            logits = self.softcap * torch.tanh(logits / self.softcap)
        scores = state.scores(logits).nan_to_num(torch.inf, torch.inf, -torch.inf)
        best = pad(scores, (0, -scores.shape[1] % TILE_ROWS), value=-torch.inf).unflatten(1, (-1, TILE_ROWS)).amax(2)
        least = best.topk(min(self.count, self.scoring.tiles), dim=1).values[:, -1:]

        few_kept = (state["top_k"] > 0) & (state["top_k"] <= self.count // CANDIDATES_PER_KEPT_TOKEN)
        selective = (few_kept | (state["temperature"] == 0)) & (state["full_head"] == 0)
        wanted = (~selective | ((best >= least) & (best > -torch.inf))) & (state["status"] == Status.RUNNING)
        self.wanted_tiles.copy_(state.from_leaders(wanted))
