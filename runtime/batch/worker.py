"""A loaded model that turns tasks into outcomes. It never touches the output folder, which may be far away."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from orbitquant.errors import InputError
from orbitquant.runtime.batch.tasks import Failure, Task
from orbitquant.runtime.options import LoadOptions
from orbitquant.runtime.placement import torch_threads
from orbitquant.runtime.reply import Result
from orbitquant.runtime.serve.scheduler import Event, Scheduler, Ticket
from orbitquant.runtime.serve.text_model import load_text_model

_RESULT_KEYS = ("text", "token_ids", "prompt_tokens", "finish_reason", "seed", "backend", "fallbacks")


@dataclass(frozen=True)
class Finished:
    line: int
    record: dict[str, Any]


Outcome = Finished | Failure


@dataclass(frozen=True)
class WorkerOptions:
    model: str
    loading: LoadOptions
    rows: int
    capture_sampling: bool


class TextWorker:
    def __init__(self, options: WorkerOptions) -> None:
        self.capacity, self._threads = options.rows, options.loading.threads
        model = load_text_model(options.model, options.loading)
        self._scheduler = Scheduler(model, options.rows, capture_sampling=options.capture_sampling)
        self._outcomes: list[Outcome] = []

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Take on these tasks too, and run until at least one of all that it holds has ended."""
        tokenizer = self._scheduler.model.prompter.tokenizer
        for task in tasks:
            listener = partial(self._hear, task.line)
            try:
                prompt, settings = task.request.for_model(has_template=bool(tokenizer and tokenizer.has_template))
                self._scheduler.submit(Ticket(self._scheduler.prepare(prompt, settings), listener))
            except InputError as error:
                listener(error)
        with torch_threads(self._threads):
            while self._scheduler.busy and not self._outcomes:
                self._scheduler.step()
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _hear(self, line: int, event: Event) -> None:
        if isinstance(event, Result):
            self._outcomes.append(Finished(line, {key: getattr(event, key) for key in _RESULT_KEYS}))
        elif isinstance(event, Exception):
            self._outcomes.append(Failure.of(line, event))


def run_here(worker: TextWorker, tasks: Iterable[Task]) -> Iterator[Outcome]:
    pending, room = iter(tasks), worker.capacity
    while outcomes := worker.work(list(islice(pending, room))):
        room = len(outcomes)
        yield from outcomes
