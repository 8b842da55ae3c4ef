"""How long a step takes for each number of rows, as measured on this machine just now."""

from collections import defaultdict, deque
from functools import partial
from statistics import median_low

_KEPT_SAMPLES, _LEAST_SAMPLES = 5, 3
_HOPED_GROWTH = 1.05  # For each row more than has been measured. It is low, so that more rows get their try.
_DRIFT_RATE = 0.25
_STEPS_BETWEEN_FORGETTING = 1024


class StepTimes:
    """Times drift with the context's length and the machine's load, for all numbers of rows alike.

    So they are kept as multiples of one unit, which follows the steps that repeat the previous number of rows.
    """

    def __init__(self) -> None:
        self.unit_s = 1.0
        self._samples: dict[int, deque[float]] = defaultdict(partial(deque, maxlen=_KEPT_SAMPLES))
        self._medians: dict[int, float] = {}
        self._last_rows = self._count = 0

    @property
    def is_empty(self) -> bool:
        return not self._medians

    def seconds(self, rows: int) -> float:
        if rows in self._medians:
            return self.unit_s * self._medians[rows]
        nearest = max((known for known in self._medians if known < rows), default=min(self._medians))
        return self.unit_s * self._medians[nearest] * _HOPED_GROWTH ** (rows - nearest)

    def record(self, rows: int, seconds: float) -> None:
        samples = self._samples[rows]
        if rows == self._last_rows and len(samples) >= _LEAST_SAMPLES:
            self.unit_s *= min(max(seconds / self.seconds(rows), 0.5), 2) ** _DRIFT_RATE
        else:
            samples.append(seconds / self.unit_s)
            self._medians[rows] = median_low(samples)
        self._last_rows, self._count = rows, self._count + 1
        if self._count % _STEPS_BETWEEN_FORGETTING == 0:  # Or a number of rows with one unlucky time is never retried.
            for other in self._medians.keys() - {rows, min(self._medians)}:
                del self._medians[other], self._samples[other]
