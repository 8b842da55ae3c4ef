"""The scheduler on a thread of its own, so that the event loop answers while the model computes."""

import threading
from queue import SimpleQueue
from typing import Self

from orbitquant.runtime.serve.scheduler import Scheduler, Ticket
from orbitquant.runtime.store.placement import torch_threads


class Engine:
    """Runs inside a `with` block. Listeners are called on its thread."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._inbox: SimpleQueue[Ticket | None] = SimpleQueue()
        self._thread = threading.Thread(target=self._run, name="scheduler")

    def __enter__(self) -> Self:
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._inbox.put(None)
        self._thread.join()

    def submit(self, ticket: Ticket) -> None:
        self._inbox.put(ticket)

    def _run(self) -> None:
        with torch_threads(self.scheduler.model.placed.options.threads):
            while True:
                if self.scheduler.busy and self._inbox.empty():
                    self.scheduler.step()
                elif ticket := self._inbox.get():
                    self.scheduler.submit(ticket)
                else:
                    return
