"""Admission: which waiting job starts next, whether there is room for it, and which running job gives way.

A job is admitted by its rows, and not by its memory. It takes its pages later, as it grows, from the PageAllocator.
"""

from collections import Counter, deque
from collections.abc import Sequence

from orbitquant.runtime.engine.decoder import Decoder
from orbitquant.runtime.engine.group import Group
from orbitquant.runtime.engine.job import Job


class WaitingLine:
    """The jobs that have no rows, in a queue for each group.

    Any thread may call `add`. Only the thread whose turn it is may call the other methods.
    """

    def __init__(self) -> None:
        self._arrivals: deque[Job] = deque()  # Added, and not yet sorted into the queues.
        self._queues: dict[Group, deque[Job]] = {}  # The group that has waited longest comes first.

    def __bool__(self) -> bool:
        return bool(self._arrivals or self._queues)

    def __len__(self) -> int:
        return len(self._arrivals) + sum(len(queue) for queue in self._queues.values())

    def add(self, job: Job) -> None:
        self._arrivals.append(job)

    def put_back(self, job: Job) -> None:
        """Makes a job that has given its rows up the next of its group."""
        self._queue_arrivals()
        self._queues.setdefault(job.group, deque()).appendleft(job)

    def send_to_back(self, group: Group) -> None:
        """Lets the other groups go ahead of one that has had its turn."""
        self._queue_arrivals()
        if group in self._queues:
            self._queues[group] = self._queues.pop(group)

    def first(self, running: Sequence[Job]) -> Job | None:
        """The job to start next: the head of the group with the fewest running jobs, or of the longest waiting.

        A group whose output is not being read is passed over.
        """
        if not self:
            return None
        self._queue_arrivals()
        counts = Counter(job.group for job in running)
        candidates = [queue[0] for queue in self._queues.values() if not queue[0].waits_for_reader]
        return min(candidates, key=lambda job: counts[job.group], default=None)

    def remove(self, job: Job) -> None:
        queue = self._queues[job.group]
        queue.remove(job)
        if not queue:
            del self._queues[job.group]

    def pop_cancelled(self) -> list[Job]:
        """Removes the cancelled jobs at the head of each group."""
        self._queue_arrivals()
        cancelled = []
        for queue in list(self._queues.values()):
            while queue and queue[0].cancelled:
                cancelled.append(queue[0])
                self.remove(queue[0])
        return cancelled

    def pop_all(self) -> list[Job]:
        self._queue_arrivals()
        jobs = [job for queue in self._queues.values() for job in queue]
        self._queues.clear()
        return jobs

    def _queue_arrivals(self) -> None:
        while self._arrivals:
            job = self._arrivals[0]
            self._queues.setdefault(job.group, deque()).append(job)
            self._arrivals.popleft()  # Last, so that the line never looks empty to another thread.


def may_start_beside(newcomer: Job, running: Sequence[Job], rows: int) -> bool:
    """Whether a job may start beside the running ones.

    All must fit in the rows, and none may need to run alone. While a prefill is waiting for pages, nobody starts, since
    a newcomer might take the pages that it is waiting for.
    """
    if not running:
        return True
    jobs = [*running, newcomer]
    if any(job.runs_alone or job.slice_lacks_pages for job in jobs):
        return False
    return sum(len(job.prompts) for job in jobs) <= rows


def job_to_suspend(newcomer: Job, running: Sequence[Job], decoder: Decoder) -> Job | None:
    """The running job that should give its rows to a newcomer, if any: the latest of the largest group.

    That group must be left with at least as many jobs as the newcomer's, or the two would swap rows for ever.
    But the first job of a group, if it has no images, takes the rows of any job that only waits for the tower.
    """
    if newcomer.runs_alone:  # It would still have to wait for the job that every group keeps.
        return None
    counts = Counter(job.group for job in running)
    if not counts[newcomer.group] and not newcomer.prompts[0].spans:
        for job in reversed(running):
            if job.only_waits_for_tower and job.can_suspend(decoder):
                return job
    least_count = counts[newcomer.group] + 2
    candidates = [job for job in reversed(running) if counts[job.group] >= least_count and job.can_suspend(decoder)]
    return max(candidates, key=lambda job: counts[job.group], default=None)


def job_to_preempt(running: Sequence[Job], decoder: Decoder) -> Job | None:
    """The job that should give its pages up when all are waiting for more: the latest that can compute them again.

    None if there is no such job, or if a single job holds all the pages. The largest job then cannot fit.
    """
    holders = [job for job in running if decoder.cache.allocator.held_bytes(job.sequences)]
    candidates = [job for job in holders if job.can_recompute(decoder)]
    if len(holders) < 2 or not candidates:
        return None
    return candidates[-1]
