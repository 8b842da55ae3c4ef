"""Loads models when they are asked for, and unloads idle ones when memory or time runs out.

All of its state belongs to the event loop. Loading and unloading themselves run on other threads.
"""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial

import torch

from orbitquant.errors import InputError, MemoryShortage, one_line
from orbitquant.kernels.graph import synchronize
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.serve.embedding_thread import EmbeddingThread
from orbitquant.runtime.serve.errors import ApiError
from orbitquant.runtime.serve.model_thread import FailureListener, ModelThread
from orbitquant.runtime.serve.request_log import RequestLog
from orbitquant.runtime.serve.served_model import ServedModel
from orbitquant.runtime.text.model import TextModel

AnyThread = ModelThread | EmbeddingThread

_log = logging.getLogger("uvicorn.error")


@dataclass(frozen=True, eq=False)
class Lease:
    """A request's hold on a model, which is not unloaded while it lasts."""

    model: ServedModel
    length: int  # Of the longest sequence that the request needs memory for.
    on_failure: Callable[[ApiError], object]  # Gets the request's error if the model fails under it.


@dataclass(frozen=True)
class _LoadFailure:
    """Why a load has failed. The error itself is not kept, since its traceback holds the weights that were read."""

    cause: str
    lacks_memory: bool


@dataclass(eq=False)
class _Residence:
    """Whether one model is loaded, and who uses it."""

    model: ServedModel
    thread: AnyThread | None = None  # While it is loaded.
    loading: asyncio.Task[_LoadFailure | None] | None = None
    leases: set[Lease] = field(default_factory=set)
    last_used_at: float = 0.0
    idle_timer: asyncio.TimerHandle | None = None


class ModelPool:
    """Lends the server's models to requests."""

    def __init__(
        self,
        models: Sequence[ServedModel],
        *,
        rows: int = MAX_DECODE_ROWS,
        idle_unload_s: float | None = None,
        log: RequestLog | None = None,
    ) -> None:
        self.rows = rows
        self.failure: str | None = None  # Why no model can run any more, so that the server must end.
        self._residences = {model: _Residence(model) for model in models}
        self._idle_unload_s = idle_unload_s
        self._log = log
        # Models load one at a time, since each must see how much memory the one before has left.
        self._loading_lock = asyncio.Lock()
        self._loader = ThreadPoolExecutor(1, "loader")
        self._unloader = ThreadPoolExecutor(len(models), "unloader")
        self._unloadings: set[asyncio.Future[None]] = set()
        self._draining: _Residence | None = None  # A busy model that takes no more requests, since it must make room.
        self._changed = asyncio.Event()  # Wakes those who wait for a lease to end, or for the draining to.

    @property
    def running(self) -> int:
        """The number of jobs that the loaded models are computing."""
        return sum(residence.thread.running for residence in self._residences.values() if residence.thread)

    async def acquire(self, lease: Lease) -> AnyThread:
        """Waits until the lease's model is loaded and has room. However it ends, `release` must follow."""
        residence = self._residences[lease.model]
        while residence is self._draining:
            await self._changed.wait()
        residence.leases.add(lease)
        if residence.idle_timer:
            residence.idle_timer.cancel()

        while residence.thread is None:
            if residence.loading is None:
                residence.loading = asyncio.create_task(self._load(residence))
            failure = await asyncio.shield(residence.loading)  # Others may be waiting for the same load.
            if failure:
                message = f"the model {lease.model.name!r} cannot be loaded: {failure.cause}"
                raise ApiError(503 if failure.lacks_memory else 500, message, "model_load_failed")

        thread = residence.thread
        if isinstance(thread, ModelThread):
            await self._unload_idle_until(partial(thread.has_room_for, lease.length))
        return thread

    def release(self, lease: Lease) -> None:
        """Ends a lease, whether or not it was granted."""
        residence = self._residences[lease.model]
        if lease in residence.leases:
            residence.leases.remove(lease)
            self._note_use(residence)
            self._notify()

    async def load_lone_model(self) -> None:
        """Loads the only model ahead of its first request, if it would never be unloaded. Its failure is the server's."""
        if len(self._residences) > 1 or self._idle_unload_s is not None:
            return
        [model] = self._residences
        lease = Lease(model, length=1, on_failure=lambda _: None)
        try:
            await self.acquire(lease)
        except ApiError as error:
            self.failure = error.message
        finally:
            self.release(lease)

    async def close(self, timeout_s: float) -> None:
        """Unloads all models, and waits no longer than the timeout for that."""
        for residence in self._loaded():
            self._unload(residence)
        if self._unloadings:
            await asyncio.wait(self._unloadings, timeout=timeout_s)

    # Loading

    async def _load(self, residence: _Residence) -> _LoadFailure | None:
        """Makes room for a model and loads it, unless its requests have all left by then."""
        try:
            async with self._loading_lock:
                await self._make_room_to_load(residence)
                if not residence.leases:
                    return None
                failure = await self._try_to_load(residence)
                while failure and failure.lacks_memory and self._idle():  # The model's need was only an estimate.
                    self._unload(self._idle()[0], "to make room")
                    failure = await self._try_to_load(residence)
                return failure
        finally:
            residence.loading = None

    async def _make_room_to_load(self, residence: _Residence) -> None:
        """Unloads others until the model fits or none is left. If only busy ones are, it waits for one to finish."""

        def needs_no_more() -> bool:
            lengths = [lease.length for lease in residence.leases]
            return not lengths or residence.model.memory.fits(max(lengths))

        try:
            while True:
                await self._unload_idle_until(needs_no_more)
                busy = self._loaded()
                if not busy or needs_no_more():
                    return
                if self._draining not in busy:
                    self._draining = busy[0]
                    self._notify()
                await self._changed.wait()
        finally:
            self._draining = None
            self._notify()

    async def _try_to_load(self, residence: _Residence) -> _LoadFailure | None:
        if self._unloadings:
            await asyncio.wait(self._unloadings)
        loop = asyncio.get_running_loop()

        def on_failure(error: BaseException) -> None:  # The model's thread calls it.
            loop.call_soon_threadsafe(self._on_failure, residence, error)

        began = time.monotonic()
        outcome = await loop.run_in_executor(self._loader, self._start_thread, residence.model, on_failure)
        if isinstance(outcome, _LoadFailure):
            self._note(f"warning: {residence.model.name} cannot be loaded: {outcome.cause}")
            return outcome
        residence.thread = outcome
        self._note_use(residence)
        self._note(f"Loaded {residence.model.name} in {time.monotonic() - began:.1f} s")
        return None

    def _start_thread(self, served: ServedModel, on_failure: FailureListener) -> AnyThread | _LoadFailure:
        """Loads a model and starts its thread. It runs on the loader's thread."""
        try:
            return self._thread_for(served, on_failure)
        except (MemoryError, torch.OutOfMemoryError) as error:
            failure = _LoadFailure(f"out of memory ({one_line(error)}). Try a smaller model.", lacks_memory=True)
        except InputError as error:
            failure = _LoadFailure(str(error), lacks_memory=isinstance(error, MemoryShortage))
        except Exception as error:  # noqa: BLE001 (the other models go on)
            _log.exception("A model failed to load.")
            failure = _LoadFailure(one_line(error), lacks_memory=False)
        if self._device_works(served):
            served.release_memory()
        return failure

    def _thread_for(self, served: ServedModel, on_failure: FailureListener) -> AnyThread:
        model = served.load()
        if isinstance(model, TextModel):
            model.scheduler.rows = self.rows
            return ModelThread(model, on_failure)
        return EmbeddingThread(model, served.memory.device, on_failure)

    # Unloading

    async def _unload_idle_until(self, has_room: Callable[[], bool]) -> None:
        """Unloads idle models, the least recently used first, until there is room or none is left."""
        while (self._unloadings or self._idle()) and not has_room():
            if not self._unloadings:
                self._unload(self._idle()[0], "to make room")
            await asyncio.wait(self._unloadings)

    def _unload(self, residence: _Residence, reason: str | None = None) -> None:
        """Begins to unload a model. The log gives the reason, if there is one."""
        thread = residence.thread
        if thread is None:
            return
        residence.thread = None
        if residence.idle_timer:
            residence.idle_timer.cancel()
        thread.stop()
        unloading = asyncio.wrap_future(self._unloader.submit(self._close_model, residence.model, thread, reason))
        self._unloadings.add(unloading)
        unloading.add_done_callback(self._on_unloaded)

    def _close_model(self, served: ServedModel, thread: AnyThread, reason: str | None) -> None:
        """Frees a model once its thread has ended. It runs on one of the unloader's threads."""
        thread.join()
        if not self._device_works(served):
            return
        served.unload(thread.model)
        if reason:
            self._note(f"Unloaded {served.name} {reason}")

    def _on_unloaded(self, unloading: asyncio.Future[None]) -> None:
        self._unloadings.remove(unloading)
        for residence in self._loaded():
            if isinstance(residence.thread, ModelThread):
                residence.thread.use_freed_memory()
        self._notify()

    # Failures

    def _on_failure(self, residence: _Residence, error: BaseException) -> None:
        """Ends the requests of a model that can no longer run, and unloads it. The next request loads it anew."""
        cause = one_line(error)
        if len(self._residences) == 1:
            self.failure = f"the model can no longer run ({cause}). Start the server again."
        message = f"the model {residence.model.name!r} has failed ({cause}). Send the request again."
        for lease in residence.leases:
            lease.on_failure(ApiError(500, message, "model_failed"))
        self._unload(residence, None if self.failure else f"since it has failed ({cause})")

    def _device_works(self, served: ServedModel) -> bool:
        """Whether a model's device can still run anything. After a CUDA fault, only a new process can use it."""
        try:
            synchronize(served.memory.device)
        except RuntimeError as fault:
            self.failure = f"the device can no longer run ({one_line(fault)}). Start the server again."
            return False
        return True

    # Bookkeeping

    def _loaded(self) -> list[_Residence]:
        """The loaded models, the least recently used first."""
        loaded = [residence for residence in self._residences.values() if residence.thread]
        return sorted(loaded, key=lambda residence: residence.last_used_at)

    def _idle(self) -> list[_Residence]:
        return [residence for residence in self._loaded() if not residence.leases]

    def _note_use(self, residence: _Residence) -> None:
        """Makes a model the most recently used. If it is idle now, its time under --idle-unload begins."""
        residence.last_used_at = time.monotonic()
        if self._idle_unload_s is None or residence.leases or residence.thread is None:
            return
        reason = f"after {self._idle_unload_s:g} s without a request"
        loop = asyncio.get_running_loop()
        residence.idle_timer = loop.call_later(self._idle_unload_s, self._unload, residence, reason)

    def _notify(self) -> None:
        self._changed.set()
        self._changed.clear()

    def _note(self, line: str) -> None:
        if self._log:
            self._log.add(line)
