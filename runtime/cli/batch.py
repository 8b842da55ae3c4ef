"""`orbitquant batch`"""

import contextlib
from collections import Counter
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from orbitquant.errors import InputError
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.batch.cluster import run_on_ray
from orbitquant.runtime.batch.results import Results, open_results
from orbitquant.runtime.batch.tasks import Failure, Task, TextRequest, read_tasks
from orbitquant.runtime.batch.worker import Outcome, WorkerOptions, load_worker, run_here
from orbitquant.runtime.cli.flags import ModelName, Rows, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.cli.song_flags import AudioFormat, OdeSteps, Vae
from orbitquant.runtime.support.checks import check_choice, check_integer
from orbitquant.runtime.support.extras import require_extra, song_library
from orbitquant.runtime.support.options import AUDIO_FORMATS, DEFAULT_MODEL, LoadOptions, Settings
from orbitquant.runtime.support.progress import progress

_DECIDING_OPTIONS = ("recipe", "calibration", "kv", "attention", "dtype")


@with_flags(options=load_flags, settings=sampling_flags)
def batch(
    options: LoadOptions,
    settings: Settings,
    requests: Annotated[Path, Option("--input", help="A JSON Lines file: one request on each line.")],
    output: Annotated[Path, Option(help="The folder for the results. A rerun skips those that it holds.")],
    model: ModelName = DEFAULT_MODEL,
    rows: Rows = MAX_DECODE_ROWS,
    ray: Annotated[str | None, Option(help="A Ray cluster's address, or local to start one here.")] = None,
    workers: Annotated[int | None, Option(min=1, max=1024, help="Ray workers; by default one per GPU or node.")] = None,
    format: AudioFormat = "flac",
    ode_steps: OdeSteps = None,
    vae: Vae = None,
) -> None:
    """Answer a file of text or song requests."""
    check_choice("format", format, AUDIO_FORMATS)
    if ode_steps is not None:
        check_integer("ode_steps", ode_steps, 1)
    if ray == "":
        raise InputError("--ray is empty. Give a cluster's address, or local.")
    if ray is not None:
        require_extra("ray", "ray")
    elif workers is not None:
        raise InputError("--workers counts Ray workers. Add --ray local, or leave it out.")
    if (folder := Path(model).expanduser()).is_dir():
        model = str(folder.resolve())
    identity = {"model": model, "vae": vae, "format": format} | {
        name: getattr(options, name) for name in _DECIDING_OPTIONS
    }
    lines = list(read_tasks(requests, replace(settings, capture_sampling=True), ode_steps, identity))
    worker_options = WorkerOptions(model, replace(options, vae=vae), rows, settings.capture_sampling)
    if any(isinstance(line, Task) and not isinstance(line.request, TextRequest) for line in lines):
        song_library("soundfile")  # Now, rather than when the first song is to be saved.

    with open_results(output.expanduser(), format) as results:
        tally = _Tally(results, lines)
        if tasks := list(tally.open.values()):
            if ray is None:
                tally.collect(run_here(load_worker(worker_options), tasks))
            else:
                with contextlib.closing(run_on_ray(ray, workers, worker_options, tasks)) as outcomes:
                    tally.collect(outcomes)
    tally.conclude()


class _Tally:
    """Accounts for every line: skipped, written, reported, or still open."""

    def __init__(self, results: Results, lines: Iterable[Task | Failure]) -> None:
        self._results, self._counts = results, Counter[str]()
        self.open: dict[int, Task] = {}
        for line in lines:
            try:
                if isinstance(line, Failure):
                    self._report(line)
                elif results.holds(line):
                    self._counts["skipped"] += 1
                else:
                    self.open[line.line] = line
            except InputError as error:
                self._report(Failure.of(line.line, error))

    def collect(self, outcomes: Iterable[Outcome]) -> None:
        with progress("Requests", len(self.open)) as advance:
            for outcome in outcomes:
                task = self.open.pop(outcome.line)
                if isinstance(outcome, Failure):
                    self._report(outcome)
                else:
                    self._results.write(task, outcome)
                    self._counts["written"] += 1
                advance(1)

    def conclude(self) -> None:
        counts = self._counts
        note(", ".join(f"{counts[kind]} {kind}" for kind in ("written", "skipped", "refused", "failed")) + ".")
        if self.open:
            note(f"error: no worker is left for {len(self.open)} request(s). Run the same command again.")
        if self.open or counts["failed"] or counts["refused"]:
            raise Exit(1 if self.open or counts["failed"] else 2)

    def _report(self, failure: Failure) -> None:
        note(f"error: line {failure.line}: {failure.message}")
        self._counts["refused" if failure.mistake else "failed"] += 1
