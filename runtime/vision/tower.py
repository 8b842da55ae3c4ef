"""A model's vision tower as the engine sees it: a thread that embeds one image at a time, and its latest results."""

import atexit
import os
import threading
import time
import traceback
import weakref
from collections import OrderedDict
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from orbitquant.errors import InputError, MemoryShortage, NumericalError, one_line
from orbitquant.kernels.backend import Backend
from orbitquant.runtime.engine.budget import report_freed_memory, spare_bytes
from orbitquant.runtime.store.folder import ModelFolder
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.vision.encoders import Encoder, StopCheck, encoder_for
from orbitquant.runtime.vision.family import Inputs
from orbitquant.runtime.vision.memory import KEPT_RESULT_BYTES, tower_working_bytes
from orbitquant.runtime.vision.processor import TowerInput

# A GPU that is out of memory is tried again so often, while the prefill chunks that have begun come to their end.
_GPU_TRIES = 20
_PAUSE_S = 0.25
_CLOSED = "the model was closed. Load it again."


class _Key(NamedTuple):
    partition: bytes
    digest: bytes


@dataclass
class _Task:
    """An image that has no result yet. Only the requests that wait for it keep its future alive."""

    image: TowerInput
    future: weakref.ref[Future[Tensor]]


class _Unwanted(Exception):
    """Nobody waits for the image in hand any more, while another is next in line."""


class VisionTower:
    """The Tower of network/spans.py. It reads its weights when the first image comes, and has a thread only while busy."""

    def __init__(self, folder: ModelFolder, backend: Backend, options: LoadOptions) -> None:
        self.working_bytes = tower_working_bytes(folder, backend, quantized=folder.quantized)
        self.borrowed_memory: Future[None] | None = None
        self._name = folder.name
        self._width = folder.architecture.width
        self._device = backend.device
        self._encoder: Encoder | None = encoder_for(folder, backend, options.threads)  # None once it is closed.
        self._most_result_bytes = KEPT_RESULT_BYTES if options.prompt_cache else 0
        self._results = OrderedDict[_Key, Tensor]()  # The least recently used comes first.
        self._tasks: dict[_Key, _Task] = {}  # In the order of their arrival. The first is in hand.
        self._thread: threading.Thread | None = None
        self._lock = threading.RLock()
        _TOWERS.add(self)

    def embed(self, image: TowerInput, partition: bytes) -> Future[Tensor]:
        """See `Tower.embed`."""
        key = _Key(partition, image.digest)
        with self._lock:
            shared = self._tasks[key].future() if key in self._tasks else None
            if shared:
                return shared
            future = Future[Tensor]()
            if self._encoder is None:
                future.set_exception(InputError(_CLOSED))
            elif key in self._results:
                self._results.move_to_end(key)
                future.set_result(self._results[key])
            else:
                if self._thread is None:
                    thread = threading.Thread(target=self._work, args=[self._encoder], name="tower", daemon=True)
                    thread.start()
                    self._thread = thread
                self._tasks[key] = _Task(image, weakref.ref(future))
        return future

    def close(self) -> None:
        """See `Tower.close`. It waits until the image in hand has been given up."""
        with self._lock:
            self._encoder = None
            self._results.clear()
            thread = self._thread
        if thread and thread is not threading.current_thread():
            thread.join()

    def restart_in_child(self) -> None:
        """Forgets the thread that a forked child lacks. The scheduler fails the requests that were waiting for it."""
        self._lock = threading.RLock()
        self._thread = None
        self._tasks = {}
        self.borrowed_memory = None

    def _work(self, encoder: Encoder) -> None:
        """The thread's loop. It ends when no image is left."""
        while True:
            with self._lock:
                if not self._tasks:
                    self._thread = None
                    return
                key = next(iter(self._tasks))
                image = self._tasks[key].image
            try:
                self._finish(key, self._embeddings(encoder, image, partial(self._check_wanted, key)))
            except Exception as error:  # noqa: BLE001 (it is this image's alone)
                traceback.clear_frames(error.__traceback__)  # Its frames hold the pixels and the rows.
                self._finish(key, error)

    def _check_wanted(self, key: _Key) -> None:
        """Raises if the work on an image should stop. A lone one goes on, since its client may well ask again."""
        with self._lock:
            if self._encoder is None:
                raise InputError(_CLOSED)
            if self._tasks[key].future() is None and len(self._tasks) > 1:
                raise _Unwanted

    def _finish(self, key: _Key, outcome: Tensor | Exception) -> None:
        with self._lock:
            future = self._tasks[key].future()
            if isinstance(outcome, _Unwanted) and future:  # It has been asked for again meanwhile.
                return
            del self._tasks[key]
            if isinstance(outcome, Tensor) and self._encoder:
                self._keep(key, outcome)
        if future and isinstance(outcome, Tensor):
            future.set_result(outcome)
        elif future and isinstance(outcome, Exception):
            future.set_exception(outcome)

    def _keep(self, key: _Key, result: Tensor) -> None:
        if result.nbytes > self._most_result_bytes:
            return
        self._results[key] = result
        while sum(kept.nbytes for kept in self._results.values()) > self._most_result_bytes:
            self._results.popitem(last=False)

    def _embeddings(self, encoder: Encoder, image: TowerInput, check: StopCheck) -> Tensor:
        """Decodes, preprocesses and encodes an image, and checks the result."""
        check()
        place = image.image.place
        with encoder.working():
            pixels = image.image.decode()
            try:
                passes = image.family.passes(pixels, self._device.type)
            except (ArithmeticError, LookupError, TypeError, ValueError) as error:
                raise InputError(
                    f"{self._name} cannot prepare {place} ({one_line(error)}). Check its preprocessor_config.json."
                ) from None
            del pixels
            if self._device.type == "cuda":
                result = self._encode_on_gpu(encoder, image, passes, check)
            else:
                result = encoder.encode(image.family, passes, check)
            is_finite = result.isfinite().all()
        if result.shape[1:] != (image.tokens, self._width):
            raise InputError(
                f"the tower of {self._name} made {list(result.shape[1:])} embeddings of {place}, where the prompt has "
                f"room for {[image.tokens, self._width]}. Give it its own config.json and preprocessor_config.json."
            )
        if not is_finite:
            raise NumericalError(
                f"the embeddings of {place} hold NaN or infinity. "
                "The tower's weights or its preprocessor_config.json are probably damaged; replace them."
            )
        return result

    def _encode_on_gpu(self, encoder: Encoder, image: TowerInput, passes: list[Inputs], check: StopCheck) -> Tensor:
        """Encodes an image in memory that nobody was promised, or else in that which is planned for prefill chunks."""
        borrowed = Future[None]()
        if spare_bytes(self._device) < self.working_bytes:
            self.borrowed_memory = borrowed
        try:
            for _ in range(_GPU_TRIES):
                try:
                    return encoder.encode(image.family, passes, check)
                except torch.OutOfMemoryError:
                    self.borrowed_memory = borrowed
                time.sleep(_PAUSE_S)
                check()
        finally:
            report_freed_memory(self._device)
            self.borrowed_memory = None
            borrowed.set_result(None)
        raise MemoryShortage(
            f"the GPU has too little free memory for {image.image.place}. "
            "Scale it down, free some memory, or load the model with a smaller max_length."
        )


def _restart_all_in_child() -> None:
    for tower in _TOWERS:
        tower.restart_in_child()


def _close_all() -> None:
    """Stops the threads before the interpreter does, which would abort the process if one were within torch."""
    for tower in list(_TOWERS):
        tower.close()


_TOWERS = weakref.WeakSet[VisionTower]()
os.register_at_fork(after_in_child=_restart_all_in_child)
atexit.register(_close_all)
