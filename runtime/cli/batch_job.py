"""Runs `orbitquant batch` once its flags are checked, and accounts for every line."""

import contextlib
import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from typer import Exit

from orbitquant.errors import InputError
from orbitquant.runtime.batch.cluster import Cluster, open_cluster
from orbitquant.runtime.batch.fingerprint import Run
from orbitquant.runtime.batch.results import OtherDefaultCache, Results, claim_folder
from orbitquant.runtime.batch.tasks import Failure, Task, TextRequest, read_tasks
from orbitquant.runtime.batch.worker import Outcome, ThisProcess, WorkerOptions
from orbitquant.runtime.cli.output import limit_flag, note
from orbitquant.runtime.support.extras import song_library
from orbitquant.runtime.support.options import LoadOptions, Settings
from orbitquant.runtime.support.progress import progress
from orbitquant.runtime.text.bodies.fields import IgnoredFields, ignored_field_warning


@dataclass(frozen=True)
class BatchJob:
    """The checked flags of a batch job."""

    model: str
    options: LoadOptions
    settings: Settings
    rows: int
    audio_format: str
    ray_address: str | None  # None to work in this process.
    ray_workers: int | None

    def run(self, requests: Path, output: Path, ode_steps: int | None) -> None:
        """Writes the results that the output folder lacks. Exits with an error status if any line is left without."""
        ignored = IgnoredFields()
        lines = list(read_tasks(requests, self.settings, ode_steps, ignored))
        for name in ignored.names:
            note(ignored_field_warning(name))
        if any(isinstance(line, Task) and line.is_song for line in lines):
            song_library("soundfile")  # Now, rather than when the first song is to be saved.
        with claim_folder(output):
            tally = _Tally(lines)
            if tally.pending:
                self._work(tally, output)
        tally.conclude()

    def _work(self, tally: "_Tally", output: Path) -> None:
        with self._workers(tally.pending.values()) as workers:
            facts = workers.describe_model()
            if facts is None:  # Every worker is lost, which the tally will report.
                return
            run = Run(_absolute(self.model), facts, self.options, self.audio_format, self.settings.draw)
            results = Results(output, run)
            tally.skip_finished(results)
            if tally.pending:
                tally.collect(workers.run(list(tally.pending.values())), results)

    def _workers(self, tasks: Iterable[Task]) -> contextlib.AbstractContextManager[ThisProcess | Cluster]:
        loading = self.options
        if loading.adapter:
            loading = replace(loading, adapter=_absolute(loading.adapter))
        # These two name releases, even if there is a folder of that name.
        if loading.vae is not None and loading.vae not in ("standard", "legacy"):
            loading = replace(loading, vae=_absolute(loading.vae))
        kinds = {task.embeds for task in tasks}
        options = WorkerOptions(
            _absolute(self.model),
            loading,
            self.rows,
            self.settings.capture_sampling,
            song_draw=self.settings.draw,
            embeds=kinds.pop() if len(kinds) == 1 else None,
        )
        if self.ray_address is None:
            return contextlib.nullcontext(ThisProcess(options))
        return open_cluster(self.ray_address, self.ray_workers, options)


def _absolute(name: str | Path) -> str:
    """A folder's absolute path, since a Ray worker has another working directory. Any other name stays as it is."""
    path = os.path.expanduser(name)
    return os.path.realpath(path) if os.path.isdir(path) else str(name)


class _Tally:
    """Accounts for every line: written, skipped, refused, failed, incomplete, or still pending."""

    def __init__(self, lines: Iterable[Task | Failure]) -> None:
        self._counts = Counter[str]()
        self._cut_off = Counter[str]()  # The written replies that a limit ended, by the limit's flag.
        self.pending: dict[int, Task] = {}  # By input line.
        for line in lines:
            if isinstance(line, Failure):
                self._report(line)
            else:
                self.pending[line.line] = line

    def skip_finished(self, results: Results) -> None:
        """Settles the pending tasks that have a stored result, be it usable or stale."""
        relabelled = 0
        for task in list(self.pending.values()):
            try:
                record = results.find(task)
                if record is None:
                    continue
                if results.relabel(task, record):
                    relabelled += 1
                self._count_result(task, record, "skipped")
            except OtherDefaultCache:
                raise
            except InputError as error:
                self._report(Failure.from_error(task.line, error))
            del self.pending[task.line]
        if relabelled:
            note(f"Updated the metadata of {relabelled} finished result(s).")

    def collect(self, outcomes: Iterable[Outcome], results: Results) -> None:
        """Stores or reports each outcome as it comes."""
        with progress("Requests", len(self.pending)) as advance:
            for outcome in outcomes:
                task = self.pending.pop(outcome.line)
                if isinstance(outcome, Failure):
                    self._report(outcome)
                else:
                    results.write(task, outcome)
                    self._count_result(task, outcome.result, "written")
                advance(1)

    def conclude(self) -> None:
        """Prints the counts, and exits with an error status unless every line has a usable result."""
        counts = self._counts
        for flag, count in self._cut_off.items():
            note(f'warning: {count} of the written replies were cut off at {flag}. Their finish_reason is "length".')
        kinds = ["written", "skipped", "refused", "failed"]
        if counts["incomplete"]:
            kinds.append("incomplete")
        note(", ".join(f"{counts[kind]} {kind}" for kind in kinds) + ".")
        if self.pending:
            note(f"error: no worker is left for {len(self.pending)} request(s). Run the same command again.")
        if self.pending or counts["failed"]:
            raise Exit(1)
        if counts["refused"] or counts["incomplete"]:
            raise Exit(2)

    def _count_result(self, task: Task, record: Any, kind: str) -> None:
        """Counts a stored result as `kind`, or as incomplete if a limit has left it short of the form it must have."""
        if not isinstance(task.request, TextRequest) or record["finish_reason"] != "length":
            self._counts[kind] += 1
            return
        flag = limit_flag(task.request.settings, len(record["token_ids"]))
        if task.request.has_fixed_form:
            note(
                f"error: line {task.line}: the reply was cut off at {flag}, so it lacks the form that was asked for. "
                f"Raise that limit, and delete {task.id}.json."
            )
            self._counts["incomplete"] += 1
            return
        self._counts[kind] += 1
        if kind == "written":
            self._cut_off[flag] += 1

    def _report(self, failure: Failure) -> None:
        note(f"error: line {failure.line}: {failure.message}")
        self._counts["refused" if failure.is_users_mistake else "failed"] += 1
