"""A loaded model that turns tasks into outcomes. It never touches the output folder, which may be on another host."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from orbitquant.errors import InputError, NumericalError
from orbitquant.runtime.batch.fingerprint import ModelFacts, describe_model
from orbitquant.runtime.batch.tasks import Failure, Task, TextRequest
from orbitquant.runtime.embed.body import EmbeddingBody
from orbitquant.runtime.embed.model import EmbeddingModel
from orbitquant.runtime.engine.group import Group
from orbitquant.runtime.engine.request import Request
from orbitquant.runtime.load import load_model
from orbitquant.runtime.store.folder import refuse_embeddings, refuse_generating, refuse_songs
from orbitquant.runtime.support.options import LoadOptions, Settings
from orbitquant.runtime.text.model import TextModel
from orbitquant.runtime.text.replies.reply import Delta, Event, Result

if TYPE_CHECKING:
    from orbitquant.runtime.song.model import SongModel
    from orbitquant.runtime.song.song import Song

_RESULT_KEYS = (
    *("text", "reasoning", "tool_calls", "logprobs", "token_ids", "prompt_tokens", "cached_tokens", "finish_reason"),
    *("seed", "backend", "fallbacks"),
)


@dataclass(frozen=True)
class Finished:
    """A line's result: the record of a text or of vectors, or a song."""

    line: int
    result: "dict[str, Any] | Song"


Outcome = Finished | Failure


@dataclass(frozen=True)
class WorkerOptions:
    """All that a worker needs to load its model and run tasks. Ray sends it to other processes."""

    model: str
    loading: LoadOptions
    rows: int
    capture_sampling: bool
    song_draw: str
    embeds: bool | None = None  # Whether the tasks ask for vectors. None if only some of them do.

    def with_cache_of(self, facts: ModelFacts) -> "WorkerOptions":
        """The options with the type of cache that fingerprints will state, whichever back end a load ends up on."""
        return replace(self, loading=replace(self.loading, kv=facts.kv))


class TextWorker:
    """Works on up to `capacity` texts at once, which share the decode steps."""

    def __init__(self, model: TextModel, options: WorkerOptions) -> None:
        self.capacity = options.rows
        self._model = model
        self._options = options
        self._has_template = model.prompter.require_tokenizer().has_template
        model.scheduler.rows = options.rows
        model.scheduler.shrinks_when_idle = False  # Between two calls of `work`, more tasks are on their way.
        self._group = Group()  # The lines of a batch are one caller's, and need not take turns with each other.
        self._outcomes: list[Outcome] = []

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Submits these tasks, runs until at least one task in progress has ended, and returns the new outcomes."""
        for task in tasks:
            try:
                self._submit(task)
            except InputError as error:
                self._outcomes.append(Failure.from_error(task.line, error))
        scheduler = self._model.scheduler
        scheduler.run_until(lambda: self._outcomes or not scheduler.busy)
        outcomes = self._outcomes
        self._outcomes = []
        return outcomes

    def _submit(self, task: Task) -> None:
        if task.embeds:
            refuse_embeddings(self._options.model)
        if not isinstance(task.request, TextRequest):
            refuse_songs(self._options.model)
        prompt, settings = task.request.for_model(has_template=self._has_template)
        settings = replace(settings, capture_sampling=self._options.capture_sampling)
        reply = self._model.begin_reply(prompt, settings)
        generation = reply.generation(partial(self._on_event, task.line, reply.request, settings))
        generation.group = self._group
        self._model.scheduler.submit(generation)

    def _on_event(self, line: int, request: Request, settings: Settings, event: Event) -> None:
        if isinstance(event, Delta):
            return
        if isinstance(event, BaseException):
            self._outcomes.append(Failure.from_error(line, event))
        elif self._was_cut_by_memory(event, settings):
            length = self._model.network.max_length
            remedy = f"Free some, or cut the text with --max-length {length}."
            self._outcomes.append(Failure(line, f"the free memory holds only {length} positions. {remedy}"))
        else:
            self._outcomes.append(Finished(line, self._record(request, settings, event)))

    def _record(self, request: Request, settings: Settings, result: Result) -> dict[str, Any]:
        """What is stored of a result. It holds the limits too, so that a rerun can tell whether others would matter."""
        drawn = len(result.token_ids)
        if result.finish_reason != "length":
            drawn = min(drawn + 1, request.max_tokens)  # The end id took a position too.
        record = {key: getattr(result, key) for key in _RESULT_KEYS}
        record["positions"] = max(map(len, request.prompts)) + drawn
        record["max_length"] = self._options.loading.max_length
        record["max_new_tokens"] = settings.max_new_tokens
        return record

    def _was_cut_by_memory(self, result: Result, settings: Settings) -> bool:
        """Whether a default max_length below the model's own ended the text. No stored result may depend on that."""
        if result.finish_reason != "length" or settings.reaches_token_limit(len(result.token_ids)):
            return False
        network = self._model.network
        return self._options.loading.max_length is None and network.max_length < network.architecture.context


class SongWorker:
    """Makes one song at a time."""

    capacity = 1

    def __init__(self, model: "SongModel", options: WorkerOptions) -> None:
        self._model = model
        self._options = options

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Runs these tasks to their end, and returns their outcomes."""
        return [self._generate(task) for task in tasks]

    def _generate(self, task: Task) -> Outcome:
        if isinstance(task.request, TextRequest | EmbeddingBody):
            return Failure(task.line, "this model makes songs, not text. Give style and lyrics.")
        try:
            song = self._model.source.begin(task.request, self._options.song_draw)
            self._model.complete(song, capture_sampling=self._options.capture_sampling)
        except (InputError, NumericalError) as error:
            return Failure.from_error(task.line, error)
        return Finished(task.line, song)


@dataclass(frozen=True)
class _EncodedLine:
    """A line whose texts an embedding model has accepted."""

    line: int
    body: EmbeddingBody
    ids: list[list[int]]


class EmbeddingWorker:
    """Embeds the texts of many lines together."""

    capacity = 64  # Enough lines to find texts of like length, and few enough that a kill loses little.

    def __init__(self, model: EmbeddingModel) -> None:
        self._model = model

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        """Runs these tasks to their end, and returns their outcomes."""
        outcomes: list[Outcome] = []
        by_dimensions: dict[int | None, list[_EncodedLine]] = {}
        for task in tasks:
            try:
                encoded = self._encode(task)
                by_dimensions.setdefault(encoded.body.dimensions, []).append(encoded)
            except InputError as error:
                outcomes.append(Failure.from_error(task.line, error))
        for dimensions, lines in by_dimensions.items():
            outcomes += self._embed(lines, dimensions)
        return outcomes

    def _encode(self, task: Task) -> _EncodedLine:
        if not isinstance(task.request, EmbeddingBody):
            refuse_generating(self._model.name)
        return _EncodedLine(task.line, task.request, self._model.encode(task.request.inputs))

    def _embed(self, lines: Sequence[_EncodedLine], dimensions: int | None) -> list[Outcome]:
        try:
            vectors = self._model.embed_ids([ids for line in lines for ids in line.ids], dimensions)
        except (InputError, NumericalError) as error:
            if len(lines) == 1:
                return [Failure.from_error(lines[0].line, error)]
            # Each line is tried alone, so that only the one at fault fails.
            return [outcome for line in lines for outcome in self._embed([line], dimensions)]

        outcomes: list[Outcome] = []
        for line, own_vectors in zip(lines, vectors.split([len(line.ids) for line in lines]), strict=True):
            record = {"embeddings": line.body.written(own_vectors), "prompt_tokens": sum(map(len, line.ids))}
            outcomes.append(Finished(line.line, record))
        return outcomes


Worker = TextWorker | SongWorker | EmbeddingWorker


def load_worker(options: WorkerOptions) -> Worker:
    """Loads the model, and returns the worker for its kind."""
    model = load_model(options.model, options.loading)
    if isinstance(model, TextModel):
        return TextWorker(model, options)
    if isinstance(model, EmbeddingModel):
        return EmbeddingWorker(model)
    return SongWorker(model, options)


class ThisProcess:
    """Does a batch's work without Ray. It has the methods of `cluster.Cluster`."""

    def __init__(self, options: WorkerOptions) -> None:
        self._options = options

    def describe_model(self) -> ModelFacts:
        """Finds the model's facts, and settles the type of cache for `run`."""
        facts = describe_model(self._options.model, self._options.loading, self._options.embeds)
        self._options = self._options.with_cache_of(facts)
        return facts

    def run(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """Loads the model, and returns an iterator that runs the tasks and yields their outcomes."""
        return _keep_full(load_worker(self._options), iter(tasks))


def _keep_full(worker: Worker, pending: Iterator[Task]) -> Iterator[Outcome]:
    """Gives the worker a new task for each that has ended, and yields the outcomes."""
    room = worker.capacity
    while True:
        outcomes = worker.work(list(islice(pending, room)))
        if not outcomes:
            return
        yield from outcomes
        room = len(outcomes)
