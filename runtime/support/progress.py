"""Progress and the time left, on standard error."""

import contextlib
import math
import sys
import time
from collections.abc import Callable, Iterator

from orbitquant.errors import escaped

_SECONDS_BETWEEN_LINES = 30


@contextlib.contextmanager
def progress(description: str, total: int, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar and yields the function that advances it. All steps should take about equally long.

    Without a terminal, long work prints a line now and then, and the bar appears once it is finished.
    """
    from rich.console import Console
    from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn

    console = Console(stderr=True, quiet=quiet)
    pace = Pace(description, total)
    columns = [TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()]
    columns.append(TextColumn("{task.fields[left]}"))
    with Progress(*columns, console=console, disable=quiet, refresh_per_second=2, redirect_stdout=False) as bars:
        task = bars.add_task(description, total=total, left="")

        def advance(count: int) -> None:
            pace.advance(count)
            bars.update(task, advance=count, left=pace.time_left())
            if not quiet and not console.is_interactive:
                pace.report()

        yield advance
        bars.update(task, left="")


class Pace:
    """Estimates the time that some work has left from its mean speed so far."""

    def __init__(self, description: str, total: int) -> None:
        self._description = description
        self._total = total
        self._done = 0
        self._began = time.monotonic()
        self._reported = self._began

    def advance(self, count: int) -> None:
        self._done += count

    def time_left(self) -> str:
        """Words such as `about 12 min left`, or none before the first step and after the last."""
        if not 0 < self._done < self._total:
            return ""
        seconds = (time.monotonic() - self._began) * (self._total - self._done) / self._done
        if seconds < 90:
            return f"about {math.ceil(seconds)} s left"
        if seconds < 90 * 60:
            return f"about {seconds / 60:.0f} min left"
        return f"about {seconds / 3600:.1f} h left"

    def report(self) -> None:
        """Prints a line with the time left, unless the work or the last such line is recent."""
        now = time.monotonic()
        if now - self._reported >= _SECONDS_BETWEEN_LINES and self.time_left():
            self._reported = now
            note(f"{self._description}: {100 * self._done // self._total}%, {self.time_left()}")


def note(line: str) -> None:
    """Prints a message on standard error, with its control characters escaped."""
    print(escaped(line), file=sys.stderr, flush=True)


def readable_size(size_bytes: int) -> str:
    return f"{size_bytes / 1e9:.2f} GB" if size_bytes >= 1e9 else f"{size_bytes / 1e6:.1f} MB"
