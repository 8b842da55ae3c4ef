"""A loaded model that turns tasks into outcomes. It never touches the output folder, which may be far away."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from orbitquant.errors import InputError, NumericalError
from orbitquant.runtime.batch.tasks import Failure, Task, TextRequest
from orbitquant.runtime.load import load_model
from orbitquant.runtime.serve.scheduler import Event, Scheduler, Ticket
from orbitquant.runtime.serve.text_model import check_writes_text
from orbitquant.runtime.song.model import SongModel
from orbitquant.runtime.song.song import Song
from orbitquant.runtime.song.source import refuse_songs
from orbitquant.runtime.store.placement import torch_threads
from orbitquant.runtime.support.options import LoadOptions
from orbitquant.runtime.text.model import Model
from orbitquant.runtime.text.reply import Result

_RESULT_KEYS = ("text", "token_ids", "prompt_tokens", "finish_reason", "seed", "backend", "fallbacks")


@dataclass(frozen=True)
class Finished:
    line: int
    result: dict[str, Any] | Song


Outcome = Finished | Failure


@dataclass(frozen=True)
class WorkerOptions:
    model: str
    loading: LoadOptions
    rows: int
    capture_sampling: bool
    vae: str | None


class TextWorker:
    def __init__(self, model: Model, options: WorkerOptions) -> None:
        self.capacity, self._name, self._threads = options.rows, options.model, options.loading.threads
        self._scheduler = Scheduler(model, options.rows, capture_sampling=options.capture_sampling)
        self._outcomes: list[Outcome] = []

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Take on these tasks too, and run until at least one of all that it holds has ended."""
        tokenizer = self._scheduler.model.prompter.tokenizer
        for task in tasks:
            listener = partial(self._on_event, task.line)
            try:
                if not isinstance(task.request, TextRequest):
                    refuse_songs(self._name)
                prompt, settings = task.request.for_model(has_template=bool(tokenizer and tokenizer.has_template))
                self._scheduler.submit(Ticket(self._scheduler.prepare(prompt, settings), listener))
            except InputError as error:
                listener(error)
        with torch_threads(self._threads):
            while self._scheduler.busy and not self._outcomes:
                self._scheduler.step()
        outcomes, self._outcomes = self._outcomes, []
        return outcomes

    def _on_event(self, line: int, event: Event) -> None:
        if isinstance(event, Result):
            self._outcomes.append(Finished(line, {key: getattr(event, key) for key in _RESULT_KEYS}))
        elif isinstance(event, Exception):
            self._outcomes.append(Failure.of(line, event))


class SongWorker:
    capacity = 1

    def __init__(self, model: SongModel, options: WorkerOptions) -> None:
        self._model, self._capture_sampling = model, options.capture_sampling

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        return [self._generate(task) for task in tasks]

    def _generate(self, task: Task) -> Outcome:
        if isinstance(task.request, TextRequest):
            return Failure(task.line, "this model makes songs, not text. Give style and lyrics.")
        try:
            self._model.complete(
                song := self._model.source.begin(task.request), capture_sampling=self._capture_sampling
            )
        except (InputError, NumericalError) as error:
            return Failure.of(task.line, error)
        return Finished(task.line, song)


Worker = TextWorker | SongWorker


def load_worker(options: WorkerOptions) -> Worker:
    model = load_model(options.model, options.loading, options.vae)
    return SongWorker(model, options) if isinstance(model, SongModel) else TextWorker(check_writes_text(model), options)


def run_here(worker: Worker, tasks: Iterable[Task]) -> Iterator[Outcome]:
    pending, room = iter(tasks), worker.capacity
    while outcomes := worker.work(list(islice(pending, room))):
        room = len(outcomes)
        yield from outcomes
