"""Capture, generator registration and reading back behind the queue: all that only a real GPU exercises."""

import contextlib
import gc
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from orbitquant.kernels.backend import Backend, Program
from orbitquant.kernels.host import release_freed_memory
from orbitquant.kernels.op import Op

_CAPTURE_LOCK = threading.Lock()
_REGISTERS_GENERATORS_ITSELF = "2.14"  # From this version on torch does, and warns if it is asked to.


@dataclass(frozen=True, eq=False)
class Replay:
    run: Callable[[], object]
    program: Program  # A graph holds bare addresses of its buffers, so the two go together.


def record_replay(
    backend: Backend,
    ops: Sequence[Op],
    *,
    graph: bool,
    state: Sequence[Tensor] = (),
    generator: torch.Generator | None = None,
) -> Replay:
    """The ops as one CUDA graph or one native call; without `graph`, a call for each.

    Capture needs a real run first. What that does to `state` and to `generator` is undone.
    """
    if not graph and backend.device.type != "cuda":
        programs = [backend.record([op]) for op in ops]
        program = Program(ops, programs, sum(program.launches for program in programs))
    else:
        program = backend.record(ops)
    if not graph or backend.device.type != "cuda":
        return Replay(program, program)

    with _undisturbed(), torch.cuda.device(backend.device):
        saved = [tensor.clone() for tensor in state]
        random_state = generator.get_state() if generator else None
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            program()
        torch.cuda.current_stream().wait_stream(stream)

        captured = torch.cuda.CUDAGraph()
        if generator and torch.__version__ < _REGISTERS_GENERATORS_ITSELF:
            captured.register_generator_state(generator)
        # torch.cuda.graph would also wait for the whole device and empty the allocator's cache.
        with torch.cuda.stream(stream):
            captured.capture_begin(capture_error_mode="thread_local")
            try:
                program()
            finally:
                captured.capture_end()

        for tensor, before in zip(state, saved, strict=True):
            tensor.copy_(before)
        if generator and random_state is not None:
            generator.set_state(random_state)
    return Replay(captured.replay, program)


@contextlib.contextmanager
def _undisturbed() -> Iterator[None]:
    """Keeps away two things that would invalidate a capture.

    Freeing cached memory waits for the whole device, so no other thread may do that meanwhile. And the garbage
    collector could come upon an abandoned request, whose end waits for the device and destroys a graph.
    """
    with _CAPTURE_LOCK:
        collecting = gc.isenabled()
        gc.disable()
        try:
            yield
        finally:
            if collecting:
                gc.enable()


class Snapshot:
    """A tensor as it is once the work queued so far is done. Later work may be queued before it is read."""

    def __init__(self, tensor: Tensor) -> None:
        self._done = None
        if not tensor.is_cuda:
            self._copy = tensor.numpy().copy()
            return
        self._copy = torch.empty_like(tensor, device="cpu", pin_memory=True).copy_(tensor, non_blocking=True).numpy()
        self._done = torch.cuda.current_stream(tensor.device).record_event()

    def read(self) -> np.ndarray:
        if self._done:
            self._done.synchronize()
        return self._copy


def synchronize(device: torch.device) -> None:
    """Waits for the current stream only: waiting for the whole device would invalidate another thread's capture."""
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()


def fixed_stream(device: torch.device) -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Makes contexts in which work goes to the stream that is current now, whichever thread enters them."""
    if device.type != "cuda":
        return contextlib.nullcontext
    return partial(torch.cuda.stream, torch.cuda.current_stream(device))


def release_unused_memory(device: torch.device) -> None:
    """Hands memory that no tensor uses back to the system."""
    if device.type != "cuda":
        return release_freed_memory()
    with _CAPTURE_LOCK:
        torch.cuda.empty_cache()
