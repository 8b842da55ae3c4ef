"""What the engine needs of a grammar."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from orbitquant.errors import InputError


class Constraint(Protocol):
    """One reply's place in its grammar. A method raises InputError if the grammar cannot be followed any further."""

    def write_mask(self, words: np.ndarray) -> None:
        """Sets the bit of each id that may come next, in int32 words that are all zero."""

    def accept(self, token: int) -> None:
        """Moves past a token that the mask allowed."""

    def rewind(self, count: int) -> None:
        """Takes the latest tokens back, and with them any failure that they led to."""

    def forced_tokens(self) -> list[int]:
        """The tokens of the text that must come next, if there is any."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end id can follow."""


class Lookahead:
    """Follows guesses through a constraint, as far as it allows them, and keeps a mask for each row that they take."""

    def __init__(self, constraint: Constraint, words: int) -> None:
        self._constraint, self._words = constraint, words
        self.guesses: list[int] = []
        self.masks: list[np.ndarray] = []  # One more than there are guesses.
        self._moved = 0
        self._add_mask()

    def follow(self, guesses: Sequence[int]) -> bool:
        """Whether further guesses may follow these."""
        for token in guesses:
            if self._moved > len(self.guesses) or not self.masks[-1][token // 32] >> token % 32 & 1:
                return False
            self._moved += 1
            try:
                self._constraint.accept(token)
                if self._constraint.is_complete:
                    return False
                self._add_mask()
            except InputError:  # The reply itself may never get there.
                return False
            self.guesses.append(token)
        return True

    def close(self) -> None:
        """Puts the constraint back where it was."""
        if self._moved:
            self._constraint.rewind(self._moved)

    def _add_mask(self) -> None:
        self._constraint.write_mask(mask := np.zeros(self._words, np.int32))
        self.masks.append(mask)
