"""Runs work on a thread of its own."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Returned = TypeVar("Returned")


def on_new_thread(work: Callable[[], Returned], name: str) -> Future[Returned]:
    """Starts the work, and returns at once.

    An executor would not serve. It refuses work once the main thread has ended, and its threads do not survive a fork.
    """
    future = Future[Returned]()

    def run() -> None:
        try:
            future.set_result(work())
        except BaseException as error:  # noqa: BLE001 (whoever waits for the future gets it)
            future.set_exception(error)

    threading.Thread(target=run, name=name).start()
    return future
