"""The thread of a loaded embedding model."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

import torch

from orbitquant.kernels.graph import synchronize
from orbitquant.runtime.embed.model import EmbeddingModel
from orbitquant.runtime.serve.model_thread import FailureListener

Returned = TypeVar("Returned")


class EmbeddingThread:
    """Runs calls to an embedding model one after another, in the order of their arrival."""

    def __init__(self, model: EmbeddingModel, device: torch.device, on_failure: FailureListener) -> None:
        """`on_failure` gets the error of a device that can no longer run."""
        self.model = model
        self.running = 0  # The number of calls that are under way.
        self._device = device
        self._on_failure = on_failure
        self._executor = ThreadPoolExecutor(1, "embedder")

    async def run(self, work: Callable[[], Returned]) -> Returned:
        """Runs some work with the model, once the earlier work has ended."""
        return await asyncio.wrap_future(self._executor.submit(self._run, work))

    def stop(self) -> None:
        """Has the thread end after the work in hand."""
        self._executor.shutdown(wait=False, cancel_futures=True)

    def join(self) -> None:
        """Waits until the stopped thread has ended."""
        self._executor.shutdown()

    def _run(self, work: Callable[[], Returned]) -> Returned:
        self.running = 1
        try:
            return work()
        except RuntimeError:
            self._check_device()
            raise
        finally:
            self.running = 0

    def _check_device(self) -> None:
        try:
            synchronize(self._device)  # A fault that ended the CUDA context is raised again here.
        except RuntimeError as fault:
            self._on_failure(fault)
