"""`orbitquant batch`"""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.kernels.limits import MAX_DECODE_ROWS
from orbitquant.runtime.cli.flags import ModelName, Rows, load_flags, sampling_flags, with_flags
from orbitquant.runtime.cli.song_flags import AudioFormat, OdeSteps, Vae
from orbitquant.runtime.support.checks import check_choice, check_integer
from orbitquant.runtime.support.extras import require_extra
from orbitquant.runtime.support.options import AUDIO_FORMATS, DEFAULT_MODEL, LoadOptions, Settings


@with_flags(options=load_flags, settings=sampling_flags)
def batch(
    options: LoadOptions,
    settings: Settings,
    requests: Annotated[Path, Option("--input", help="A JSON Lines file of requests; - is standard input.")],
    output: Annotated[Path, Option(help="The folder for the results. A rerun skips those that it holds.")],
    model: ModelName = DEFAULT_MODEL,
    rows: Rows = MAX_DECODE_ROWS,
    ray: Annotated[str | None, Option(help="A Ray cluster's address, or local to start one here.")] = None,
    workers: Annotated[int | None, Option(min=1, max=1024, help="Ray workers; by default one per GPU or node.")] = None,
    format: AudioFormat = "flac",
    ode_steps: OdeSteps = None,
    vae: Vae = None,
) -> None:
    """Answer a file of requests for text, songs or embeddings."""
    check_choice("format", format, AUDIO_FORMATS)
    if ode_steps is not None:
        check_integer("ode_steps", ode_steps, 1)
    if ray == "":
        raise InputError("--ray is empty. Give a cluster's address, or local.")
    if ray is not None:
        require_extra("ray", "ray")
    elif workers is not None:
        raise InputError("--workers counts Ray workers. Add --ray local, or leave it out.")

    from orbitquant.runtime.cli.batch_job import BatchJob

    job = BatchJob(
        model, replace(options, vae=vae), settings, rows=rows, audio_format=format, ray_address=ray, ray_workers=workers
    )
    job.run(requests, output.expanduser(), ode_steps)
