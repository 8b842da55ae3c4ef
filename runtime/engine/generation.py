"""The job that draws a request's tokens: the first from its prefill, and the rest from steps that it shares."""

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence

import numpy as np
import torch

from orbitquant.errors import NumericalError
from orbitquant.kernels.graph import HostCopy
from orbitquant.kernels.scoring import SAMPLER, Status
from orbitquant.runtime.engine.constraint import Constraint, Lookahead
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.draft import NO_DRAFT, Draft
from orbitquant.runtime.engine.job import Job, prefill
from orbitquant.runtime.engine.logprobs import PendingScores, TokenScore
from orbitquant.runtime.engine.masks import MaskMaker
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.engine.samplers import IDLE_SAMPLER
from orbitquant.runtime.engine.slices import Slices
from orbitquant.runtime.engine.step import Row

Listener = Callable[["Generation"], object]


class Generation(Job):
    """A request on its way through the scheduler, with the tokens that it has drawn.

    Its `work` is the prefill. After that, the StepQueue calls `prepare_step`, `rows` and `accept` for each step.
    """

    def __init__(self, request: Request, on_token: Listener | None = None, on_end: Listener | None = None) -> None:
        """The listeners are called on whichever thread runs the scheduler, and not after it has been cancelled."""
        new_positions = request.max_tokens - 1  # The last token that is drawn is never cached.
        super().__init__(request.prompts, new_positions, reuses_cache=request.reuses_cache)
        self.request = request
        self._on_token = on_token
        self._on_end = on_end

        self.tokens: list[int] = []  # Without an end id.
        self.drawn = 0  # How many tokens the host has seen, with any end id.
        self.drawn_or_in_flight = 0  # Those, and the ones that steps in flight will draw.
        self.status = Status.RUNNING
        self.own_error: Exception | None = None  # Of its listeners or its constraint, and so not of the model.
        self._scores: list[TokenScore] = []
        self._step_lacks_pages = False

        # These are made when it starts.
        self.sampler = IDLE_SAMPLER
        self.constraint: Constraint | None = None
        self.masks: MaskMaker | None = None

        # These are only reported.
        self.step_count = 0  # The decode steps whose tokens it has taken.
        self.drafts_checked = 0  # The draft tokens that were compared with a draw: up to each draft's first mistake.
        self.drafts_held = 0
        self.cached_tokens = 0  # Of the prompt.
        self._has_counted_cached_tokens = False  # Only once: after giving way, it finds its own pages in the cache.
        self.launches_in_graph = 0  # Of its latest step.
        self.started_at = 0.0  # By perf_counter, when its prefill began.

    @property
    def runs_alone(self) -> bool:
        return self.request.generator is not None

    @property
    def finished(self) -> bool:
        return self.status is not Status.RUNNING

    @property
    def lacks_pages(self) -> bool:
        return self.slice_lacks_pages or self._step_lacks_pages

    @property
    def needs_mask(self) -> bool:
        """Whether it has a constraint that has seen all its tokens, so that the next mask can be computed."""
        return (
            self.masks is not None
            and self.drawn_or_in_flight == self.drawn
            and not (self.finished or self.is_within_chunk)
        )

    def stop(self) -> None:
        """Ends it as if it had drawn an end id. `on_token` may call this."""
        self.status = Status.STOPPED

    def take_scores(self) -> list[TokenScore]:
        """The log-probabilities of the tokens drawn since the last call, an end id included, if it asks for them."""
        scores = self._scores
        self._scores = []
        return scores

    @contextlib.contextmanager
    def failing_alone(self) -> Iterator[None]:
        """Makes an error within the block end this generation, with that error, and no other."""
        try:
            yield
        except Exception as error:  # noqa: BLE001 (its caller gets it)
            self._fail(error)

    def _fail(self, error: Exception) -> None:
        if self.own_error is None:
            self.own_error = error
        if not self.finished:
            self.stop()

    # Its life as a job

    def start(self, decoder: Decoder) -> None:
        if self.request.constraint and self.constraint is None:
            self.constraint = self.request.constraint()
            self.masks = MaskMaker(self.constraint, decoder.mask_words)
        self.sampler = decoder.samplers.open(self.request, self.tokens)
        super().start(decoder)

    def work(self, decoder: Decoder) -> Slices:
        """Prefills what the cache lacks of each sequence, and draws a token."""
        if not self.started_at:
            self.started_at = time.perf_counter()
        last_hidden_states = []
        for sequence in self.sequences:
            if sequence.switches_rope_at(len(sequence.tokens)):
                decoder.cache.empty(sequence)
            yield from self.reuse_prefix(decoder, sequence)
            if not self._has_counted_cached_tokens:
                self.cached_tokens = sequence.length
                self._has_counted_cached_tokens = True
            hidden = yield from prefill(decoder, sequence, len(sequence.tokens))
            last_hidden_states.append(hidden)
        decoder.draw_after_prefill(self.request, self.sampler, torch.stack(last_hidden_states), self.write_masks)
        self.drawn_or_in_flight += 1
        scores = self.score_draws(decoder, first_row=0)
        samplers = SAMPLER.records(HostCopy(decoder.samplers.records).read())
        self.accept(samplers, scores)

    def can_recompute(self, decoder: Decoder) -> bool:
        return decoder.may_change_chunks(self.reuses_cache)

    def suspend(self, decoder: Decoder) -> None:
        """Gives its rows and pages up. It must have left the steps in flight, whose tokens it will draw again."""
        is_between_steps = self.drawn_or_in_flight == self.drawn and not self.pending_work
        for sequence in self.sequences:
            sequence.has_final_state = is_between_steps
        self.drawn_or_in_flight = self.drawn
        self._step_lacks_pages = False
        super().suspend(decoder)

    def release(self, decoder: Decoder) -> None:
        if self.status is Status.NOT_FINITE:
            for sequence in self.sequences:
                decoder.cache.withdraw(sequence)
        super().release(decoder)
        if self.sampler != IDLE_SAMPLER:
            decoder.samplers.close(self.sampler)
            self.sampler = IDLE_SAMPLER
        if self.request.generator:
            decoder.forget_generator(self.request.generator)
        if self.masks:
            self.masks.end_thread()

    def end(self, error: BaseException | None) -> None:
        if self.status is Status.NOT_FINITE:
            error = NumericalError(
                f"the logits for new token {len(self.tokens) + 1} are NaN or infinite. "
                "The weights are probably damaged; download or quantize them again."
            )
        if self.masks:
            self.masks.end_thread()
        self.error = self.own_error or error
        try:
            with self.failing_alone():
                if self._on_end and not self.cancelled:
                    self._on_end(self)
        finally:
            self._on_token = None
            self._on_end = None
            super().end(self.error or self.own_error)  # Last, since other threads may read the outcome from then on.

    # Its part in a decode step

    def prepare_step(self, decoder: Decoder) -> bool:
        """Takes the pages for one more step. False if it cannot take part in that step."""
        self._step_lacks_pages = False
        if self.pending_work or self.finished or self.drawn_or_in_flight == self.request.max_tokens:
            return False
        for sequence in self.sequences:
            if sequence.length == sequence.rope_switch and not sequence.uses_long_rope:
                # Past this length LongRoPE rotates all keys by other angles. So once the steps in flight have
                # delivered their tokens, the generation goes back to prefill.
                if self.drawn_or_in_flight == len(self.tokens):
                    self.pending_work = self.work(decoder)
                return False
            if sequence.length == sequence.capacity and not decoder.cache.extend(sequence, sequence.length + 1):
                self._step_lacks_pages = True
                return False
        return self._take_due_snapshots(decoder)

    def _take_due_snapshots(self, decoder: Decoder) -> bool:
        """Saves the recurrent states that are due. False if the steps in flight must deliver their tokens first."""
        snapshots = decoder.cache.snapshots
        if snapshots is None:
            return True
        if self.drawn_or_in_flight > self.drawn:
            return not any(snapshots.is_due(sequence) for sequence in self.sequences)
        for sequence in self.sequences:
            snapshots.save_if_due(sequence)
        return True

    def most_draft_tokens(self) -> int:
        """How many draft tokens its next step may check. None may pass its token limit or LongRoPE's switch."""
        if self.request.generator:  # Its noise serves only one row.
            return 0
        if self.masks and not self.masks.may_look_ahead:
            return 0
        most = self.request.max_tokens - self.drawn_or_in_flight - 1
        for sequence in self.sequences:
            if sequence.rope_switch is not None and not sequence.uses_long_rope:
                most = min(most, sequence.rope_switch - sequence.length - 1)
        return most

    def lookahead(self) -> Lookahead | None:
        """A way to follow draft tokens through its constraint, if it has one."""
        if self.constraint is None or self.masks is None:
            return None
        return Lookahead(self.constraint, self.masks.words)

    def rows(self, draft_tokens: Sequence[int]) -> list[Row]:
        """Its rows in a step: one for each of its sequences, and as many again for each draft token.

        Only the first sequence's rows draw. Under guidance, the second's supply the negative prompt's logits.
        """
        drawing, *guiding = self.sequences
        rows = [Row.next_of(drawing, self.sampler)]
        rows += [Row.next_of(sequence) for sequence in guiding]
        for depth, token in enumerate(draft_tokens, 1):
            rows.append(Row(drawing, drawing.length + depth, token, self.sampler, depth))
            for sequence in guiding:
                rows.append(Row(sequence, sequence.length + depth, token))
        return rows

    def write_masks(self, masks: np.ndarray, draft: Draft = NO_DRAFT) -> None:
        """Writes the masks of its rows into `masks` [rows, words], which begins at its first row of the step."""
        if self.masks is None:
            return
        with self.failing_alone():
            own_masks = draft.settle_masks() or [self.masks.next_mask()]
            drawing_rows = masks[:: len(self.sequences)]
            drawing_rows[: len(own_masks)] = own_masks

    def score_draws(self, decoder: Decoder, first_row: int, count: int = 1) -> list[PendingScores]:
        """Starts on the log-probabilities of the `count` tokens that it has just drawn, if it asks for them."""
        alternatives = self.request.logprobs
        if alternatives is None:
            return []
        rows_per_token = len(self.sequences)
        return [decoder.score_draw(first_row + depth * rows_per_token, alternatives) for depth in range(count)]

    def new_token_count(self, samplers: np.ndarray) -> int:
        """How many tokens a step has yielded for it, by a copy of the samplers' records from after that step."""
        return int(samplers[self.sampler]["step"]) - self.drawn

    def accept(self, samplers: np.ndarray, scores: list[PendingScores], draft_tokens: Sequence[int] = ()) -> None:
        """Takes a step's tokens, or its end, from a copy of the samplers' records.

        The device has already checked the draft. So the new tokens are the draft tokens that equalled the model's own
        draws, and then one more that the model drew.
        """
        record = samplers[self.sampler]
        status = Status(record["status"])
        count = self.new_token_count(samplers)
        if draft_tokens:
            self.drafts_checked += min(count, len(draft_tokens))
            self.drafts_held += max(0, count - 1)
            self._take_back(1 + len(draft_tokens) - count)
        for index in range(count):
            if self.finished:  # A listener or the constraint has stopped it, and the later tokens are dropped.
                return
            if scores:
                self._scores += scores[index].read()
            if index < count - 1:
                self._append(draft_tokens[index])
            else:
                self._append_last(int(record["token"]), status)
        if not self.finished:
            self.status = status

    def _take_back(self, rejected: int) -> None:
        """Forgets the positions of rejected draft tokens, which the next step writes again."""
        self.drawn_or_in_flight -= rejected
        for sequence in self.sequences:
            sequence.rewind_to(sequence.length - rejected)

    def _append_last(self, token: int, status: Status) -> None:
        """Appends the last token of a step, after which the sampler had this status."""
        if status is not Status.NOT_FINITE:  # That would be about the next token, and this one is sound.
            self.status = status
        self._append(token)
        # Steps in flight skip a sampler that has ended, but know nothing of a stop string or a complete grammar.
        sampler_has_ended = status in (Status.STOPPED, Status.LENGTH)
        was_last_step = status is Status.RUNNING and self.finished and self.drawn_or_in_flight == self.drawn
        if sampler_has_ended or was_last_step:
            for sequence in self.sequences:
                sequence.has_final_state = True

    def _append(self, token: int) -> None:
        """Adds a token to its sequences. Unless that is an end id, the constraint and the listener get it too."""
        self.drawn += 1
        for sequence in self.sequences:
            sequence.tokens.append(token)
        if self.status is Status.STOPPED:
            return
        self.tokens.append(token)
        if self.masks:
            self.masks.forget_mask()
        try:
            if self.constraint:
                self.constraint.accept(token)
                if self.constraint.is_complete:  # A step that can only draw an end id is not worth running.
                    self.stop()
            if self._on_token:
                self._on_token(self)
        except Exception as error:  # noqa: BLE001 (its caller gets it)
            self._fail(error)
