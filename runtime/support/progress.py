"""Progress bars, on standard error."""

import contextlib
from collections.abc import Callable, Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn


@contextlib.contextmanager
def progress(description: str, total: int, *, quiet: bool = False) -> Iterator[Callable[[int], None]]:
    """Shows a progress bar and yields the function that advances it.

    Without a terminal, only the finished bar is printed.
    """
    columns = TextColumn("{task.description}", markup=False), BarColumn(), MofNCompleteColumn(), TimeElapsedColumn()
    console = Console(stderr=True, quiet=quiet)
    with Progress(*columns, console=console, disable=quiet, refresh_per_second=2, redirect_stdout=False) as bars:
        task = bars.add_task(description, total=total)
        yield lambda count: bars.advance(task, count)
