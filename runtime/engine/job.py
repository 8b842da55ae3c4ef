"""A piece of work in the scheduler, and the prefill that every kind of work begins with."""

from abc import ABC, abstractmethod
from collections.abc import Generator, Sequence
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from torch import Tensor

from orbitquant.runtime.engine.chunk_inputs import request_embeddings, wait_for_borrowed_memory, wait_for_embeddings
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.group import Group
from orbitquant.runtime.engine.prompt import Prompt
from orbitquant.runtime.engine.sequence import PagedSequence
from orbitquant.runtime.engine.slices import Progress, Slices


class Job(ABC):
    """Work on one or two sequences, such as a generation or teacher forcing. Each sequence takes a row.

    The scheduler calls `start` when it admits the job, runs its `work` slice by slice, and at last calls `release` and
    `end`. In between, the job may have to give way in one of two manners:

    - It is preempted if all running jobs are stuck for pages. It gives its pages up, and keeps its rows.
    - It is suspended if another job should have its rows. It gives both up, and goes back to the waiting line.
    """

    def __init__(self, prompts: Sequence[Prompt], new_positions: int = 0, *, reuses_cache: bool = True) -> None:
        """Each prompt starts a sequence, which may grow by `new_positions`."""
        self.prompts = prompts
        self.new_positions = new_positions
        self.reuses_cache = reuses_cache
        self.group = Group()  # Set before it is submitted, this makes it one of several jobs of a caller.
        self.chunk_limit: int | None = None  # Set before it starts, this makes its prefill's chunks smaller.

        self.sequences: list[PagedSequence] = []  # While it is running.
        self.pending_work: Slices | None = None  # What is left of its `work`, or None once that is done.
        self.has_begun = False  # Whether any of its slices has run.
        self.times_overtaken = 0  # By later jobs that finished their prefill, since its own latest chunk.
        self.slice_lacks_pages = False  # Its next slice cannot run without more.
        self.is_preempted = False  # It gets no slice until another job has stopped running.
        # While it is suspended, this keeps the tower at work on its images.
        self._kept_embeddings: dict[bytes, Future[Tensor]] = {}

        self.cancelled = False  # Any thread may set it. The job then leaves before the next slice or step.
        self.ended = False
        self.error: BaseException | None = None

    @abstractmethod
    def work(self, decoder: Decoder) -> Slices:
        """Does what the job does by itself, outside the shared decode steps."""

    @property
    def runs_alone(self) -> bool:
        """Whether no other job may run beside it."""
        return False

    @property
    def finished(self) -> bool:
        """Whether nothing is left to compute. The scheduler then ends it."""
        return self.pending_work is None

    @property
    def waits_for_reader(self) -> bool:
        """Whether it should draw no token, since too many are unread. A prefill that has started goes on."""
        return self.group.backlog.is_full and not (self.pending_work or self.cancelled)

    @property
    def lacks_pages(self) -> bool:
        """Whether its latest slice or step had to be put off for want of pages."""
        return self.slice_lacks_pages

    @property
    def is_within_chunk(self) -> bool:
        """Whether its prefill has paused between two layers, and so holds a workspace."""
        return any(sequence.is_within_chunk for sequence in self.sequences)

    @property
    def awaited_embeddings(self) -> list[Future[Any]]:
        """The tower's work that its prefill waits for: on its own images, or in the memory of its next chunk."""
        futures: list[Future[Any] | None] = []
        for sequence in self.sequences:
            futures += [*sequence.embeddings.values(), sequence.borrowed_memory]
        return [future for future in futures if future and not future.done()]

    @property
    def only_waits_for_tower(self) -> bool:
        """Whether it waits for an image and holds no pages, so that it would lose nothing with its rows."""
        return bool(self.awaited_embeddings) and not any(sequence.capacity for sequence in self.sequences)

    def tokens_left(self, decoder: Decoder) -> int:
        """How many tokens its `work` has still to compute."""
        left = 0
        for sequence in self.sequences:
            if self.reuses_cache and not sequence.capacity:
                left += len(sequence.tokens) - decoder.cache.reusable_length(sequence)
            else:
                left += len(sequence.tokens) - sequence.length
        return left

    def start(self, decoder: Decoder) -> None:
        """Opens its sequences, and sets its work up without running any."""
        renews_claims = self.can_recompute(decoder)
        self.sequences = decoder.cache.open(self.prompts, self.new_positions, renews_claims=renews_claims)
        for sequence in self.sequences:
            if self.chunk_limit:
                sequence.chunk_limit = self.chunk_limit
            sequence.may_rechunk = decoder.may_change_chunks(self.reuses_cache)
        self.sequences[0].embeddings = self._kept_embeddings
        self._kept_embeddings = {}
        self.pending_work = self.work(decoder)

    def can_recompute(self, decoder: Decoder) -> bool:
        """Whether its work can start again from its tokens alone, and give the same result."""
        return False

    def preempt(self, decoder: Decoder) -> None:
        """Gives its pages up. Once it goes on, it computes again whatever the cache has not kept."""
        for sequence in self.sequences:
            decoder.cache.empty(sequence)
        self.pending_work = self.work(decoder)
        self.is_preempted = True
        self.slice_lacks_pages = True

    def can_suspend(self, decoder: Decoder) -> bool:
        """Whether it can go back to the waiting line without a change to its result."""
        return not self.has_begun or self.can_recompute(decoder)

    def suspend(self, decoder: Decoder) -> None:
        """Gives its rows and pages up. The next `start` goes on from its tokens, with what the cache has kept."""
        first = self.sequences[0]
        self.new_positions = first.final_length - len(first.tokens)
        self.prompts = [replace(sequence.prompt, ids=sequence.tokens) for sequence in self.sequences]
        self._kept_embeddings = first.embeddings
        self.release(decoder)
        self.is_preempted = False
        self.slice_lacks_pages = False

    def release(self, decoder: Decoder) -> None:
        """Gives back all that `start` took."""
        if self.sequences:
            decoder.cache.close(self.sequences)
        self.sequences = []
        self.pending_work = None

    def end(self, error: BaseException | None) -> None:
        """Records the outcome. It is called once, after the job has finished, failed or been cancelled."""
        self._kept_embeddings = {}
        self.error = error
        self.ended = True

    def reuse_prefix(self, decoder: Decoder, sequence: PagedSequence) -> Slices:
        """Starts a sequence from its longest cached prefix, if it is empty and the job may reuse the cache.

        If an image comes next, it waits for the tower and looks again, since another job may prefill that image first.
        """
        if not self.reuses_cache or sequence.capacity:
            return
        while True:
            yield from decoder.cache.restore(sequence)
            while not decoder.cache.start_from_prefix(sequence):
                yield Progress.NEEDS_PAGES
            request_embeddings(decoder.network, sequence, decoder.chunk_end(sequence, len(sequence.tokens)))
            if sequence.has_its_embeddings:
                return
            decoder.cache.empty(sequence)
            yield from wait_for_embeddings(sequence)


def prefill(decoder: Decoder, sequence: PagedSequence, end: int) -> Generator[Progress, None, Tensor]:
    """Caches a sequence's tokens before `end`, of which at least one is missing. Returns the last hidden state."""
    while True:
        hidden = yield from prefill_chunk(decoder, sequence, end)
        hidden = hidden[-1].clone()  # The copy lets the chunk's hidden states be freed before the next chunk.
        if sequence.length == end:
            return hidden


def prefill_chunk(decoder: Decoder, sequence: PagedSequence, end: int) -> Generator[Progress, None, Tensor]:
    """Takes pages for a sequence's next chunk of tokens before `end`, and caches it. Returns its hidden states."""
    chunk_end = decoder.chunk_end(sequence, end)
    request_embeddings(decoder.network, sequence, chunk_end)
    yield from wait_for_embeddings(sequence)
    yield from wait_for_pages(decoder, sequence, chunk_end)
    yield from wait_for_borrowed_memory(decoder.network, sequence)
    hidden = yield from decoder.prefill(sequence, chunk_end)
    if not sequence.prompt.spans_within(chunk_end, end):
        sequence.embeddings = {}
    return hidden


def wait_for_pages(decoder: Decoder, sequence: PagedSequence, end: int) -> Slices:
    """Yields until a sequence has room for the positions before `end`."""
    while not decoder.cache.extend(sequence, end):
        yield Progress.NEEDS_PAGES
