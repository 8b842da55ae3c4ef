"""Decides what runs next. Every use of a network goes through its scheduler, and `Scheduler._tick` is its loop."""

import contextlib
import os
import weakref
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial
from typing import Any

from orbitquant.errors import InputError
from orbitquant.kernels.graph import Stopwatch, fixed_stream, synchronize
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.engine.admission import WaitingLine, job_to_preempt, job_to_suspend, may_start_beside
from orbitquant.runtime.engine.budget import Budget
from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.generation import Generation
from orbitquant.runtime.engine.group import Group
from orbitquant.runtime.engine.job import Job
from orbitquant.runtime.engine.masks import compute_masks_ahead
from orbitquant.runtime.engine.options import EngineOptions
from orbitquant.runtime.engine.slices import Progress
from orbitquant.runtime.engine.speculation import Speculator
from orbitquant.runtime.engine.step_queue import StepQueue
from orbitquant.runtime.engine.time_share import TimeShare, prefill_order
from orbitquant.runtime.engine.turns import Turns
from orbitquant.runtime.network.network import Network
from orbitquant.runtime.support.torch_state import plain_torch

_IDLE_WAIT_S = 0.005  # With nothing to do but wait for masks or images, it looks for new jobs this often.
_CLOSED = "the model was closed. Load it again."
_FORKED = "this request was under way when the process forked, and goes on only in the parent. Make it again."


class Scheduler:
    """Runs all callers' jobs on one network, so that no job's result depends on the others.

    Any thread may call it. It has no thread of its own: whichever caller is waiting works on everybody's jobs.
    """

    def __init__(self, network: Network, options: EngineOptions, draft_network: Network | None = None) -> None:
        """`draft_network` is a smaller model with the same vocabulary, for speculative decoding."""
        self._network: Network | None = network
        self._draft_network = draft_network
        self.options = options
        self.rows = MAX_DECODE_ROWS  # The most sequences that run at once.
        self.shrinks_when_idle = options.saves_memory
        self.waiting = WaitingLine()
        self.running: list[Job] = []  # In the order of admission. It is replaced and never changed, for other threads.
        self._device = network.backend.device
        self._turns = Turns()
        self._stream = fixed_stream(self._device)
        self._time_share = TimeShare(self._device)
        self._closed = False
        self._step_queue: StepQueue | None = None
        self._awaited: set[Job] = set()  # Those of the `submitted` blocks that are under way.
        self._parents_state: list[object] = []  # In a forked child: what it must neither use nor free.
        _SCHEDULERS.add(self)

    @property
    def network(self) -> Network:
        if self._network is None:
            raise InputError(_CLOSED)
        return self._network

    @property
    def step_queue(self) -> StepQueue:
        """The queue of steps, with its decoder. Both are made on first use, and again after a failure."""
        if self._step_queue is None:
            budget = Budget(self._device)
            decoder = Decoder(self.network, self.options, budget)
            speculator = None
            if self.options.speculation:
                draft_decoder = Decoder(self._draft_network, self.options, budget) if self._draft_network else None
                speculator = Speculator(decoder, draft_decoder)
            self._step_queue = StepQueue(decoder, self.options.queue_depth, speculator)
        return self._step_queue

    @property
    def decoder(self) -> Decoder:
        return self.step_queue.decoder

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running)

    # What callers do

    def submit(self, job: Job) -> None:
        """Puts a job in the waiting line. It runs only while some thread is in `run_until`."""
        if len(job.prompts) > self.rows:
            raise InputError("guidance takes two rows, and there is only one. Raise --rows.")
        self.waiting.add(job)

    @contextlib.contextmanager
    def submitted(self, *jobs: Job) -> Iterator[None]:
        """Submits the jobs, and cancels those that have not ended when the block does."""
        try:
            self._awaited.update(jobs)
            for job in jobs:
                self.submit(job)
            yield
        finally:
            self._awaited.difference_update(jobs)
            unfinished = [job for job in jobs if not job.ended]
            for job in unfinished:
                job.cancelled = True
            if unfinished:
                self._try_in_a_turn(self._retire)

    def run_until(self, condition: Callable[[], object]) -> None:
        """Works on all jobs until the condition holds. It must hold by the time that none is left."""
        while not condition():
            with self._turns.try_take() as has_turn:
                if has_turn:
                    with self._containing_failures(), plain_torch(self.options.torch_threads), self._stream():
                        while not (self._turns.interrupted or self._closed or condition()):
                            self._tick()
                            self._turns.wake_others()
            if not has_turn:
                self._turns.sleep_until(condition)

    def run_until_idle(self, must_stop: Callable[[], object]) -> None:
        """Works until `must_stop` holds, or until every job has ended or is waiting for its reader."""
        is_idle = False

        def is_done() -> object:
            nonlocal is_idle
            if self._turns.is_mine:  # Another thread's turn may be moving the jobs about.
                is_working = any(not job.waits_for_reader for job in self.running)
                is_idle = not is_working and self.waiting.first(self.running) is None
            return is_idle or must_stop() or (self._closed and not self.busy)

        self.run_until(is_done)

    def complete(self, jobs: Sequence[Job]) -> None:
        """Runs the jobs to their end, as one group. Raises the error of the first that fails."""
        group = Group()
        for job in jobs:
            job.group = group
        with self.submitted(*jobs):
            for job in jobs:
                self.run_until(partial(getattr, job, "ended"))
                if job.error:
                    raise job.error

    def tokens(self, generation: Generation) -> Generator[int, None, None]:
        """Runs a generation, and yields each token as it comes. Closing the iterator cancels it."""
        taken = 0

        def has_news() -> bool:
            return len(generation.tokens) > taken or generation.ended

        with self.submitted(generation):
            while True:
                self.run_until(has_news)
                if taken == len(generation.tokens):
                    break
                yield generation.tokens[taken]
                taken += 1
        if generation.error:
            raise generation.error

    def clear_cache(self) -> None:
        """Forgets all prompts and gives their memory back, unless a job is running."""

        def clear() -> None:
            if self._step_queue and not self.running:
                for decoder in self._step_queue.decoders:
                    decoder.cache.clear()

        self._try_in_a_turn(clear)

    def close(self) -> None:
        """Fails every job, now and later, finishes the disk cache's writes, and frees the cache and the network."""
        self._closed = True
        if not self._turns.is_mine:  # A signal handler can call this within a turn, whose end then does the rest.
            self.run_until(lambda: self._network is None)

    # The loop

    def _tick(self) -> None:
        """Admits the jobs that fit, runs one slice of a prefill, and then one decode step if that is due."""
        self._retire()
        self._suspend_unread()
        self._admit()
        ready = self._ready_jobs()
        ran_a_slice = self._run_a_slice(ready)
        if not ran_a_slice or self._time_share.step_is_due:
            if ran_a_slice:
                ready = self._ready_jobs()  # The slice may have drawn a token, which needs a new mask.
            decoding = [job for job in ready if isinstance(job, Generation) and not job.pending_work]
            step_queue = self.step_queue
            if step_queue.advance(decoding):
                self._time_share.add_step(step_queue.latest_step_s)
            elif not ran_a_slice and not any(job.pending_work for job in decoding):
                # Nothing ran, and no job has gone back to prefill.
                self._wait_or_break_deadlock(ready)
        self._retire()

    def _retire(self) -> None:
        """Ends the jobs that have finished or been cancelled."""
        for job in self.running:
            if job.cancelled or job.finished:
                self._end(job, None)
        if self.waiting:
            for job in self.waiting.pop_cancelled():
                job.end(None)
        if self.shrinks_when_idle and self._step_queue and not self.busy:
            for decoder in self._step_queue.decoders:
                if decoder.cache.has_grown:
                    decoder.cache.clear()

    def _suspend_unread(self) -> None:
        """Sends the jobs whose output is not being read back to the line, if others need their rows or pages."""
        for job in self.running:
            if job.waits_for_reader and job.can_suspend(self.decoder) and self._is_crowded():
                self._suspend(job)

    def _is_crowded(self) -> bool:
        """Whether any job is waiting for rows or pages."""
        first = self.waiting.first(self.running)
        if first and not may_start_beside(first, self.running, self.rows):
            return True
        return any(job.lacks_pages for job in self.running)

    def _admit(self) -> None:
        """Starts waiting jobs. Nobody overtakes the first in line, or one that needs two rows could wait for ever."""
        while self.waiting:
            newcomer = self.waiting.first(self.running)
            if newcomer is None:
                return
            if may_start_beside(newcomer, self.running, self.rows):
                self._start(newcomer)
                continue
            giving_way = job_to_suspend(newcomer, self.running, self.decoder)
            if giving_way is None:
                return
            self._suspend(giving_way)
            self.waiting.send_to_back(giving_way.group)

    def _ready_jobs(self) -> list[Job]:
        """Starts on the masks that are due, and returns the jobs that wait for no mask, image or reader."""
        makers = [job.masks for job in self.running if isinstance(job, Generation) and job.masks and job.needs_mask]
        if makers:
            groups = {job.group for job in self.running}
            compute_masks_ahead(makers, self.step_queue.latest_step_s, has_neighbours=len(groups) > 1)
        return [job for job in self.running if self._is_ready(job)]

    def _is_ready(self, job: Job) -> bool:
        if isinstance(job, Generation) and job.masks and job.masks.is_computing:
            return False
        if job.pending_work and job.awaited_embeddings:
            return False
        if job.waits_for_reader:
            # One that cannot be suspended has no other way to make room than to finish.
            return not job.can_suspend(self.decoder) and self._is_crowded()
        return True

    def _run_a_slice(self, ready: list[Job]) -> bool:
        """Advances the first prefill that is not waiting for pages. False if there is none."""
        prefilling = [job for job in ready if job.pending_work and not (job.cancelled or job.is_preempted)]
        if not prefilling:
            return False
        for job in prefill_order(prefilling, self.decoder):
            assert job.pending_work
            stopwatch = Stopwatch(self._device)
            try:
                job.slice_lacks_pages = next(job.pending_work) is Progress.NEEDS_PAGES
                if job.slice_lacks_pages:
                    continue
            except StopIteration:
                self._end_prefill(job)
            except Exception as error:  # noqa: BLE001 (it wrote only to its own pages)
                self._end(job, error)
            job.has_begun = True
            if not job.is_within_chunk:
                job.times_overtaken = 0
            stopwatch.stop()
            self._time_share.add_slice(stopwatch)
            return True
        return False

    def _end_prefill(self, job: Job) -> None:
        job.pending_work = None
        job.slice_lacks_pages = False
        self.step_queue.invalidate_rows()
        for earlier in self.running[: self.running.index(job)]:
            if earlier.pending_work:
                earlier.times_overtaken += 1

    def _wait_or_break_deadlock(self, ready: list[Job]) -> None:
        """Deals with a tick in which no ready job could move on. If all jobs are ready, all are waiting for pages."""
        not_ready = [job for job in self.running if job not in ready]
        if not_ready:
            masks = [job.masks.ahead for job in not_ready if isinstance(job, Generation) and job.masks]
            awaited: list[Future[Any]] = [mask for mask in masks if mask]
            awaited += [embeddings for job in not_ready for embeddings in job.awaited_embeddings]
            wait(awaited, _IDLE_WAIT_S, FIRST_COMPLETED)
            return
        if not self.running or any(job.finished or job.cancelled for job in self.running):
            return
        budget = self.decoder.cache.budget
        if budget.has_gained_memory:
            budget.fit_pools()
            return
        giving_way = job_to_preempt(self.running, self.decoder)
        if giving_way:
            self._leave_steps(giving_way)
            giving_way.preempt(self.decoder)
            return
        cache = self.decoder.cache
        largest = max(self.running, key=lambda job: cache.allocator.held_bytes(job.sequences))
        self._end(largest, cache.out_of_pages(sum(len(sequence.tokens) for sequence in largest.sequences)))

    # A job's way in and out

    def _start(self, job: Job) -> None:
        self.running = [*self.running, job]
        self.waiting.remove(job)
        try:
            job.start(self.decoder)
        except Exception as error:  # noqa: BLE001 (it has changed nothing that the others use)
            self._end(job, error)

    def _suspend(self, job: Job) -> None:
        self._leave_steps(job)
        job.suspend(self.decoder)
        self.waiting.put_back(job)
        self._stop_running(job)

    def _end(self, job: Job, error: Exception | None) -> None:
        self._leave_steps(job)
        job.release(self.decoder)
        self.waiting.send_to_back(job.group)
        self._stop_running(job)
        job.end(error)

    def _leave_steps(self, job: Job) -> None:
        if isinstance(job, Generation):
            self.step_queue.leave(job)

    def _stop_running(self, job: Job) -> None:
        self.running = [other for other in self.running if other is not job]
        for other in self.running:
            other.is_preempted = False  # The job's pages may be what it was waiting for.

    # Failures, closing and forks

    def _try_in_a_turn(self, work: Callable[[], object]) -> None:
        """Does some housekeeping, unless a turn is under way. It never waits."""
        with self._turns.try_take() as has_turn:
            if has_turn:
                with self._containing_failures(), plain_torch(self.options.torch_threads), self._stream():
                    if not self._closed:
                        work()

    @contextlib.contextmanager
    def _containing_failures(self) -> Iterator[None]:
        """Surrounds a turn's work. If that breaks, nothing on the device can be trusted, and the running jobs fail."""
        try:
            yield
        except BaseException as error:
            first = self.waiting.first(self.running)
            if first and not self.running:  # Or a fault that comes before any admission would recur for ever.
                self.running = [first]
                self.waiting.remove(first)
            self._abandon_running(error)
            if not isinstance(error, Exception):
                raise
        finally:
            if self._closed:
                self._shut_down()

    def _abandon_running(self, error: BaseException) -> None:
        """Fails the running jobs and drops the decoder, without touching the device."""
        failed = self.running
        self.running = []
        decoders = self._step_queue.decoders if self._step_queue else []
        self._step_queue = None
        self._time_share = TimeShare(self._device)
        for decoder in decoders:
            decoder.discard()  # The error's traceback may keep the decoder itself alive.
        for job in failed:
            job.pending_work = None
            job.sequences = []
            job.end(error)

    def _shut_down(self) -> None:
        if self._network:
            with self._stream():
                synchronize(self._device)
                if self._step_queue:
                    for decoder in self._step_queue.decoders:
                        decoder.cache.flush()
            if self._network.tower:
                self._network.tower.close()
        self.running = [*self.running, *self.waiting.pop_all()]
        self._abandon_running(InputError(_CLOSED))
        self._network = None
        self._draft_network = None

    def restart_in_child(self) -> None:
        """Makes the scheduler usable in a forked child, which has none of the threads that were using it.

        Such a thread may have been in the middle of a step. So the jobs fail, without a call to their listeners,
        and the child gets a new decoder. Nothing is freed, since a child must not touch its parent's GPU.
        """
        if self._turns.is_mine:
            return
        was_in_use = self.busy or self._turns.is_taken
        self._turns = Turns()
        if not was_in_use:
            return
        jobs = {*self.running, *self.waiting.pop_all(), *self._awaited}
        for job in jobs:
            if not job.ended:
                Job.end(job, InputError(_FORKED))
        if self._step_queue:
            self._step_queue.decoder.cache.budget.close()
        self._parents_state += [jobs, self._step_queue, self._time_share]
        self.running = []
        self._step_queue = None
        self._time_share = TimeShare(self._device)


def _restart_all_in_child() -> None:
    for scheduler in _SCHEDULERS:
        scheduler.restart_in_child()


_SCHEDULERS = weakref.WeakSet[Scheduler]()
os.register_at_fork(after_in_child=_restart_all_in_child)
