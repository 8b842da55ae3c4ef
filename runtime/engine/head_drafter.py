"""Draft tokens from a draft head: the model's own MTP layer, or an assistant."""

from collections.abc import Sequence

import numpy as np

from orbitquant.errors import InputError
from orbitquant.kernels.graph import HostCopy, Stopwatch
from orbitquant.kernels.op import round_up
from orbitquant.runtime.engine.draft import NO_DRAFT, Draft
from orbitquant.runtime.engine.draft_record import Acceptance, DraftingTimes
from orbitquant.runtime.engine.drafter import MAX_DRAFT_TOKENS, Drafter
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.head_runner import HeadRunner

_RECENT_TOKENS = 128
_TOKENS_PER_OUTLIER = 32
_ID_STEP = 32768  # A guess is recorded for each multiple of this.


class HeadDraft(Draft):
    """Tokens that the device draws into their rows, just before the step."""

    # `launch` sets these two.
    stopwatch: Stopwatch
    _tokens: HostCopy

    def __init__(self, runner: HeadRunner, generation: Generation, count: int) -> None:
        super().__init__([0] * count)
        self._runner = runner
        self._generation = generation
        self._rows_per_token = len(generation.sequences)
        self._rows = range(0)  # Of the step.

    def launch(self, first_row: int) -> None:
        runner = self._runner
        generation = self._generation
        sequence = generation.sequences[0]
        self._rows = range(first_row + self._rows_per_token, first_row + (1 + self.length) * self._rows_per_token)
        row_tokens = runner.decoder.input_tokens(self._rows)
        guess = runner.prepare(sequence, self.length, likely_ids(generation.request.id_range, generation.tokens))

        self.stopwatch = Stopwatch(row_tokens.device)
        runner.start(sequence, generation.sampler)
        for own_tokens in row_tokens.split(self._rows_per_token):
            guess.run()
            own_tokens.copy_(runner.token)
        self.stopwatch.stop()
        self._tokens = HostCopy(row_tokens[:: self._rows_per_token])

    def tokens(self) -> Sequence[int]:
        """Waits until they are drawn, but not for the step."""
        return list(map(int, self._tokens.read()))

    def settle_masks(self) -> Sequence[np.ndarray]:
        """The step's layers are running by now. Tokens that the constraint does not allow are withdrawn from it."""
        generation = self._generation
        try:
            lookahead = generation.lookahead()
            allowed = Draft.within_limits(self.tokens(), generation.request.end_ids, lookahead)
        except InputError:  # The mask of the request's own row will report it.
            allowed = NO_DRAFT
        self._runner.decoder.withdraw_draft_rows(self._rows[allowed.length * self._rows_per_token :])
        return allowed.settle_masks()


class HeadDrafter(Drafter):
    """Drafts for one generation with the network's draft head, which every step keeps up to date."""

    def __init__(
        self, runner: HeadRunner, acceptance: Acceptance, token_times: DraftingTimes, generation: Generation
    ) -> None:
        """All generations share `acceptance`, so that each need not find out anew that a head is of no use."""
        self._runner = runner
        self._token_times = token_times
        self._tokens = generation.tokens
        self._known = len(generation.tokens)
        self._acceptance = acceptance
        self._latest_draft: HeadDraft | None = None

    def chances(self) -> list[float]:
        new_tokens = self._tokens[self._known :]
        if new_tokens:
            draft = self._latest_draft
            self._acceptance.learn(draft.tokens() if draft else [], new_tokens)
            if draft:
                self._token_times.record(draft.stopwatch.seconds() / draft.length)
            self._known = len(self._tokens)
            self._latest_draft = None
        return [self._acceptance.chance] * MAX_DRAFT_TOKENS

    def seconds_per_token(self, step_rows: int) -> float:
        return self._token_times.seconds(step_rows)

    def make_draft(self, generation: Generation, count: int) -> Draft:
        self._latest_draft = HeadDraft(self._runner, generation, count)
        return self._latest_draft


def likely_ids(allowed: range, reply: Sequence[int]) -> range:
    """The opening of the allowed ids that is worth drafting from, since it holds nearly all of a reply's recent tokens.

    Most of a guess's time goes into the head's rows. A tokenizer numbers its tokens roughly by their frequency, so a
    text in a common language needs only the first of those rows.
    """
    recent = sorted(reply[-_RECENT_TOKENS:], reverse=True)
    if not recent:
        return allowed
    highest = recent[len(recent) // _TOKENS_PER_OUTLIER]
    return range(allowed.start, min(allowed.stop, round_up(highest + 1, _ID_STEP)))
