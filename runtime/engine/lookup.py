"""Guesses that a text goes on as it did the last time that its latest tokens came up."""

import sys
from bisect import bisect_right
from collections.abc import Sequence
from itertools import cycle, islice

# Lengths of a match, each with how often the token after it holds. A request's own record soon replaces these.
_FIRST_CHANCES = {1: 0.1, 2: 0.25, 3: 0.45, 4: 0.6, 6: 0.7, 10: 0.85}
_LENGTHS = tuple(_FIRST_CHANCES)
_LEARNING_RATE = 0.1


class Lookup:
    """It learns from each of its guesses, also from those that no step had a row for."""

    def __init__(self) -> None:
        self._text = ""  # A character for each token, since str.rfind needs no index and takes microseconds.
        self._chances = list(_FIRST_CHANCES.values())
        self._matched = 0
        self._guesses: list[int] = []

    def guess(self, tokens: Sequence[int], most: int) -> tuple[list[int], list[float]]:
        """The guesses after these tokens, and each one's chance if those before it hold. The tokens may only grow."""
        if news := tokens[len(self._text) :]:
            self._learn(news)
            self._text += "".join([chr(token % (sys.maxunicode + 1)) for token in news])
            self._matched, end = self._longest_match()
            # A match close to the end is a loop, which is likely to go round again.
            self._guesses = list(islice(cycle(tokens[end : end + most]), most)) if self._matched else []
        return self._guesses, [self._chances[_class_of(self._matched + ahead)] for ahead in range(len(self._guesses))]

    def _learn(self, news: Sequence[int]) -> None:
        for length, (guess, token) in enumerate(zip(self._guesses, news, strict=False), self._matched):
            self._chances[_class_of(length)] += _LEARNING_RATE * ((guess == token) - self._chances[_class_of(length)])
            if guess != token:
                break

    def _longest_match(self) -> tuple[int, int]:
        """The length of the longest ending that came up before, and where it last did end."""
        matched, end = 0, len(self._text) - 1
        for length in _LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, end)) < 0:
                break
            matched, end = length, start + length
        return matched, end


def _class_of(length: int) -> int:
    return bisect_right(_LENGTHS, length) - 1
