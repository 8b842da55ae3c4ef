"""Draft tokens from a smaller model. It draws with the request's own noise, so it often agrees even when sampling."""

from dataclasses import replace
from functools import partial

import numpy as np

from orbitquant.errors import InputError
from orbitquant.kernels.graph import Stopwatch
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.constraint import Lookahead
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.draft_record import Acceptance, DraftingTimes
from orbitquant.runtime.engine.drafter import MAX_DRAFT_TOKENS, HostDrafter
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.samplers import IDLE_SAMPLER, Samplers
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.sizes import context_bucket_for
from orbitquant.runtime.engine.slices import Progress, Slices
from orbitquant.runtime.engine.step import Row, StepShape, WriteMasks
from orbitquant.runtime.engine.step_times import StepTimes

_LONGEST_LAG = 4 * MAX_DECODE_ROWS  # In tokens, that steps make up for. Beyond it a prefill is quicker.


class DraftModel:
    """What all generations share of a draft model: its decoder, with its own cache, and its measured speed."""

    def __init__(self, decoder: Decoder, target_samplers: Samplers, target_times: StepTimes) -> None:
        """The target is the large model, which checks the drafts."""
        self.decoder = decoder
        self.target_samplers = target_samplers
        self.token_times = DraftingTimes(target_times)


class ModelDrafter(HostDrafter):
    """One generation's sequence in a draft model. It never waits for pages: without them it gives up for good."""

    def __init__(self, model: DraftModel, generation: Generation) -> None:
        self._model = model
        self._decoder = model.decoder
        self._generation = generation
        # It sees only the placeholders of any images.
        self._request = replace(generation.request, negative_prompt=None, logprobs=None, spans=())
        self._acceptance = Acceptance()
        self._latest_draft: list[int] = []
        self._sampler = IDLE_SAMPLER
        self._sequence = self._open_sequence()  # None once it has given up.
        if self._sequence:
            self._sampler = self._decoder.samplers.open(self._request)

    def chances(self) -> list[float]:
        sequence = self._sequence
        if sequence is None:
            return []
        known = len(sequence.tokens)
        new_tokens = self._generation.sequences[0].tokens[known:]
        if new_tokens:
            accepted = self._acceptance.learn(self._latest_draft, new_tokens)
            self._latest_draft = []
            sequence.tokens += new_tokens
            # What it cached of the accepted draft tokens stays valid. The latest token must be left for a step.
            sequence.rewind_to(min(known + accepted, len(sequence.tokens) - 1))
        room = max(0, sequence.final_length - len(sequence.tokens))
        return [self._acceptance.chance] * min(room, MAX_DRAFT_TOKENS)

    def seconds_per_token(self, step_rows: int) -> float:
        return self._model.token_times.seconds(step_rows)

    def catch_up(self) -> Slices | None:
        sequence = self._sequence
        assert sequence
        lag = len(sequence.tokens) - sequence.length
        if not sequence.capacity or lag > _LONGEST_LAG or sequence.switches_rope_at(len(sequence.tokens)):
            return self._prefill(sequence)
        return None

    def draft(self, count: int, lookahead: Lookahead | None) -> list[int]:
        sequence = self._sequence
        assert sequence
        recorded_before = len(self._decoder.recorded_steps)
        stopwatch = Stopwatch(self._decoder.network.backend.device)
        if not self._decoder.cache.extend(sequence, len(sequence.tokens) + count - 1):
            self.close()
            return []
        self._latest_draft = self._decode(sequence, count, lookahead)
        stopwatch.stop()
        includes_recording = len(self._decoder.recorded_steps) != recorded_before
        if self._latest_draft and not includes_recording:
            self._model.token_times.record(stopwatch.seconds() / len(self._latest_draft))
        return self._latest_draft

    def close(self) -> None:
        if self._sequence:
            self._decoder.cache.close([self._sequence])
            self._decoder.samplers.close(self._sampler)
            self._sequence = None

    def _open_sequence(self) -> PagedSequence | None:
        """Opens the request's prompt in the draft model. None if that lacks the positions, the ids or the memory."""
        request = self._request
        network = self._decoder.network
        new_positions = min(request.max_tokens, network.max_length - len(request.prompt))
        largest_id = max(*request.prompt, request.id_range[-1])
        if new_positions <= 0 or largest_id >= network.architecture.vocabulary:
            return None
        try:
            [sequence] = self._decoder.cache.open(request.prompts, new_positions, renews_claims=True)
        except InputError:
            return None
        sequence.may_rechunk = True  # Its bits decide only which tokens are drafted.
        return sequence

    def _prefill(self, sequence: PagedSequence) -> Slices:
        """Caches all tokens but the latest."""
        cache = self._decoder.cache
        if sequence.switches_rope_at(len(sequence.tokens)):
            cache.empty(sequence)
        if not sequence.capacity:
            for progress in cache.restore(sequence):
                if progress is Progress.NEEDS_PAGES:
                    self.close()
                    return
                yield progress
            if not cache.start_from_prefix(sequence):
                self.close()
                return
        while sequence.length < len(sequence.tokens) - 1:
            chunk_end = self._decoder.chunk_end(sequence, len(sequence.tokens) - 1)
            if not cache.extend(sequence, chunk_end):
                self.close()
                return
            yield from self._decoder.prefill(sequence, chunk_end)

    def _decode(self, sequence: PagedSequence, count: int, lookahead: Lookahead | None) -> list[int]:
        """Draws up to `count` tokens after the known ones. Without a constraint, it waits for the device only once."""
        decoder = self._decoder
        states = decoder.cache.states
        known = len(sequence.tokens)
        decoder.samplers.imitate(self._sampler, self._model.target_samplers, self._generation.sampler, known)
        shape = StepShape(1, context_bucket_for(known + count), decoder.draw_shape([self._request]))
        write_masks = partial(_write_next_mask, lookahead) if lookahead else None

        while sequence.length < known:
            self._feed_known_tokens(sequence, shape, write_masks)
        if states:
            states.set_aside(sequence)
        for _ in range(count - 1):
            if lookahead and not lookahead.follow(decoder.samplers.read_history(self._sampler, known)):
                break
            decoder.step(shape, write_masks)
            sequence.advance(1)
        if states:  # They cannot be rewound to a draft token, so the accepted ones will be fed in again.
            states.bring_back(sequence)
            sequence.rewind_to(known)
        return decoder.samplers.read_history(self._sampler, known)

    def _feed_known_tokens(self, sequence: PagedSequence, shape: StepShape, write_masks: WriteMasks | None) -> None:
        """Caches up to 8 known tokens in one step. The row of the latest known token draws the first draft token."""
        rows = []
        for position in range(sequence.length, len(sequence.tokens))[: 1 + self._decoder.most_following_rows]:
            is_latest = position == len(sequence.tokens) - 1
            rows.append(
                Row(sequence, position, sequence.tokens[position], self._sampler if is_latest else IDLE_SAMPLER)
            )
        self._decoder.set_rows(rows)
        self._decoder.step(shape._replace(rows=len(rows)), write_masks)
        sequence.advance(len(rows))
        last_row = len(rows) - 1
        if last_row:
            self._decoder.move_row_first(last_row)
            self._decoder.keep_state_of_row(sequence, last_row)


def _write_next_mask(lookahead: Lookahead, masks: np.ndarray) -> None:
    """Gives every row of `masks` [rows, words] the mask that follows the tokens drafted so far."""
    mask = lookahead.masks[-1]
    words = min(masks.shape[1], len(mask))  # The two models' heads may be padded differently.
    masks[:, :words] = mask[:words]
