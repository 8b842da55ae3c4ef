"""Lets any number of threads wait on one scheduler, which has no thread of its own."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Turns:
    """Whichever thread is waiting does the next piece of everybody's work."""

    def __init__(self) -> None:
        self._turn = threading.Lock()
        self._turn_ended = threading.Condition()

    def try_turn(self, work: Callable[[], object]) -> bool:
        """Does `work`, unless a turn is under way. It never waits, so even a finalizer may call it."""
        with _deferred_interrupt():
            if not self._turn.acquire(blocking=False):
                return False
            try:
                work()
            finally:
                self._turn.release()
                with self._turn_ended:
                    self._turn_ended.notify_all()
        return True

    def repeat(self, work: Callable[[], object], until: Callable[[], object]) -> None:
        """Returns once `until` holds, by this thread's work or another's."""
        while not until():
            if not self.try_turn(lambda: until() or work()):
                with self._turn_ended:
                    self._turn_ended.wait_for(lambda: until() or not self._turn.locked())


@contextlib.contextmanager
def _deferred_interrupt() -> Iterator[None]:
    """Holds Ctrl-C back until the block ends. In the middle of a turn it would leave the cache half updated."""
    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    interrupts: list[int] = []
    signal.signal(signal.SIGINT, lambda number, _: interrupts.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    if interrupts:
        raise KeyboardInterrupt
