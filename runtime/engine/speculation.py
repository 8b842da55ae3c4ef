"""Speculative decoding: fills a step's spare rows with draft tokens, as far as they are likely to pay.

A step with a few rows takes hardly longer than one with a single row. A draft token's row draws with the very noise
that plain decoding would use at its position, and the `commit` op accepts a draft token only if the row before it drew
that same token. So no choice that is made here changes a token: it changes only how many come from one step.
"""

from collections.abc import Sequence
from typing import NamedTuple

from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.draft import NO_DRAFT, Draft
from orbitquant.runtime.engine.draft_model import DraftModel, ModelDrafter
from orbitquant.runtime.engine.draft_record import Acceptance, DraftingTimes
from orbitquant.runtime.engine.drafter import Drafter, ForcedTokens
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.head_drafter import HeadDrafter
from orbitquant.runtime.engine.head_runner import HeadRunner
from orbitquant.runtime.engine.lookup import Lookup
from orbitquant.runtime.engine.step_times import StepTimes

_LEAST_GAIN = 1.08  # A smaller one is within the noise of the times, and may be a loss.


class DraftChoice(NamedTuple):
    """Who is to draft for a generation, and how many tokens."""

    drafter: Drafter
    length: int


Plan = dict[Generation, DraftChoice]


class _StepEstimate(NamedTuple):
    """What a step would cost and yield."""

    rows: int
    tokens: float  # Expected.
    drafting_s: float


class Speculator:
    """Chooses and makes the drafts of each step. The StepQueue calls `plan`, `start_catching_up` and `draft` in turn."""

    def __init__(self, decoder: Decoder, draft_decoder: Decoder | None) -> None:
        self._decoder = decoder
        self.times = StepTimes()
        self.draft_model = DraftModel(draft_decoder, decoder.samplers, self.times) if draft_decoder else None
        # How long the device waits for the host before a step with drafts. A queue hides that from plain steps.
        self.idle_times = DraftingTimes(self.times, hoped_step_share=0)
        head = decoder.network.draft_head
        self._head_runner = HeadRunner(decoder, head) if head else None
        self._head_acceptance = Acceptance()
        self._head_times = DraftingTimes(self.times)
        # If set, a generation's last drafter drafts so many tokens in every step, so that it can be measured.
        self.fixed_length: int | None = None
        self._drafters: dict[Generation, list[Drafter]] = {}

    def plan(self, batch: Sequence[Generation]) -> Plan:
        """The drafts that promise the most tokens a second for the step as a whole. Often there are none.

        The generations choose one after another, each from the rows that those before it have left.
        """
        if self.times.is_empty and not self.fixed_length:
            return {}
        plan: Plan = {}
        plain_rows = sum([len(generation.sequences) for generation in batch])
        step = _StepEstimate(plain_rows, tokens=len(batch), drafting_s=0.0)
        least_gain = _LEAST_GAIN ** (1 / len(batch))  # Each generation has to bring its share.
        most_rows = min(MAX_DECODE_ROWS, plain_rows + self._decoder.most_following_rows)
        for generation in batch:
            order, step = self._best_order(generation, step, least_gain, most_rows)
            if order:
                plan[generation] = order
        return plan

    def start_catching_up(self, plan: Plan) -> bool:
        """Gives each generation any work that its drafter must do first. True if the step has to wait for such work."""
        for generation, order in plan.items():
            generation.pending_work = order.drafter.catch_up()
        return any(generation.pending_work for generation in plan)

    def draft(self, plan: Plan) -> dict[Generation, Draft]:
        """Makes the planned drafts. A generation that would have to wait for pages gets an empty one."""
        cache = self._decoder.cache
        drafts = dict.fromkeys(plan, NO_DRAFT)
        for generation, order in plan.items():
            if all(cache.extend(sequence, sequence.length + 1 + order.length) for sequence in generation.sequences):
                with generation.failing_alone():
                    drafts[generation] = order.drafter.make_draft(generation, order.length)
        return drafts

    def leave(self, generation: Generation) -> None:
        """Closes the drafters of a generation that has stopped running."""
        for drafter in self._drafters.pop(generation, ()):
            drafter.close()

    def _make_drafters(self, generation: Generation) -> list[Drafter]:
        """All the sources of draft tokens that a generation has. Among equally good ones, the first is chosen."""
        drafters: list[Drafter] = []
        if generation.constraint:
            drafters.append(ForcedTokens(generation, generation.constraint))
        drafters.append(Lookup(generation.sequences[0].tokens))
        if self._head_runner:
            drafters.append(HeadDrafter(self._head_runner, self._head_acceptance, self._head_times, generation))
        if self.draft_model:
            drafters.append(ModelDrafter(self.draft_model, generation))
        return drafters

    def _best_order(
        self, generation: Generation, step: _StepEstimate, least_gain: float, most_rows: int
    ) -> tuple[DraftChoice | None, _StepEstimate]:
        """The order that speeds a step up most, if any does so by `least_gain`, and the step with that order."""
        rows_per_token = len(generation.sequences)
        most = min(generation.most_draft_tokens(), (most_rows - step.rows) // rows_per_token)
        if most <= 0:
            return None, step
        if generation not in self._drafters:
            self._drafters[generation] = self._make_drafters(generation)
        if self.fixed_length:
            drafter = self._drafters[generation][-1]
            length = min(self.fixed_length, most, len(drafter.chances()))
            order = DraftChoice(drafter, length) if length else None
            return order, step._replace(rows=step.rows + length * rows_per_token)

        best_order = None
        best_step = step
        best_rate = least_gain * step.tokens / (self.times.seconds(step.rows) + step.drafting_s)
        # The first draft of a step drains the queue. A constraint does that anyway.
        idle_s = 0.0 if step.drafting_s or generation.constraint else self.idle_times.seconds(step.rows)
        for drafter in self._drafters[generation]:
            chances = drafter.chances()[:most]
            token_s = drafter.seconds_per_token(step.rows)
            rows, tokens, drafting_s = step
            drafting_s += idle_s
            chance_so_far = 1.0  # That this draft token is accepted, and all those before it.
            for count, chance in enumerate(chances, 1):
                chance_so_far *= chance
                rows += rows_per_token
                tokens += chance_so_far
                drafting_s += token_s
                rate = tokens / (self.times.seconds(rows) + drafting_s)
                if rate > best_rate:
                    best_order = DraftChoice(drafter, count)
                    best_step = _StepEstimate(rows, tokens, drafting_s)
                    best_rate = rate
        return best_order, best_step
