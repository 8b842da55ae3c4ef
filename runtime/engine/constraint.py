"""What the engine needs of a grammar."""

from typing import Protocol

import numpy as np


class Constraint(Protocol):
    """One reply's place in its grammar. A method raises InputError if the grammar cannot be followed any further."""

    def write_mask(self, words: np.ndarray) -> None:
        """Sets the bit of each id that may come next, in int32 words that are all zero."""

    def accept(self, token: int) -> None:
        """Moves past a token that the mask allowed."""

    @property
    def is_complete(self) -> bool:
        """Whether nothing but an end id can follow."""
