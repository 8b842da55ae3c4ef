"""The thread of a loaded model, which lets the event loop answer while the model computes."""

import contextlib
import threading
from collections.abc import Callable

import torch

from orbitquant.errors import InputError
from orbitquant.kernels.graph import synchronize
from orbitquant.runtime.engine.job import Job
from orbitquant.runtime.text.model import TextModel

FailureListener = Callable[[BaseException], object]


class ModelThread:
    """Runs a text model's scheduler until it is stopped. Jobs' listeners are called on this thread."""

    def __init__(self, model: TextModel, on_failure: FailureListener) -> None:
        """`on_failure` gets whatever has ended the thread, after which no job runs."""
        self.model = model
        self._on_failure = on_failure
        self._budget = model.scheduler.decoder.cache.budget
        self._has_work = threading.Event()
        self._stopping = False
        self._must_probe = False
        self._thread = threading.Thread(target=self._run, name="scheduler", daemon=True)
        self._thread.start()

    @property
    def running(self) -> int:
        """The number of jobs that have a row."""
        return len(self.model.scheduler.running)

    def has_room_for(self, length: int) -> bool:
        """Whether the memory that is free now lets the model run a sequence of this length."""
        return self._budget.has_room_for(length)

    def use_freed_memory(self) -> None:
        """Lets the next request take memory that another model has given up."""
        self._budget.has_gained_memory = True

    def submit(self, job: Job) -> None:
        """Hands a job to the scheduler. Any thread may call it."""
        self.model.scheduler.submit(job)
        self.wake()

    def wake(self) -> None:
        """Has the thread look at its jobs again, since one was cancelled or its output has been read."""
        self._has_work.set()

    def check_model(self) -> None:
        """Has the thread try a tiny request, and end if even that fails. Any thread may call it."""
        self._must_probe = True
        self._has_work.set()

    def stop(self) -> None:
        """Has the thread end after the work in hand."""
        self._stopping = True
        self._has_work.set()

    def join(self) -> None:
        """Waits until the stopped thread has ended."""
        self._thread.join()

    def _run(self) -> None:
        try:
            scheduler = self.model.scheduler
            while not self._stopping:
                self._has_work.wait()
                self._has_work.clear()
                scheduler.run_until_idle(lambda: self._stopping or self._must_probe)
                if self._must_probe:
                    self._probe()
        except BaseException as error:  # noqa: BLE001 (the model's requests get it)
            self._on_failure(error)

    def _probe(self) -> None:
        """Runs a tiny request, which raises if the model is broken."""
        self._must_probe = False
        synchronize(self.model.network.backend.device)  # A fault that ended the CUDA context is raised again here.
        with contextlib.suppress(InputError, MemoryError, torch.OutOfMemoryError):  # Memory returns as requests end.
            self._budget = self.model.scheduler.decoder.cache.budget  # A failed step has the decoder made anew.
            self.model.warm_up()
        self._has_work.set()  # Other jobs may be unfinished.
