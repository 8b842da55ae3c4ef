"""Runs a draft head on the device, so that its tokens reach the step that checks them without passing the host."""

import numpy as np
import torch
from torch import Tensor

from orbitquant.formats.layouts import TILE_ROWS
from orbitquant.kernels.commit import Commit
from orbitquant.kernels.draw import Draw
from orbitquant.kernels.graph import Replay, record_replay, upload
from orbitquant.kernels.op import ROW
from orbitquant.kernels.scoring import SAMPLER, Scoring
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.sizes import context_bucket_for
from orbitquant.runtime.engine.step import DrawShape, Row, StepShape
from orbitquant.runtime.network.draft_head import DraftHead
from orbitquant.runtime.network.layer import Layer
from orbitquant.runtime.network.mixers import MixTokens
from orbitquant.runtime.network.workspace import Workspace


class HeadRunner:
    """Makes a draft head's guesses for one sequence at a time. Each is a recorded step of one row.

    That row draws with a copy of the request's sampler, and so with its settings and its noise. The copy shares the
    request's history, and writes only behind its end, where the model's own draws will overwrite the guesses.
    """

    def __init__(self, decoder: Decoder, head: DraftHead) -> None:
        self.decoder = decoder
        self._head = head
        device = decoder.network.backend.device
        self._work = Workspace(1, device)
        self._samplers = torch.zeros_like(decoder.samplers.records)
        # The first row draws, and moves on with each guess. An assistant attends from the second, which stays.
        self._rows = ROW.tensor(ROW.zeros(2)).to(device)
        self.logits = torch.empty(1, decoder.network.architecture.vocabulary, device=device)  # Of the latest guess.

    @property
    def token(self) -> Tensor:
        """A view [1] of the latest guess. After an end id or NaN, it stays the last id that was drawn."""
        return ROW.field(self._rows[:1], "token")

    def prepare(self, sequence: PagedSequence, count: int, ids: range) -> Replay:
        """The graph that makes one of the next `count` guesses for a sequence, among these ids."""
        draw = DrawShape(ids, selective=False, masked=False, captured=True, generator=None)
        shape = StepShape(1, context_bucket_for(sequence.length + count), draw, of_draft_head=True)
        [replay] = self.decoder.replays(shape, self._record)
        return replay

    def start(self, sequence: PagedSequence, sampler: int) -> None:
        """Sets the next guess to follow a sequence's latest token, without guidance or masks."""
        assert self.decoder.head_states
        rows = np.repeat(self.decoder.row_records([Row.next_of(sequence, sampler)]), 2)
        # An assistant's query is turned for the latest token's position, whose key is not cached yet.
        rows["position"][1] -= 1
        rows["rope_offset"][1] += 1
        upload(self._rows, ROW.tensor(rows).numpy())
        self._samplers.copy_(self.decoder.samplers.records)
        for name in ("guided", "masked"):
            SAMPLER.field(self._samplers, name).zero_()
        self._head.hidden_input(self._work)[0].copy_(self.decoder.head_states.of_sequence(sequence, self._head))

    def _record(self, shape: StepShape) -> list[Replay]:
        assert shape.draw
        decoder = self.decoder
        samplers = decoder.samplers
        drawing_row = self._rows[:1]
        attending_row = drawing_row if self._head.spec.has_cache else self._rows[1:]

        def mixing(layer: Layer) -> MixTokens:
            return decoder.mixing(attending_row, decoder.options.layout, shape.context_bucket, layer)

        ids = shape.draw.ids
        first_id = ids.start - ids.start % TILE_ROWS
        logits = self.logits[:, : ids.stop - first_id]
        scoring = Scoring(
            logits,
            drawing_row,
            self._samplers,
            samplers.history,
            first_id,
            None,
            samplers.bias_ids,
            samplers.bias_values,
        )
        drawn = drawing_row.new_zeros(1)
        ops = [
            *self._head.draft_ops(drawing_row, logits, first_id, self._work, mixing),
            Draw(scoring, drawn),
            Commit(scoring, drawn),
        ]
        self._rows.zero_()  # A capture's trial run then draws nothing, and writes to no cache.
        return [record_replay(decoder.network.backend, ops, graph=decoder.options.graph)]
