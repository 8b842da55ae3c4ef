"""Runs a batch job over Ray. Tasks and results travel in messages, so workers need not share the driver's disk."""

import contextlib
import logging
import math
import os
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple
from unittest import mock

from orbitquant.errors import InputError, one_line
from orbitquant.kernels.host import default_threads
from orbitquant.runtime.batch.fingerprint import ModelFacts, describe_model
from orbitquant.runtime.batch.tasks import Task
from orbitquant.runtime.batch.worker import Outcome, WorkerOptions, load_worker
from orbitquant.runtime.support.options import LoadOptions

DASHBOARD_STARTER = "ray._private.node.Node.start_api_server"
_OBJECT_STORE_BYTES = 1 << 30  # Only results pass through it. Ray's default is 30% of the memory.


class _Actor:
    """The worker's side: one model in a Ray process."""

    def describe(self, options: WorkerOptions) -> ModelFacts:
        return describe_model(options.model, options.loading, options.embeds)

    def load(self, options: WorkerOptions, cpus: int) -> int:
        """Loads the model, and returns how many tasks it can work on at once."""
        # Ray counts logical CPUs, and the driver cannot see this node's cores.
        threads = options.loading.threads or min(cpus, default_threads())
        self._worker = load_worker(replace(options, loading=replace(options.loading, threads=threads)))
        return self._worker.capacity

    def work(self, tasks: Sequence[Task]) -> list[Outcome]:
        return self._worker.work(tasks)


@dataclass(eq=False)
class _RemoteWorker:
    """The driver's side: the handle of an `_Actor`, and what that is working on."""

    actor: Any
    capacity: int = 0  # Zero until its model is loaded.
    held: dict[int, Task] = field(default_factory=dict)  # By input line.

    def take_tasks(self, pending: deque[Task]) -> list[Task]:
        """Moves tasks from the queue to this worker until it is full, and returns those."""
        taken = []
        while pending and len(self.held) < self.capacity:
            task = pending.popleft()
            self.held[task.line] = task
            taken.append(task)
        return taken

    def wait_for(self, call: Any) -> Any:
        """Waits for what a call of the actor returns. If the worker is lost, warns and returns None."""
        import ray

        try:
            return ray.get(call)
        except ray.exceptions.RayError as error:
            cause = error.cause if isinstance(error, ray.exceptions.RayTaskError) else error
            if isinstance(cause, InputError):
                raise InputError(f"on a Ray worker, {cause}") from None
            warnings.warn(f"lost a Ray worker, which held {len(self.held)} request(s): {one_line(cause)}", stacklevel=1)
            ray.kill(self.actor)
            return None


class Shares(NamedTuple):
    """How a cluster is divided among workers."""

    workers: int
    cpus_each: int
    gpus_each: int


@contextlib.contextmanager
def connected(address: str, local_cpus: int) -> Iterator[None]:
    """Joins a Ray cluster, or for `local` starts one that neither listens nor connects beyond loopback."""
    os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    settings: dict[str, Any] = {}
    if address == "local":
        # Despite its name, this keeps Ray on loopback on Linux too. Ray reads it on import.
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        settings = {"num_cpus": local_cpus, "include_dashboard": False, "object_store_memory": _OBJECT_STORE_BYTES}
    import ray

    try:
        # Without a dashboard Ray still starts its process, to run UsageStatsHead. That queries the clouds' metadata
        # addresses before it looks whether statistics are off. Ray 2.61 has no setting that prevents either.
        with mock.patch(DASHBOARD_STARTER):
            ray.init(address, logging_level=logging.ERROR, **settings)
    except Exception as error:  # Ray has no common class for these.
        raise InputError(f"Ray did not start at {address} ({one_line(error)}). Check --ray.") from error
    try:
        yield
    finally:
        ray.shutdown()


class Cluster:
    """Ray workers, which live until the connection ends."""

    def __init__(self, count: int | None, options: WorkerOptions) -> None:
        import ray

        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
        shares = share_out(nodes, count, options.loading)
        as_actor = ray.remote(num_cpus=shares.cpus_each, num_gpus=shares.gpus_each, scheduling_strategy="SPREAD")
        actor_class = as_actor(_Actor)
        self._workers = [_RemoteWorker(actor_class.remote()) for _ in range(shares.workers)]
        self._cpus_each = shares.cpus_each
        self._options = options

    def describe_model(self) -> ModelFacts | None:
        """The facts of the model that all workers have. None if every worker is lost."""
        calls = {worker: worker.actor.describe.remote(self._options) for worker in self._workers}
        found: list[ModelFacts] = []
        for worker, call in calls.items():
            facts = worker.wait_for(call)
            if facts is None:
                self._workers.remove(worker)
            else:
                found.append(facts)
        if not found:
            return None

        first, *others = found
        if any(facts.kv != first.kv for facts in others):
            raise InputError("the Ray workers' back ends have different default caches. Give --kv int8 or --kv bf16.")
        if any(facts != first for facts in others):
            raise InputError(f"the Ray workers have different files for {self._options.model}. Give all the same.")
        self._options = self._options.with_cache_of(first)
        return first

    def run(self, tasks: Iterable[Task]) -> Iterator[Outcome]:
        """Loads the model, runs the tasks and yields their outcomes. Ends early if every worker is lost."""
        calls = {worker.actor.load.remote(self._options, self._cpus_each): worker for worker in self._workers}
        return _dispatch(calls, deque(tasks))


@contextlib.contextmanager
def open_cluster(address: str, count: int | None, options: WorkerOptions) -> Iterator[Cluster]:
    """Connects to Ray and starts the workers, for the length of the block."""
    cpus_asked_for = (count or 1) * (options.loading.threads or 1)
    with connected(address, local_cpus=max(default_threads(), cpus_asked_for)):
        yield Cluster(count, options)


def share_out(nodes: Sequence[dict[str, float]], count: int | None, options: LoadOptions) -> Shares:
    """Divides the nodes' resources among `count` workers. By default there is one for each GPU, or else each node."""
    if options.device == "auto":
        uses_gpus = any(node.get("GPU") for node in nodes)
    else:
        uses_gpus = options.device != "cpu"
    gpus_each = 1 if uses_gpus else 0
    usable = [node for node in nodes if node.get("CPU") and node.get("GPU", 0) >= gpus_each]
    if not usable:
        lacking = "GPU" if uses_gpus else "CPU"
        raise InputError(f"no node of the Ray cluster has a {lacking}. Add one, or change --device.")

    if uses_gpus:
        workers_by_node = [int(node["GPU"]) for node in usable]
    else:
        workers_by_node = [math.ceil((count or 1) / len(usable))] * len(usable)
    count = count or sum(workers_by_node)
    fewest_cpus = min(int(node["CPU"]) // workers for node, workers in zip(usable, workers_by_node, strict=True))
    cpus_each = options.threads or max(1, fewest_cpus)

    room = 0.0
    for node in usable:
        room_by_cpus = node["CPU"] // cpus_each
        room += min(room_by_cpus, node["GPU"]) if uses_gpus else room_by_cpus
    if count > room:  # Ray would let the others wait for ever.
        raise InputError(f"the Ray cluster fits {int(room)} worker(s), not {count}. Lower --workers or --threads.")
    return Shares(count, cpus_each, gpus_each)


def _dispatch(calls: dict[Any, _RemoteWorker], pending: deque[Task]) -> Iterator[Outcome]:
    """Hands out tasks to keep every worker full, and yields the outcomes.

    `calls` has each busy worker under its one call in flight, which at first is that of `load`. A task is with one
    worker at a time, and returns to the queue if that worker is lost.
    """
    import ray

    idle: list[_RemoteWorker] = []
    while calls and (pending or any(worker.held for worker in calls.values())):
        [call], _ = ray.wait(list(calls))
        worker = calls.pop(call)
        answer = worker.wait_for(call)
        outcomes: list[Outcome] = []
        if answer is None:
            pending.extendleft(reversed(worker.held.values()))
        elif not worker.capacity:
            worker.capacity = answer
            idle.append(worker)
        else:
            outcomes = answer
            for outcome in outcomes:
                del worker.held[outcome.line]
            idle.append(worker)

        for worker in list(idle):
            new_tasks = worker.take_tasks(pending)
            if worker.held:
                calls[worker.actor.work.remote(new_tasks)] = worker
                idle.remove(worker)
        yield from outcomes
