"""`orbitquant quantize`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from orbitquant.errors import InputError
from orbitquant.files import read_text
from orbitquant.quantized_format import STORED_RECIPES
from orbitquant.runtime.cli.flags import Device, ModelName, Threads
from orbitquant.runtime.cli.output import note
from orbitquant.runtime.folder import open_folder
from orbitquant.runtime.options import LoadOptions
from orbitquant.runtime.placement import torch_threads
from orbitquant.runtime.quantize.job import Job, check_output
from orbitquant.runtime.request import check_choice


def quantize(
    model: ModelName,
    output: Annotated[Path, Option(help="The folder to write.")],
    recipe: Annotated[str, Option(help="w4a8, w4a4 or w8.")] = "w4a8",
    calibration: Annotated[str, Option(help="none, quick or full.")] = "full",
    calibration_file: Annotated[Path | None, Option(help="UTF-8 text to calibrate on, not the model's own.")] = None,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a quantized model in that folder.")] = False,
    device: Device = "auto",
    threads: Threads = None,
) -> None:
    """Write a self-contained quantized copy of a model."""
    check_choice("recipe", recipe, STORED_RECIPES)
    options = LoadOptions(calibration=calibration, device=device, threads=threads)
    if calibration_file and calibration == "none":
        raise InputError("--calibration none reads no text. Drop it, or --calibration-file.")
    text = read_text(calibration_file).strip("\n") if calibration_file else None
    target = output.expanduser().resolve()
    check_output(target, overwrite=overwrite)
    with torch_threads(threads):
        Job(open_folder(model), recipe, calibration, options, text).write(target, overwrite=overwrite)
    note(f"Wrote {output}: {sum(path.stat().st_size for path in target.iterdir()) / 1e6:.1f} MB.")
