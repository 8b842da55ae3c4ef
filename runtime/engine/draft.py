"""The draft tokens that one step checks for a request."""

from collections.abc import Collection, Sequence
from itertools import takewhile

import numpy as np

from orbitquant.runtime.engine.constraint import Lookahead


class Draft:
    """Draft tokens that the host knows before their step. A subclass has the device draw them on the way."""

    def __init__(self, tokens: Sequence[int] = (), masks: Sequence[np.ndarray] = ()) -> None:
        self.length = len(tokens)
        self.row_tokens = tokens  # What its rows are set to.
        self._masks = masks

    @staticmethod
    def within_limits(tokens: Sequence[int], end_ids: Collection[int], lookahead: Lookahead | None) -> "Draft":
        """The tokens before the first end id and the first that a constraint forbids. It closes the lookahead."""
        kept = list(takewhile(lambda token: token not in end_ids, tokens))
        if lookahead is None:
            return Draft(kept)
        lookahead.follow(kept)
        lookahead.close()
        return Draft(lookahead.tokens[: len(kept)], lookahead.masks[: len(kept) + 1])

    def launch(self, first_row: int) -> None:
        """Starts any work that fills in its rows. Those have just been set, from the request's first row on."""

    def tokens(self) -> Sequence[int]:
        """Its tokens, once it has been launched."""
        return self.row_tokens

    def settle_masks(self) -> Sequence[np.ndarray]:
        """Under a constraint, the mask of the request's own row and those of the tokens that may be accepted."""
        return self._masks


NO_DRAFT = Draft()
