"""How long a step takes for each number of rows, as measured on this machine just now."""

from collections import defaultdict, deque
from functools import partial
from statistics import median_low

_KEPT_SAMPLES = 5
_LEAST_SAMPLES = 3
_HOPED_GROWTH = 1.05  # For each row more than has been measured. It is low, so that more rows get their try.
_DRIFT_RATE = 0.25
_LARGEST_DRIFT = 2  # A step that is off by more than this factor counts as off by this factor.
_STEPS_BETWEEN_FORGETTING = 1024


class StepTimes:
    """Estimates a step's time from its number of rows.

    Times drift with the context's length and the machine's load, for all numbers of rows alike. So they are kept as
    multiples of one unit, which follows the steps that repeat the previous number of rows.
    """

    def __init__(self) -> None:
        self.unit_s = 1.0
        # Both are by the number of rows, and in units.
        self._samples: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_KEPT_SAMPLES))
        self._medians: dict[int, float] = {}
        self._previous_rows = 0
        self.step_count = 0

    @property
    def is_empty(self) -> bool:
        return not self._medians

    def seconds(self, rows: int) -> float:
        """The expected time of a step. For a number of rows that has not been measured, it is a hopeful one."""
        if rows in self._medians:
            return self.unit_s * self._medians[rows]
        nearest = max([known for known in self._medians if known < rows] or [min(self._medians)])
        return self.unit_s * self._medians[nearest] * _HOPED_GROWTH ** (rows - nearest)

    def record(self, rows: int, seconds: float) -> None:
        """Learns from a step that has been timed."""
        samples = self._samples[rows]
        if rows == self._previous_rows and len(samples) >= _LEAST_SAMPLES:
            drift = seconds / self.seconds(rows)
            self.unit_s *= min(max(drift, 1 / _LARGEST_DRIFT), _LARGEST_DRIFT) ** _DRIFT_RATE
        else:
            samples.append(seconds / self.unit_s)
            self._medians[rows] = median_low(samples)
        self._previous_rows = rows
        self.step_count += 1
        if self.step_count % _STEPS_BETWEEN_FORGETTING == 0:
            self._forget_all_but({rows, min(self._medians)})

    def _forget_all_but(self, kept_rows: set[int]) -> None:
        """Drops measurements, since a number of rows with one unlucky time would otherwise never be tried again."""
        for rows in self._medians.keys() - kept_rows:
            del self._medians[rows]
            del self._samples[rows]
