"""Keeps the caller's settings of torch from changing a result, and ours from outlasting a call."""

import contextlib
import os
import threading
from collections.abc import Iterator
from typing import Any

import torch

from orbitquant.kernels.host import default_threads

_IMPORTING_PROCESS = os.getpid()
_MATMULS: tuple[Any, ...] = (torch.backends.cuda.matmul, torch.backends.mkldnn.matmul)  # type: ignore[attr-defined]
_LEAST_DOUBLE = 5e-324
_PARALLEL_ELEMENTS = 1 << 16  # Torch shares an op on so many elements among its threads.


def usable_threads(asked: int | None) -> int:
    """The threads to give torch. Left to itself, it counts the host's cores whatever a container may use."""
    return asked or min(torch.get_num_threads(), default_threads())


@contextlib.contextmanager
def plain_torch(threads: int | None = None) -> Iterator[None]:
    """Puts torch in its default modes for the block, with so many threads. A generator must not yield within it."""
    with contextlib.ExitStack() as restore:
        restore.enter_context(_PROCESS_DEFAULTS)
        if os.getpid() != _IMPORTING_PROCESS:
            threads = 1  # OpenMP's threads do not survive a fork, and a child that used them would wait for ever.
        callers_threads = torch.get_num_threads()
        if threads and threads != callers_threads:
            torch.set_num_threads(threads)
            restore.callback(torch.set_num_threads, callers_threads)
        if torch.is_inference_mode_enabled() or not torch.is_grad_enabled():
            restore.enter_context(torch.inference_mode(False))  # This also enables gradients.
        if torch.get_default_device().type != "cpu":
            restore.enter_context(torch.device("cpu"))
        for device_type in ("cpu", "cuda"):
            if torch.is_autocast_enabled(device_type):
                restore.enter_context(torch.autocast(device_type, enabled=False))
        if _LEAST_DOUBLE * 1 == 0:  # This thread flushes denormal numbers to zero.
            torch.set_flush_denormal(False)
            restore.callback(torch.set_flush_denormal, True)
        yield


class _ProcessDefaults:
    """Resets the settings that all threads share, from the first thread's entry until the last one's exit."""

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._entries: list[int] = []  # The id of the thread, for each block that is under way.
        self._restore = contextlib.ExitStack()
        os.register_at_fork(
            before=self._lock.acquire, after_in_parent=self._lock.release, after_in_child=self._forget_other_threads
        )

    def __enter__(self) -> None:
        with self._lock:
            self._entries.append(threading.get_ident())
            dtype = torch.get_default_dtype()
            if dtype != torch.float32:
                torch.set_default_dtype(torch.float32)
                self._restore.callback(torch.set_default_dtype, dtype)
            if any(matmul.fp32_precision not in ("none", "ieee") for matmul in _MATMULS):
                for matmul in _MATMULS:
                    self._restore.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
                with contextlib.suppress(RuntimeError):  # Raised if the caller used only the newer interface above.
                    self._restore.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
                torch.set_float32_matmul_precision("highest")
            # Our attention switches cuDNN's off for the whole process, which would change another thread's kernel midway.
            if torch.backends.cuda.cudnn_sdp_enabled():
                torch.backends.cuda.enable_cudnn_sdp(False)
                self._restore.callback(torch.backends.cuda.enable_cudnn_sdp, True)

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._entries.remove(threading.get_ident())
            if not self._entries:
                self._restore.close()

    def _forget_other_threads(self) -> None:
        """A forked child has only the thread that forked, so the others' blocks will never end in it."""
        self._entries = [thread for thread in self._entries if thread == threading.get_ident()]
        if not self._entries:
            self._restore.close()
        self._lock.release()


_PROCESS_DEFAULTS = _ProcessDefaults()


@contextlib.contextmanager
def long_torch_job(threads: int | None) -> Iterator[None]:
    """Like `plain_torch`, for work that must not stall when other processes want the same cores."""
    with plain_torch(usable_threads(threads)), _brief_spinning():
        yield


@contextlib.contextmanager
def _brief_spinning() -> Iterator[None]:
    """Keeps OpenMP's threads from spinning for milliseconds between ops, on a core that one of them is waiting for.

    GNU's manual says under GOMP_SPINCOUNT that they spin only briefly while there are more of them than CPUs. Each
    thread that runs a torch op gets workers of its own, so a few such threads sleep until the block ends. The variable
    itself would not serve: it is read when torch is imported, and then holds for all of the caller's work.
    """
    workers_each = torch.get_num_threads() - 1
    sleeper_count = (os.cpu_count() or 1) // workers_each if workers_each else 0
    done = threading.Event()

    def run_an_op_and_sleep() -> None:
        torch.ones(_PARALLEL_ELEMENTS, device="cpu")
        done.wait()

    with contextlib.ExitStack() as on_exit:
        for _ in range(sleeper_count):
            sleeper = threading.Thread(target=run_an_op_and_sleep, name="OpenMP sleeper", daemon=True)
            sleeper.start()
            on_exit.callback(sleeper.join)
            on_exit.callback(done.set)
        yield
