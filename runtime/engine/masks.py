"""Computes a constraint's masks, on a thread of their own wherever a slow one would hold other requests up."""

import math
import threading
import time
from collections.abc import Sequence
from concurrent.futures import Future, wait
from queue import SimpleQueue

import numpy as np

from orbitquant.runtime.engine.constraint import Constraint

# A step waits for a mask for this share of its own time, and at least for so many seconds. Both are estimates.
_PATIENCE_SHARE = 0.25
_LEAST_PATIENCE_S = 0.001
# A costly mask takes a core, and at times Python's lock, from the steps. So among neighbours its thread rests in between.
_COSTLY_CPU_S = 0.01
_REST_TO_WORK = 4


class MaskMaker:
    """Makes the mask for one reply's next token. While it `is_computing`, nothing else may use the constraint."""

    def __init__(self, constraint: Constraint, words: int) -> None:
        self._constraint = constraint
        self.words = words
        self._orders: SimpleQueue[Future[np.ndarray] | None] | None = None  # For its thread, which None ends.
        self.ahead: Future[np.ndarray] | None = None  # The next mask, if the thread has been asked for it.
        self.latest_s = math.inf  # How long its latest mask took. Before the first, it counts as slow.
        self.has_neighbours = False  # Whether other callers' requests are running.
        self.may_look_ahead = True  # Whether the scheduler's thread may compute further masks, for draft tokens.

    @property
    def is_computing(self) -> bool:
        return self.ahead is not None and not self.ahead.done()

    def compute_ahead(self) -> Future[np.ndarray]:
        """Has its thread start on the next mask."""
        if self._orders is None:
            orders: SimpleQueue[Future[np.ndarray] | None] = SimpleQueue()
            threading.Thread(target=self._serve, args=(orders,), name="masks", daemon=True).start()
            self._orders = orders
        self.ahead = Future()
        self._orders.put(self.ahead)
        return self.ahead

    def next_mask(self) -> np.ndarray:
        """int32 [words], with a bit for each id that may come next."""
        if self.ahead:
            return self.ahead.result()
        return self._compute()

    def forget_mask(self) -> None:
        """Drops the mask that was computed ahead, since the constraint has moved on."""
        self.ahead = None

    def end_thread(self) -> None:
        """Lets the thread end after the mask in hand. A later mask starts another."""
        if self._orders:
            self._orders.put(None)
            self._orders = None

    def _serve(self, orders: SimpleQueue[Future[np.ndarray] | None]) -> None:
        for order in iter(orders.get, None):
            cpu_before_s = time.thread_time()
            try:
                order.set_result(self._compute())
            except BaseException as error:  # noqa: BLE001 (`next_mask` raises it)
                order.set_exception(error)
            cpu_s = time.thread_time() - cpu_before_s
            if self.has_neighbours and cpu_s > _COSTLY_CPU_S:
                time.sleep(_REST_TO_WORK * cpu_s)

    def _compute(self) -> np.ndarray:
        started_at = time.perf_counter()
        mask = np.zeros(self.words, np.int32)
        self._constraint.write_mask(mask)
        self.latest_s = time.perf_counter() - started_at
        return mask


def compute_masks_ahead(makers: Sequence[MaskMaker], step_s: float, *, has_neighbours: bool) -> None:
    """Starts on the masks that might hold others up, and waits briefly for those that have been quick so far.

    A lone request's quick masks are left to its step, which spares the hand-over and lets a GPU run meanwhile.
    """
    patience_s = max(_LEAST_PATIENCE_S, _PATIENCE_SHARE * step_s)
    expected_soon = []
    for maker in makers:
        maker.has_neighbours = has_neighbours
        is_slow = maker.latest_s > patience_s
        if maker.ahead is None and (is_slow or has_neighbours):
            mask = maker.compute_ahead()
            if not is_slow:
                expected_soon.append(mask)
    if expected_soon:
        wait(expected_soon, patience_s)
    for maker in makers:
        maker.may_look_ahead = not has_neighbours or maker.latest_s <= patience_s
