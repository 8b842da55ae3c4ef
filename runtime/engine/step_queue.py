"""Decode steps that have been launched, and whose tokens the host has not read yet."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from orbitquant.kernels.graph import Snapshot
from orbitquant.kernels.scoring import SAMPLER
from orbitquant.runtime.engine.decoder import Decoder, StepShape, reach_for
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.logprobs import PendingScores
from orbitquant.runtime.engine.sequence import PagedSequence


class _Step(NamedTuple):
    samplers: Snapshot
    members: dict[Generation, list[PendingScores]]
    random_state: Tensor | None  # Of the request's own generator, before the step.


class StepQueue:
    """Each step moves its rows on by itself, so a GPU can run several before the host has seen a token."""

    def __init__(self, decoder: Decoder, depth: int) -> None:
        self.decoder, self._depth = decoder, depth
        self._steps: deque[_Step] = deque()
        self._members: list[Generation] = []  # Those whose rows are set, in order.
        self._sequences: list[PagedSequence] = []  # One for each row.
        self._first_rows: dict[Generation, int] = {}
        self._shape = StepShape(0, 0, None)

    def advance(self, generations: Sequence[Generation]) -> bool:
        """Fills the queue, and hands out the tokens of its oldest step. False if there was none."""
        while len(self._steps) < self._depth and self._launch(generations):
            pass
        if not self._steps:
            return False
        step = self._steps.popleft()
        samplers = SAMPLER.records(step.samplers.read())
        for member, scores in list(step.members.items()):
            if not (member.finished or member.ended):
                member.steps += 1
                member.accept(samplers, scores)
        return True

    def invalidate_rows(self) -> None:
        """Makes the next launch set the rows again, because a request has moved on outside the steps."""
        self._members, self._sequences, self._first_rows = [], [], {}

    def leave(self, generation: Generation) -> None:
        """Takes back the random numbers that steps queued past a request's end have drawn."""
        if generation.request.generator and self._steps and generation in self._steps[0].members:
            assert self._steps[0].random_state is not None
            generation.request.generator.set_state(self._steps[0].random_state)
        for step in self._steps:
            step.members.pop(generation, None)
        self._steps = deque(step for step in self._steps if step.members)
        if generation in self._members:
            self.invalidate_rows()

    def _launch(self, generations: Sequence[Generation]) -> bool:
        decoder = self.decoder
        if not (members := [generation for generation in generations if generation.prepare_step(decoder)]):
            return False
        # Rows are set and masks are computed from the latest tokens, so the host has to see those first.
        if self._steps and (members != self._members or any(member.constraint for member in members)):
            return False
        if members != self._members:
            decoder.set_rows([row for member in members for row in member.rows()])
            self._members, self._sequences = members, [each for member in members for each in member.sequences]
            self._shape = StepShape(len(self._sequences), 0, decoder.draw_shape([member.request for member in members]))
            self._first_rows = {member: self._sequences.index(member.sequences[0]) for member in members}

        for sequence in self._sequences:
            sequence.length += 1
            if sequence.length > self._shape.reach:
                self._shape = self._shape._replace(reach=reach_for(sequence.length))
        generator = members[0].request.generator
        random_state = generator.get_state() if generator else None
        launches = decoder.step(self._shape, self._write_masks)
        for member in members:
            member.launched, member.launches_in_graph = member.launched + 1, launches
        scores = {member: member.score_draws(decoder, row) for member, row in self._first_rows.items()}
        self._steps.append(_Step(Snapshot(decoder.samplers.records), scores, random_state))
        return True

    def _write_masks(self, masks: np.ndarray) -> None:
        for member, row in self._first_rows.items():
            member.write_masks(masks[row:])
