"""What a drafter that runs a network has measured of itself: how often it is right, and how long it takes."""

from collections import deque
from collections.abc import Sequence
from statistics import median_low

from orbitquant.runtime.engine.prefix_index import common_length
from orbitquant.runtime.engine.step_times import StepTimes

# A drafter starts as if so many of so many tokens had held. That is little, so that three mistakes stop a bad one.
_FIRST_HELD = 1.5
_FIRST_CHECKED = 2
# How much of its record is kept at each token that is checked, and at each that it did not draft. The second lets a
# drafter that did badly have another try about every 60 tokens.
_KEPT_WHEN_CHECKED = 0.97
_KEPT_WHEN_IDLE = 0.995

_HOPED_STEP_SHARE = 0.1  # Of the model's step, for each draft token, until that has been measured.
_KEPT_TIMES = 5
_LEAST_TIMES = 3
_STEPS_UNTIL_FORGOTTEN = 512


class Acceptance:
    """The recent share of a drafter's tokens that have held."""

    def __init__(self) -> None:
        self._held = 0.0
        self._checked = 0.0

    @property
    def chance(self) -> float:
        """That a draft token is accepted, if those before it are."""
        return (self._held + _FIRST_HELD) / (self._checked + _FIRST_CHECKED)

    def learn(self, draft: Sequence[int], new_tokens: Sequence[int]) -> int:
        """Compares a draft, which may be empty, with the tokens that really came. Returns how many of it held."""
        held = common_length(draft, new_tokens)
        checked = min(held + 1, len(draft), len(new_tokens))
        kept = _KEPT_WHEN_CHECKED**checked if draft else _KEPT_WHEN_IDLE ** len(new_tokens)
        self._held = kept * self._held + held
        self._checked = kept * self._checked + checked
        return held


class DraftingTimes:
    """How long some work for drafts takes, such as one token. It is kept in the unit of the steps, to follow their drift.

    The work is timed only when it is chosen. So a few slow times count for nothing, and all are forgotten after a while.
    """

    def __init__(self, step_times: StepTimes, hoped_step_share: float = _HOPED_STEP_SHARE) -> None:
        self._step_times = step_times
        self._hoped_step_share = hoped_step_share
        self._samples = deque[float](maxlen=_KEPT_TIMES)
        self._latest_step = 0

    def seconds(self, step_rows: int) -> float:
        """The expected time, when the model's steps have so many rows."""
        if self._step_times.step_count - self._latest_step > _STEPS_UNTIL_FORGOTTEN:
            self._samples.clear()
        if len(self._samples) < _LEAST_TIMES:
            return self._hoped_step_share * self._step_times.seconds(step_rows)
        return median_low(self._samples) * self._step_times.unit_s

    def record(self, seconds: float) -> None:
        self._samples.append(seconds / self._step_times.unit_s)
        self._latest_step = self._step_times.step_count
