"""A thread that runs the scheduler, so that the event loop answers while the model computes."""

import threading
from typing import Self

from orbitquant.runtime.engine.ticket import Ticket
from orbitquant.runtime.text.model import TextModel


class ModelThread:
    """The scheduler's thread, which runs for the length of a `with` block. Tickets' listeners are called on it."""

    def __init__(self, model: TextModel) -> None:
        self.model = model
        self._has_work, self._stopping = threading.Event(), False
        self._thread = threading.Thread(target=self._run, name="scheduler")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._stopping = True
        self._has_work.set()
        self._thread.join()

    def submit(self, ticket: Ticket) -> None:
        self.model.scheduler.submit(ticket)
        self._has_work.set()

    def _run(self) -> None:
        scheduler = self.model.scheduler
        while not self._stopping:
            self._has_work.wait()
            self._has_work.clear()
            scheduler.run_until(lambda: self._stopping or not scheduler.busy)
