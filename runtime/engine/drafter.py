"""The interface of whatever drafts tokens, and the simplest drafter: the text that a grammar forces."""

from abc import ABC, abstractmethod

from orbitquant.errors import InputError
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.constraint import Constraint, Lookahead
from orbitquant.runtime.engine.draft import NO_DRAFT, Draft
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.slices import Slices

MAX_DRAFT_TOKENS = MAX_DECODE_ROWS - 1
_FORCED_CHANCE = 0.97  # The text is certain, but the model may split it into other tokens.


class Drafter(ABC):
    """A source of draft tokens for one generation.

    Before a step, the Speculator asks each of a generation's drafters for its `chances`, and weighs them against its
    `seconds_per_token`. Only the one that it chooses, if any, is asked to `catch_up` and then to `make_draft`.
    """

    @abstractmethod
    def chances(self) -> list[float]:
        """For each token that it could draft now, the chance of acceptance if those before it are accepted.

        Here it reads the generation's new tokens, and learns from them. That must be cheap.
        """

    def seconds_per_token(self, step_rows: int) -> float:
        """How long it takes to draft a token, at a time when the model's steps have so many rows."""
        return 0.0

    def catch_up(self) -> Slices | None:
        """Any long work that must come before a draft, such as a prefill. It runs as the generation's own."""
        return None

    @abstractmethod
    def make_draft(self, generation: Generation, count: int) -> Draft:
        """A draft of up to `count` tokens. The generation has the pages for them."""

    def close(self) -> None:  # noqa: B027 (most drafters hold nothing)
        """Gives back whatever it holds, since the generation has stopped running."""


class HostDrafter(Drafter):
    """A drafter whose tokens the host knows before their step, so that those which a constraint forbids get no row."""

    @abstractmethod
    def draft(self, count: int, lookahead: Lookahead | None) -> list[int]:
        """Up to `count` draft tokens. Under a constraint, it may use `lookahead` to draft only what is allowed."""

    def make_draft(self, generation: Generation, count: int) -> Draft:
        try:
            lookahead = generation.lookahead()
        except InputError:  # The plain step will report it.
            return NO_DRAFT
        return Draft.within_limits(self.draft(count, lookahead), generation.request.end_ids, lookahead)


class ForcedTokens(HostDrafter):
    """Drafts the text that must come next under a generation's constraint."""

    def __init__(self, generation: Generation, constraint: Constraint) -> None:
        self._generation = generation
        self._constraint = constraint
        self._tokens: list[int] = []

    def chances(self) -> list[float]:
        self._tokens = []
        with self._generation.failing_alone():
            self._tokens = self._constraint.forced_tokens()[:MAX_DRAFT_TOKENS]
        return [_FORCED_CHANCE] * len(self._tokens)

    def draft(self, count: int, lookahead: Lookahead | None) -> list[int]:
        return self._tokens[:count]
