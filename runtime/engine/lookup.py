"""Prompt lookup: drafts that a text goes on as it did the last time that its latest tokens came up."""

import sys
from collections.abc import Sequence
from itertools import cycle, islice

from orbitquant.runtime.engine.constraint import Lookahead
from orbitquant.runtime.engine.drafter import MAX_DRAFT_TOKENS, HostDrafter

# The lengths of a match that are tried, each with how often the token after such a match is accepted. A request's own
# record soon replaces these chances.
_FIRST_CHANCES = {1: 0.1, 2: 0.25, 3: 0.45, 4: 0.6, 6: 0.7, 10: 0.85}
# Each accepted token makes a match longer. Any length then shares the chance of the longest tried one within it.
_ROUNDED_LENGTHS = {
    length: max(tried for tried in _FIRST_CHANCES if tried <= length)
    for length in range(1, max(_FIRST_CHANCES) + MAX_DRAFT_TOKENS)
}
_LEARNING_RATE = 0.1


class Lookup(HostDrafter):
    """Drafts from a sequence's own tokens. It learns from each of its drafts, also from those that no step checked."""

    def __init__(self, tokens: Sequence[int]) -> None:
        """`tokens` is the sequence's own list, which may only grow."""
        self._tokens = tokens
        self._text = ""  # A character for each token, since str.rfind needs no index and takes microseconds.
        self._chances = dict(_FIRST_CHANCES)
        self._match_length = 0
        self._draft: list[int] = []

    def chances(self) -> list[float]:
        new_tokens = self._tokens[len(self._text) :]
        if new_tokens:
            self._learn(new_tokens)
            self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in new_tokens])
            self._find_draft()
        lengths = range(self._match_length, self._match_length + len(self._draft))
        return [self._chances[_ROUNDED_LENGTHS[length]] for length in lengths]

    def draft(self, count: int, lookahead: Lookahead | None) -> list[int]:
        return self._draft[:count]

    def _learn(self, new_tokens: Sequence[int]) -> None:
        """Compares the previous draft with the tokens that really came, up to its first mistake."""
        for index, (drafted, token) in enumerate(zip(self._draft, new_tokens, strict=False)):
            length = _ROUNDED_LENGTHS[self._match_length + index]
            outcome = 1.0 if drafted == token else 0.0
            self._chances[length] += _LEARNING_RATE * (outcome - self._chances[length])
            if drafted != token:
                break

    def _find_draft(self) -> None:
        """Finds the longest ending of the text that came up before, and drafts what followed it the last time."""
        self._match_length = 0
        match_end = len(self._text) - 1
        for length in _FIRST_CHANCES:
            start = self._text.rfind(self._text[-length:], 0, match_end)
            if start < 0:
                break
            self._match_length = length
            match_end = start + length
        if not self._match_length:
            self._draft = []
            return
        # A match close to the end is a loop, which is likely to go round again.
        following = self._tokens[match_end : match_end + MAX_DRAFT_TOKENS]
        self._draft = list(islice(cycle(following), MAX_DRAFT_TOKENS))
