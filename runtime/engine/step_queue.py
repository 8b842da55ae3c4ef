"""Launches decode steps, and hands their tokens out once the host has read them."""

import time
from collections import deque
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np
from torch import Tensor

from orbitquant.kernels.graph import HostCopy, Stopwatch
from orbitquant.kernels.scoring import SAMPLER
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.draft import NO_DRAFT, Draft
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.logprobs import PendingScores
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.sizes import context_bucket_for
from orbitquant.runtime.engine.speculation import Speculator
from orbitquant.runtime.engine.step import Row, StepShape

Drafts = dict[Generation, Draft]


class _StepInFlight(NamedTuple):
    """A step that has been launched, and whose tokens the host has not read yet."""

    generations: dict[Generation, list[PendingScores]]  # Each with the log-probabilities that it has asked for.
    drafts: Drafts
    samplers: HostCopy  # Their records after the step, which hold its tokens.
    random_state: Tensor | None  # Of a request's own generator, before the step.
    rows: int
    stopwatch: Stopwatch
    includes_recording: bool  # Its time is then not that of a step.


class StepQueue:
    """The steps in flight. Each moves its rows on by itself, so a GPU can run several before the host sees a token."""

    def __init__(self, decoder: Decoder, depth: int, speculator: Speculator | None = None) -> None:
        self.decoder = decoder
        self.depth = depth  # The most steps in flight.
        self.speculator = speculator
        self.latest_step_s = 0.0  # The device's time for the step whose tokens were handed out last.
        self._latest_step_read_at = time.perf_counter()
        self._in_flight: deque[_StepInFlight] = deque()

        # What the rows on the device are set to.
        self._batch: list[Generation] = []
        self._first_rows: dict[Generation, int] = {}
        self._row_sequences: list[PagedSequence] = []
        self._shape = StepShape(0, 0, None)

    @property
    def decoders(self) -> list[Decoder]:
        """Its own decoder, and any draft model's."""
        if self.speculator and self.speculator.draft_model:
            return [self.decoder, self.speculator.draft_model.decoder]
        return [self.decoder]

    def advance(self, generations: Sequence[Generation]) -> bool:
        """Fills the queue with steps for these generations, and hands out the oldest step's tokens. False if none."""
        while len(self._in_flight) < self.depth:
            if not self._launch(generations):
                break
        if not self._in_flight:
            return False
        self._hand_out(self._in_flight.popleft())
        return True

    def invalidate_rows(self) -> None:
        """Makes the next launch set the rows again, because a generation has moved on outside the steps."""
        self._batch = []
        self._first_rows = {}
        self._row_sequences = []

    def leave(self, generation: Generation) -> None:
        """Takes a generation out of the steps in flight, and undoes the random numbers that those drew for it."""
        generator = generation.request.generator
        if generator and self._in_flight and generation in self._in_flight[0].generations:
            random_state = self._in_flight[0].random_state
            assert random_state is not None
            generator.set_state(random_state)
        for step in self._in_flight:
            step.generations.pop(generation, None)
        self._in_flight = deque(step for step in self._in_flight if step.generations)
        if generation in self._batch:
            self.invalidate_rows()
        if self.speculator:
            self.speculator.leave(generation)

    def _launch(self, generations: Sequence[Generation]) -> bool:
        """Launches one step. False if no generation can take part, or if the steps in flight must be read first."""
        if self._in_flight and self._in_flight[-1].drafts:  # Nobody knows yet where that step leaves its sequences.
            return False
        batch = [generation for generation in generations if generation.prepare_step(self.decoder)]
        if not batch:
            return False
        # New rows, masks, n-grams and drafts all follow from the latest tokens, so the host has to see those first.
        has_ngrams = bool(self.decoder.network.ngram_tables)
        has_masks = any(generation.constraint for generation in batch)
        if self._in_flight and (batch != self._batch or has_masks or has_ngrams):
            return False
        drafts: Drafts = {}
        if self.speculator:
            plan = self.speculator.plan(batch)
            if plan:
                if self._in_flight or self.speculator.start_catching_up(plan):
                    return False
                if self.depth > 1 and not has_ngrams:
                    self.speculator.idle_times.record(time.perf_counter() - self._latest_step_read_at)
                drafts = self.speculator.draft(plan)

        if drafts or batch != self._batch:
            self._set_rows(batch, drafts)
        for generation, draft in drafts.items():
            draft.launch(self._first_rows[generation])
        if has_ngrams:
            rows = [row for each in batch for row in each.rows(drafts.get(each, NO_DRAFT).tokens())]
            self.decoder.ngrams.fetch(rows)
        stopwatch = Stopwatch(self.decoder.network.backend.device)
        self._advance_sequences()
        generator = batch[0].request.generator
        random_state = generator.get_state() if generator else None
        includes_recording = self._shape not in self.decoder.recorded_steps
        launches = self.decoder.step(self._shape, partial(self._write_masks, drafts))
        scores = self._count_draws(drafts, launches)
        samplers = HostCopy(self.decoder.samplers.records)
        stopwatch.stop()
        step = _StepInFlight(scores, drafts, samplers, random_state, self._shape.rows, stopwatch, includes_recording)
        self._in_flight.append(step)
        return True

    def _set_rows(self, batch: list[Generation], drafts: Drafts) -> None:
        """Packs the rows of a batch from row 0 on, and sends them to the device."""
        rows: list[Row] = []
        self._first_rows = {}
        for generation in batch:
            self._first_rows[generation] = len(rows)
            rows += generation.rows(drafts.get(generation, NO_DRAFT).row_tokens)
        self.decoder.set_rows(rows)
        self._batch = batch
        self._row_sequences = [row.sequence for row in rows]
        draw = self.decoder.draw_shape([generation.request for generation in batch])
        self._shape = StepShape(len(rows), context_bucket=0, draw=draw)

    def _advance_sequences(self) -> None:
        """Counts the position that each row is about to cache, and picks a context bucket that holds them all."""
        for sequence in self._row_sequences:
            sequence.advance(1)
            if sequence.length > self._shape.context_bucket:
                self._shape = self._shape._replace(context_bucket=context_bucket_for(sequence.length))

    def _write_masks(self, drafts: Drafts, masks: np.ndarray) -> None:
        for generation, first_row in self._first_rows.items():
            generation.write_masks(masks[first_row:], drafts.get(generation, NO_DRAFT))

    def _count_draws(self, drafts: Drafts, launches: int) -> dict[Generation, list[PendingScores]]:
        """Counts what the step just launched draws for each generation, and starts on any log-probabilities."""
        scores = {}
        for generation, first_row in self._first_rows.items():
            draws = 1 + drafts.get(generation, NO_DRAFT).length
            generation.drawn_or_in_flight += draws
            if not (drafts and generation.launches_in_graph):  # So that the figure does not depend on the last draft.
                generation.launches_in_graph = launches
            scores[generation] = generation.score_draws(self.decoder, first_row, draws)
        return scores

    def _hand_out(self, step: _StepInFlight) -> None:
        """Waits for a step, and gives each generation its tokens."""
        samplers = SAMPLER.records(step.samplers.read())
        self._latest_step_read_at = time.perf_counter()
        self.latest_step_s = step.stopwatch.seconds()
        if self.speculator and not step.includes_recording:
            self.speculator.times.record(step.rows, self.latest_step_s)
        if step.drafts:
            for generation in step.drafts:
                self._keep_accepted_states(generation, accepted=generation.new_token_count(samplers) - 1)
            self.invalidate_rows()
        for generation, scores in list(step.generations.items()):
            if not (generation.finished or generation.ended):
                generation.step_count += 1
                generation.accept(samplers, scores, step.drafts.get(generation, NO_DRAFT).tokens())

    def _keep_accepted_states(self, generation: Generation, accepted: int) -> None:
        """Lets a generation's recurrent layers go on from the rows of its last accepted draft token."""
        if accepted > 0:
            first_row = self._first_rows[generation] + accepted * len(generation.sequences)
            for row, sequence in enumerate(generation.sequences, first_row):
                self.decoder.keep_state_of_row(sequence, row)
