"""What a decode step is given, and what it is recorded for."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch

from orbitquant.runtime.engine.samplers import IDLE_SAMPLER
from orbitquant.runtime.engine.sequence import PagedSequence

# Fills in a step's masks, int32 [rows, words], for the rows that have a constraint.
WriteMasks = Callable[[np.ndarray], object]


class Row(NamedTuple):
    """One input token of a step. The step caches it, and draws the token that follows."""

    sequence: PagedSequence
    position: int
    token: int
    sampler: int = IDLE_SAMPLER
    draft_depth: int = 0  # How many of the tokens up to and including its own are draft tokens.

    @classmethod
    def next_of(cls, sequence: PagedSequence, sampler: int = IDLE_SAMPLER) -> "Row":
        """The row for a sequence's first token that is not cached."""
        return cls(sequence, sequence.length, sequence.tokens[sequence.length], sampler)


class DrawShape(NamedTuple):
    """What the sampling ops of a step are recorded for."""

    ids: range  # Only the head's rows for these are read.
    selective: bool  # Whether some request can use the selected-logit head.
    masked: bool  # Whether some request has a constraint.
    captured: bool  # Whether the sampling ops are part of the graph.
    generator: torch.Generator | None  # It makes the noise, in place of Philox.


class StepShape(NamedTuple):
    """The key of a recorded step. All steps of one shape replay the same graphs."""

    rows: int
    context_bucket: int  # Every row's position is less.
    draw: DrawShape | None  # None for teacher forcing, which wants all the logits and no token.
    of_draft_head: bool = False  # It is one guess of the draft head, and no step of the model.
